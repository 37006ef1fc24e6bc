"""Brings a reproduced issue's findings up to date with the versions that have come out since.

One package's history of a bug, followed into its new releases and its newest nightly or commit.
"""

from dataclasses import replace

from packaging.version import Version

from workers.environments.releases import Release
from workers.known import known_failures
from workers.schema.channels import channel_of
from workers.schema.sweep import BrokenVersion, CheckResult, VersionResult, WithdrawnWorkaround
from workers.schema.triage import Cell, Findings, History, Job, Outcome, Transition, Trial, Workaround
from workers.search import workarounds
from workers.search.boundaries import VersionSearch
from workers.search.confirm import has_stopped_working
from workers.search.examine import version_search_for
from workers.search.resume import ResumedInvestigation, resume
from workers.search.trials import TrialPool
from workers.sweep.executor import SweepExecutor, between, plan_over, python_for, release_in
from workers.sweep.project_commits import fix_in_the_repository
from workers.sweep.suites import CheckTrials
from workers.verdict.gate import ranked_workarounds

# Of more new releases than this, the older are tried only in the search for a turn.
MOST_RELEASES = 3


class IssueRecheck:
    def __init__(self, history: History, repro: ResumedInvestigation, executor: SweepExecutor) -> None:
        self.package = package = history.package or ""
        self.sightings: list[VersionResult] = []
        self.faults: list[BrokenVersion] = []
        self.turns: list[Transition] = []
        self._history, self._repro, self._night = history, repro, executor
        self._origin = repro.baseline.packages[package]
        self._releases = set(history.releases)
        self._cells = {self._origin: repro.baseline} | {
            cell.packages[package]: cell for cell in history.cells
        }
        self._outcomes = {version: self._outcome_in(cell) for version, cell in self._cells.items()}
        self._offered = repro.plan.allowed.get(package, [])

    def follow(self) -> None:
        new = [
            release
            for release in self._offered
            if self._is_new(release) and release.version not in self._releases
        ]
        self._releases |= {release.version for release in new[:-MOST_RELEASES]}
        for release in new[-MOST_RELEASES:]:
            if self._try(release, self._offered):
                self._releases.add(release.version)
        if self._offered:
            unreleased = self._night.unreleased(self.package, self._repro.plan, self._repro.job.matrix)
            if unreleased and self._is_new(unreleased[-1]):
                self._try(unreleased[-1], unreleased)

    def history(self) -> History:
        history = self._history
        update: dict[str, object] = {
            "releases": sorted(self._releases, key=Version),
            "cells": [
                self._cells[version] for version in sorted(self._kept() & self._cells.keys(), key=Version)
            ],
        }
        good = history.next_good
        for turn in self.turns:
            is_a_cure = turn.passes and channel_of(turn.version) == "release"
            if is_a_cure and (not good or Version(turn.version) < Version(good)):
                good = turn.version
                update |= {"next_good": good, "fixed_in": good if turn.sharp else None}
                update["nightlies"] = {
                    name: day for name, day in history.nightlies.items() if name in ("last_good", "first_bad")
                }
        if good and self.turns:
            latest = max(self._releases & self._answered(), key=Version)
            update["fails_again"] = self._outcomes[latest] == "bad"
        return history.model_copy(update=update)

    def newly_failing_cell(self) -> Cell | None:
        """That of the newest release, if it was first tried just now and has the bug."""
        newest = max(self._releases, key=Version)
        is_new = any(sighting.version == newest and sighting.outcome == "bad" for sighting in self.sightings)
        return self._cells[newest] if is_new else None

    def keeps(self, trial: Trial) -> bool:
        """Not those of every night, or findings would grow without end."""
        version = trial.packages.get(self.package, self._origin)
        if any(fault.version == version for fault in self.faults):
            return False
        return channel_of(version) == "release" or version in self._kept()

    def _kept(self) -> set[str]:
        turns = [turn for turn in [*self._repro.findings.turns, *self.turns] if turn.package == self.package]
        unreleased = {cell for cell in self._cells if channel_of(cell) != "release"}
        return {
            *self._releases,
            *(self._cells.keys() - unreleased),
            *self._history.nightlies.values(),
            *(version for turn in turns for version in (turn.version, turn.after)),
            *sorted(unreleased, key=Version)[-1:],
            *sorted(unreleased & self._answered(), key=Version)[-1:],
        }

    def _is_new(self, release: Release) -> bool:
        return (
            Version(release.version) > Version(self._origin)
            and (channel_of(release.version) == "release" or release.version not in self._cells)
            and (self.package, release.version) not in self._night.broken
        )

    def _answered(self) -> set[str]:
        return {version for version, outcome in self._outcomes.items() if outcome != "other"}

    def _outcome_in(self, cell: Cell) -> Outcome:
        """Repeats that disagree are no answer."""
        wanted = self._repro.trials.form.name, cell, None
        trials = self._repro.findings.trials
        outcomes = {trial.outcome for trial in trials if (trial.form, trial.cell, trial.override) == wanted}
        return outcomes.pop() if len(outcomes) == 1 else "other"

    def _try(self, release: Release, its_track: list[Release]) -> bool:
        """False if the version is at fault, and so is left for another night."""
        version, trials = release.version, self._repro.trials
        last = self._last_answered(version)
        before = self._outcomes[last]
        # Between a release and a nightly lie more nights than any index keeps.
        is_searched = channel_of(version) in ("release", channel_of(last))
        skipped = between(its_track, last, version) if is_searched else []
        ends = [release_in(self._cells[last], self.package, self._night), release]
        python = self._python(ends)
        line = self._line([*ends, *skipped], version, python or self._cells[last].python)
        cell = line.cell(version)
        trial = trials.trial(cell, None, trials.start(cell).result())
        is_worse = python and trial.outcome not in (before, "good")
        if fault := is_worse and self._night.fault_in(self.package, cell, self._cells[last]):
            self.faults.append(fault)
            return False
        self.sightings.append(
            VersionResult(package=self.package, version=version, before=before, outcome=trial.outcome)
        )
        self._cells[version], self._outcomes[version] = cell, trial.outcome
        if trial.outcome not in (before, "other"):
            bad = last if before == "bad" else version
            if not self._find_turn(self._line([*ends, *skipped], bad, cell.python), last, before):
                self._outcomes[version] = "other"
        return True

    def _last_answered(self, version: str) -> str:
        earlier = [
            tried
            for tried in self._answered()
            if Version(tried) < Version(version)
            and (tried in self._releases or channel_of(tried) == channel_of(version))
        ]
        return max(earlier, key=Version, default=self._origin)

    def _python(self, ends: list[Release]) -> str | None:
        baseline = self._repro.baseline
        held = [release_in(baseline, name, self._night) for name in baseline.packages if name != self.package]
        return python_for([*ends, *held], self._cells[ends[0].version].python, self._repro.plan)

    def _line(self, span: list[Release], start: str, python: str) -> VersionSearch:
        repro = self._repro
        plan = plan_over(span, self.package, repro.baseline, repro.plan, self._night)
        return version_search_for(plan, plan.cell(start, python), repro.failure, repro.trials, self.package)

    def _find_turn(self, line: VersionSearch, last: str, before: Outcome) -> bool:
        """The line starts at its bad end. False if the rules of the verdict don't bear the change out."""
        if line.test(last) != before:  # on another Python it needn't be
            return False
        passes = before == "bad"
        boundary = line.later() if passes else line.earlier()
        self._cells |= line.cells
        if not boundary.good:
            return False
        self._outcomes |= {version: line.test(version) for version in list(line.cells)}
        after, version = (boundary.bad, boundary.good) if passes else (boundary.good, boundary.bad)
        if not self._was_told(version, passes):
            sharp = boundary.sharp and (
                channel_of(version) == "release" or channel_of(after) == channel_of(version)
            )
            self.turns.append(
                Transition(package=self.package, version=version, passes=passes, after=after, sharp=sharp)
            )
        return True

    def _was_told(self, version: str, passes: bool) -> bool:
        """A release from a side branch makes the main branch differ from the release before it once more."""
        track = channel_of(version)
        told = [
            turn.passes
            for turn in self._repro.findings.turns
            if turn.package == self.package and channel_of(turn.version) == track
        ]
        return track != "release" and told[-1:] == [passes]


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
