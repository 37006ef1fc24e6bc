"""Rebuilds a finished investigation from its findings, so that a follow-up or a sweep can add trials."""

from dataclasses import dataclass, replace

from workers.errors import UnusableInputError
from workers.schema.triage import Cell, Findings, Job, Repair
from workers.script.repairs import in_order, repaired
from workers.script.variants import ScriptVariant, script_variants
from workers.search.confirm import rate_of
from workers.search.executor import TrialExecutor
from workers.search.plan import Plan, make_plan
from workers.search.reproduce import judge_for
from workers.search.trials import TrialPool, VariantTrials
from workers.verdict.failure import Failure, failures_in
from workers.verdict.judge import Judge
from workers.verdict.witness import DETERMINISTIC_RUNS, FailureRate, are_deterministic


@dataclass(frozen=True)
class ResumedInvestigation:
    job: Job
    findings: Findings
    baseline: Cell
    failure: Failure
    plan: Plan
    trials: VariantTrials


def resume(job: Job, findings: Findings, pool: TrialPool, executor: TrialExecutor) -> ResumedInvestigation:
    """Rebuild the plan, the failure and the trials behind a verdict. The pool must hold those trials."""
    baseline, script = findings.baseline, job.snippet or ""
    unused = [Repair(kind="left-out", subject=package) for package in findings.left_out]
    added = [Repair(kind="added", subject=package) for package in findings.added]
    repairs = in_order([*findings.repairs, *unused, *added])
    variants = script_variants(script, job, executor.has_weights_for, repairs=repairs)
    with_and_without_forks = (each for variant in variants for each in (variant, variant.without_forks()))
    variant = next((variant for variant in with_and_without_forks if variant.name == findings.form), None)
    if not (baseline and variant):
        raise UnusableInputError("this runner can't run the script as it was run for the verdict")
    failure = _failure(job, findings, variant, baseline)
    trials = VariantTrials(pool, variant, job.variables, Judge.of(failure))
    trials.rate = _rate(job, findings, baseline)
    trials.reproducer = findings.reproducer
    trials.failed_in_dynamo = baseline if failure.error and failure.error.stage == "dynamo" else None
    return ResumedInvestigation(
        job,
        findings,
        baseline,
        failure,
        make_plan(repaired(script, repairs), job, executor, added=findings.added),
        trials,
    )


def failures_seen(findings: Findings, cell: Cell) -> list[Failure]:
    """Return the failures of the verdict's kind that the cell's bad trials show."""
    return [
        failure
        for trial in findings.trials
        if (trial.form, trial.cell, trial.override, trial.outcome) == (findings.form, cell, None, "bad")
        for failure in failures_in(trial.observation, findings.kind)
        if failure.kind == findings.kind
    ]


def _rate(job: Job, findings: Findings, baseline: Cell) -> FailureRate:
    key = findings.form, baseline, None
    trials = [trial for trial in findings.trials if (trial.form, trial.cell, trial.override) == key]
    rate = rate_of(dict(sorted((trial.seed, trial.outcome) for trial in trials)))
    is_steady = rate.is_steady and rate.bad >= DETERMINISTIC_RUNS and not job.intermittent
    observations = [trial.observation for trial in trials]
    return replace(rate, is_deterministic=is_steady and are_deterministic(observations, findings.kind))


def _failure(job: Job, findings: Findings, variant: ScriptVariant, baseline: Cell) -> Failure:
    found = failures_seen(findings, baseline)
    if not found:
        raise UnusableInputError("the verdict's trials don't show its failure: `/triage run` makes new ones")
    return next(filter(judge_for(job, variant).is_the_bug, found), found[0])
