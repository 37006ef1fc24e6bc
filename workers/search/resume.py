"""Rebuilds a finished investigation from its findings: its plan, trials, failure and boundaries.

Follow-ups and sweeps start from that, and add trials of their own.
"""

from dataclasses import dataclass, replace

from packaging.version import Version

from workers.errors import UnusableInputError
from workers.schema.follow_up import Change
from workers.schema.observation import Frame
from workers.schema.triage import Cell, Findings, History, Job, Repair
from workers.script.repairs import in_order, repaired
from workers.script.variants import ScriptVariant, script_variants
from workers.search.confirm import rate_of
from workers.search.executor import TrialExecutor
from workers.search.plan import Plan, make_plan
from workers.search.reproduce import judge_for
from workers.search.trials import TrialPool, VariantTrials
from workers.verdict.failure import Failure, failures_in
from workers.verdict.judge import Judge
from workers.verdict.same_failure import same_bug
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


@dataclass(frozen=True)
class Crossing:
    """A good and a bad release of one package, between which the script broke or was fixed."""

    package: str
    change: Change
    good: Cell
    bad: Cell

    @property
    def cells(self) -> tuple[Cell, Cell]:
        """The environments of the two releases, the older one first."""
        return (self.good, self.bad) if self.change == "broke" else (self.bad, self.good)

    @property
    def versions(self) -> tuple[str, str]:
        older, newer = self.cells
        return older.packages[self.package], newer.packages[self.package]


def crossings(findings: Findings) -> list[Crossing]:
    """Return each pair of releases between which the script broke or was fixed, the blamed package first."""
    found = []
    for history in [findings, *findings.others]:
        package = history.package or ""
        cells = {cell.packages[package]: cell for cell in history.cells}
        bad = [each for each in history.releases if each in cells and failure_in(cells[each], findings)]
        last_good, next_good = history.last_good, history.next_good
        if last_good in cells and (after := [each for each in bad if Version(each) > Version(last_good)]):
            found.append(Crossing(package, "broke", cells[last_good], cells[min(after, key=Version)]))
        if next_good in cells and (before := [each for each in bad if Version(each) < Version(next_good)]):
            found.append(Crossing(package, "fixed", cells[next_good], cells[max(before, key=Version)]))
    return found


def failure_in(cell: Cell, findings: Findings) -> Failure | None:
    """Return the reproduced bug as it appeared in this environment, or None if no trial there showed it."""
    on_baseline = failures_seen(findings, findings.baseline) if findings.baseline else []
    if not on_baseline:
        return None
    bug = next((each for each in on_baseline if each.evidence == findings.evidence), on_baseline[0])
    return next((each for each in failures_seen(findings, cell) if same_bug(bug, each)), None)


def torch_frames_in(cell: Cell, findings: Findings) -> list[Frame]:
    """Return torch's frames in the bug's traceback in this environment, innermost first."""
    failure = failure_in(cell, findings)
    return failure.error.frames if failure and failure.error and failure.kind == "error" else []


def with_inductor_ready(repro: ResumedInvestigation) -> ResumedInvestigation:
    """Return a copy whose trials always warm up Inductor, because a script that is fixed gets past Dynamo."""
    return replace(repro, trials=replace(repro.trials, failed_in_dynamo=None))


def history_of(findings: Findings) -> History:
    """Return just the History fields of a verdict, which describe the releases of its blamed package."""
    return History(**{name: getattr(findings, name) for name in History.model_fields})
