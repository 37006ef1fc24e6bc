"""Brings a reproduced issue's findings up to date with the versions that have come out since."""

from collections.abc import Iterator
from dataclasses import replace

from workers.investigation import workarounds
from workers.investigation.catalogue import CatalogueEntry
from workers.investigation.confirm import settled
from workers.investigation.failure_rate import FRESH_SEED
from workers.investigation.resume import ResumedInvestigation, resume
from workers.investigation.trials import TrialPool, VariantTrials
from workers.known import known_failures
from workers.schema.sweep import CheckResult, WithdrawnWorkaround
from workers.schema.triage import Cell, Findings, History, Job, Override, Workaround
from workers.sweep.executor import SweepExecutor
from workers.sweep.issues import IssueRecheck


def recheck(job: Job, findings: Findings, pool: TrialPool, night: SweepExecutor) -> CheckResult:
    """The pool must know the findings' trials."""
    repro = resume(job, findings, pool, night)
    followed = [IssueRecheck(history, repro, night) for history in _histories(repro)]
    for each in followed:
        each.follow()
    checked = CheckResult(
        sightings=[sighting for each in followed for sighting in each.sightings],
        faults=[fault for each in followed for fault in each.faults],
        turns=[turn for each in followed for turn in each.turns],
    )
    if not checked.sightings:
        return checked

    in_place = [each for each in findings.workarounds if not each.code.startswith("pip ")]
    withdrawals = []
    for each in followed:
        if cell := each.newly_failing_cell():
            in_place, more = withdraw(in_place, each.package, cell, repro)
            withdrawals += more
    varied = 1 + len(findings.others)
    histories = [each.history() for place, each in enumerate(followed) if place < varied or each.sightings]
    update = {
        **dict(histories[0]),
        "others": histories[1:],
        "workarounds": workarounds.ranked(histories, repro.baseline, in_place, job, night),
        "turns": [*findings.turns, *checked.turns],
        "trials": [trial for trial in pool.judged() if all(each.keeps(trial) for each in followed)],
    }
    return checked.model_copy(
        update={"findings": findings.model_copy(update=update), "withdrawals": withdrawals}
    )


def _histories(repro: ResumedInvestigation) -> list[History]:
    """The verdict's, and one for each package of the script that was pinned then."""
    findings, baseline = repro.findings, repro.baseline
    varied = [History(**{name: getattr(findings, name) for name in History.model_fields}), *findings.others]
    pinned = [
        History(package=name, releases=[version], cells=[baseline])
        for name, version in baseline.packages.items()
        if name in ("torch", *repro.plan.imported) and name not in {each.package for each in varied}
    ]
    return [*varied, *pinned]


def withdraw(
    offered: list[Workaround], package: str, cell: Cell, repro: ResumedInvestigation
) -> tuple[list[Workaround], list[WithdrawnWorkaround]]:
    """The workarounds as they stand now, and those of them that have stopped working."""
    version, verified = cell.packages[package], {each.title for each in offered if each.verified}
    # With a workaround, a script gets past Dynamo, so Inductor should be ready for it.
    ways = dict(_ways(repro, replace(repro.trials, failed_in_dynamo=None)))
    stopped = [title for title, way in ways.items() if title in verified and _has_stopped(cell, *way)]
    withdrawn = {"verified": False, "withdrawn_in": f"{package} {version}"}
    return (
        [each.model_copy(update=withdrawn) if each.title in stopped else each for each in offered],
        [WithdrawnWorkaround(package=package, version=version, title=title) for title in stopped],
    )


def _ways(
    repro: ResumedInvestigation, trials: VariantTrials
) -> Iterator[tuple[str, tuple[VariantTrials, Override]]]:
    """How each change that passed was tried, by the title that a workaround would have."""
    findings = repro.findings
    for trial in findings.trials:
        if trial.override and not trial.override.edit and trial.outcome == "good":
            yield CatalogueEntry(trial.override, ()).title, (trials, trial.override)
    known = known_failures().get(findings.known.name) if findings.known else None
    for remedy in known.remedies if known else []:
        if edited := remedy.applied_to(trials.form.script):
            yield remedy.title, (trials.edited(edited), Override(edit=remedy.title.replace("`", "")))


def _has_stopped(cell: Cell, trials: VariantTrials, override: Override) -> bool:
    """Another failure must come twice, once in a fresh process. A limit of ours is no failure."""

    def fails(seed: int | None) -> bool:
        seen = trials.observe(cell, override, seed)
        raised = any(run and run.ended == "raised" for run in (seen.eager, seen.compiled))
        return raised or bool(seen.missing_setting or trials.judge.failures(seen))

    outcome = settled(trials, cell, override)
    return outcome == "bad" or (outcome == "other" and fails(None) and fails(FRESH_SEED))
