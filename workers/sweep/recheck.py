"""Brings a reproduced issue's findings up to date with the versions that have come out since."""

from dataclasses import replace

from workers.known import known_failures
from workers.schema.sweep import CheckResult, WithdrawnWorkaround
from workers.schema.triage import Cell, Findings, History, Job, Workaround
from workers.search import workarounds
from workers.search.confirm import has_stopped_working
from workers.search.resume import ResumedInvestigation, resume
from workers.search.trials import TrialPool
from workers.sweep.executor import SweepExecutor
from workers.sweep.issues import IssueRecheck
from workers.sweep.project_commits import fix_in_the_repository
from workers.sweep.suites import CheckTrials
from workers.verdict.releases import ranked_workarounds


def with_fix_in_the_repository(
    checked: CheckResult, job: Job, findings: Findings, trials: CheckTrials
) -> CheckResult:
    """Add the commit that fixed the test, if the issue is about a test of its repository."""
    findings = checked.findings or findings
    turn = fix_in_the_repository(job, findings, trials)
    if turn is None:
        return checked
    findings = findings.model_copy(update={"turns": [*findings.turns, turn]})
    return checked.model_copy(update={"findings": findings, "turns": [*checked.turns, turn]})


def recheck(job: Job, findings: Findings, pool: TrialPool, executor: SweepExecutor) -> CheckResult:
    """The pool must know the findings' trials."""
    if findings.test:
        job = executor.projects.as_run_for(job, findings)
    repro = resume(job, findings, pool, executor)
    followed = [IssueRecheck(history, repro, executor) for history in _histories(repro)]
    for package in followed:
        package.follow()
    checked = CheckResult(
        sightings=[sighting for series in followed for sighting in series.sightings],
        faults=[fault for series in followed for fault in series.faults],
        turns=[turn for series in followed for turn in series.turns],
    )
    if not checked.sightings:
        return checked

    in_place = [workaround for workaround in findings.workarounds if not workaround.changes_release]
    withdrawals = []
    for series in followed:
        if cell := series.newly_failing_cell():
            in_place, more = withdraw(in_place, series.package, cell, repro)
            withdrawals += more
    varied = 1 + len(findings.others)
    histories = [
        series.history() for place, series in enumerate(followed) if place < varied or series.sightings
    ]
    update = {
        **dict(histories[0]),
        "others": histories[1:],
        "workarounds": ranked_workarounds(
            histories, repro.baseline, in_place, workarounds.tied_releases(job, repro.baseline, executor)
        ),
        "turns": [*findings.turns, *checked.turns],
        "trials": [trial for trial in pool.judged() if all(series.keeps(trial) for series in followed)],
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
        if name in ("torch", *repro.plan.imported) and name not in {history.package for history in varied}
    ]
    return [*varied, *pinned]


def withdraw(
    offered: list[Workaround], package: str, cell: Cell, repro: ResumedInvestigation
) -> tuple[list[Workaround], list[WithdrawnWorkaround]]:
    """The workarounds as they stand now, and those of them that have stopped working."""
    version = cell.packages[package]
    stopped = [
        workaround for workaround in offered if workaround.verified and _has_stopped(workaround, cell, repro)
    ]
    withdrawn = {"verified": False, "withdrawn_in": f"{package} {version}"}
    return (
        [
            workaround.model_copy(update=withdrawn) if workaround in stopped else workaround
            for workaround in offered
        ],
        [
            WithdrawnWorkaround(package=package, version=version, workaround=workaround)
            for workaround in stopped
        ],
    )


def _has_stopped(workaround: Workaround, cell: Cell, repro: ResumedInvestigation) -> bool:
    # With a workaround, a script gets past Dynamo, so Inductor should be ready for it.
    trials = replace(repro.trials, failed_in_dynamo=None)
    if workaround.override:
        return has_stopped_working(trials, cell, workaround.override)
    known = known_failures().get(repro.findings.known.name) if repro.findings.known else None
    for remedy in known.remedies if known else []:
        edited = remedy.applied_to(trials.form.script)
        if edited and workaround.remedy and workaround.remedy.name == remedy.name:
            return has_stopped_working(trials.edited(edited), cell, remedy.override)
    return False
