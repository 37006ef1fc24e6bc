"""Updates a reproduced issue's findings by running its script on the versions that have come out since."""

from dataclasses import replace

from packaging.version import Version

from workers.environments.releases import Release, releases_between, sorted_releases
from workers.known import known_failures
from workers.schema.channels import channel_of
from workers.schema.sweep import BrokenVersion, CheckResult, VersionResult, WithdrawnWorkaround
from workers.schema.triage import Cell, Findings, History, Job, Outcome, Transition, Trial, Workaround
from workers.search import workarounds
from workers.search.boundaries import VersionSearch
from workers.search.confirm import has_stopped_working
from workers.search.examine import version_search_for
from workers.search.plan import common_python
from workers.search.resume import ResumedInvestigation, history_of, resume, with_inductor_ready
from workers.search.trials import TrialPool
from workers.sweep.project_commits import fix_in_the_repository
from workers.sweep.shared_executor import SweepExecutor
from workers.sweep.suites import CheckTrials
from workers.verdict.gate import ranked_workarounds

# Only this many of the newest releases are tried. Older new ones run only if a bisection needs them.
MOST_RELEASES = 3


class _PackageRecheck:
    """Runs an issue's script on one package's new releases, and on its newest nightly or commit."""

    def __init__(self, history: History, repro: ResumedInvestigation, executor: SweepExecutor) -> None:
        self.package = package = history.package or ""
        self.results: list[VersionResult] = []
        self.faults: list[BrokenVersion] = []
        self.transitions: list[Transition] = []
        self._earlier_transitions = [each for each in repro.findings.turns if each.package == package]
        self._history, self._repro, self._executor = history, repro, executor
        self._baseline_version = repro.baseline.packages[package]
        self._releases = set(history.releases)
        self._cells = {cell.packages[package]: cell for cell in [repro.baseline, *history.cells]}
        self._outcomes = {version: self._outcome_in(cell) for version, cell in self._cells.items()}
        self._offered = repro.plan.allowed.get(package, [])

    def try_new_versions(self) -> None:
        new = [each for each in self._offered if self._is_new(each) and each.version not in self._releases]
        self._releases |= {release.version for release in new[:-MOST_RELEASES]}
        for release in new[-MOST_RELEASES:]:
            if self._try(release, self._offered):
                self._releases.add(release.version)
        if self._offered:
            unreleased = self._executor.unreleased(self.package, self._repro.plan, self._repro.job.matrix)
            if unreleased and self._is_new(unreleased[-1]):
                self._try(unreleased[-1], unreleased)

    def history(self) -> History:
        """Return the package's history, updated with the new versions and any release that fixed the bug."""
        history = self._history
        kept = sorted(self._versions_to_keep() & self._cells.keys(), key=Version)
        cells = [self._cells[version] for version in kept]
        update: dict[str, object] = {"releases": sorted(self._releases, key=Version), "cells": cells}
        good = history.next_good
        for transition in self.transitions:
            is_a_fix = transition.passes and channel_of(transition.version) == "release"
            if is_a_fix and (not good or Version(transition.version) < Version(good)):
                good = transition.version
                update |= {"next_good": good, "fixed_in": good if transition.sharp else None}
                days = history.nightlies.items()
                update["nightlies"] = {name: day for name, day in days if name in ("last_good", "first_bad")}
        if good and self.transitions:
            latest = max(self._releases & self._answered(), key=Version)
            update["fails_again"] = self._outcomes[latest] == "bad"
        return history.model_copy(update=update)

    def newly_failing_cell(self) -> Cell | None:
        """Return the newest release's environment, if this recheck tried it and it has the bug."""
        newest = max(self._releases, key=Version)
        is_new = any(each.version == newest and each.outcome == "bad" for each in self.results)
        return self._cells[newest] if is_new else None

    def keeps(self, trial: Trial) -> bool:
        """Return whether to store a trial. Those of broken versions and of most nightlies are dropped."""
        version = trial.packages.get(self.package, self._baseline_version)
        if any(fault.version == version for fault in self.faults):
            return False
        return channel_of(version) == "release" or version in self._versions_to_keep()

    def _versions_to_keep(self) -> set[str]:
        transitions = [*self._earlier_transitions, *self.transitions]
        unreleased = {version for version in self._cells if channel_of(version) != "release"}
        return {
            *self._releases,
            *(self._cells.keys() - unreleased),
            *self._history.nightlies.values(),
            *(version for transition in transitions for version in (transition.version, transition.after)),
            *sorted(unreleased, key=Version)[-1:],
            *sorted(unreleased & self._answered(), key=Version)[-1:],
        }

    def _is_new(self, release: Release) -> bool:
        return (
            Version(release.version) > Version(self._baseline_version)
            and (channel_of(release.version) == "release" or release.version not in self._cells)
            and (self.package, release.version) not in self._executor.broken
        )

    def _answered(self) -> set[str]:
        return {version for version, outcome in self._outcomes.items() if outcome != "other"}

    def _outcome_in(self, cell: Cell) -> Outcome:
        """Return the stored outcome in an environment, or `other` if its repeats disagreed."""
        wanted = self._repro.trials.variant.name, cell, None
        trials = self._repro.findings.trials
        outcomes = {trial.outcome for trial in trials if (trial.form, trial.cell, trial.override) == wanted}
        return outcomes.pop() if len(outcomes) == 1 else "other"

    def _try(self, release: Release, track: list[Release]) -> bool:
        """Run one version, and bisect if the outcome changed. Return False if the version is broken."""
        version, trials = release.version, self._repro.trials
        last = self._last_answered(version)
        before = self._outcomes[last]
        # Don't bisect from a release to a nightly: no index keeps that many nightlies.
        is_searched = channel_of(version) in ("release", channel_of(last))
        skipped = releases_between(track, last, version) if is_searched else []
        ends = [self._executor.release_in(self._cells[last], self.package), release]
        python = self._python_for(ends)
        search = self._search_over([*ends, *skipped], version, python or self._cells[last].python)
        cell = search.cell(version)
        trial = trials.trial(cell, None, trials.start(cell).result())
        is_worse = python and trial.outcome not in (before, "good")
        if fault := is_worse and self._executor.fault_in(self.package, cell, self._cells[last]):
            self.faults.append(fault)
            return False
        self.results.append(
            VersionResult(package=self.package, version=version, before=before, outcome=trial.outcome)
        )
        self._cells[version], self._outcomes[version] = cell, trial.outcome
        if trial.outcome not in (before, "other"):
            bad = last if before == "bad" else version
            search = self._search_over([*ends, *skipped], bad, cell.python)
            if not self._find_transition(search, last, before):
                self._outcomes[version] = "other"
        return True

    def _last_answered(self, version: str) -> str:
        earlier = [
            tried
            for tried in self._answered()
            if Version(tried) < Version(version)
            and (tried in self._releases or channel_of(tried) == channel_of(version))
        ]
        return max(earlier, key=Version, default=self._baseline_version)

    def _python_for(self, ends: list[Release]) -> str | None:
        baseline = self._repro.baseline
        held = [
            self._executor.release_in(baseline, name) for name in baseline.packages if name != self.package
        ]
        return common_python([*ends, *held], self._cells[ends[0].version].python, self._repro.plan)

    def _search_over(self, versions: list[Release], start: str, python: str) -> VersionSearch:
        """Return a search over these versions of the package, with all other packages as in the baseline."""
        repro, held = self._repro, self._repro.baseline
        allowed = {
            name: sorted_releases([*repro.plan.allowed.get(name, []), self._executor.release_in(held, name)])
            for name in held.packages
        }
        allowed[self.package] = sorted_releases(versions)
        plan = replace(
            repro.plan,
            allowed=allowed,
            companions=held.companions,
            torch_nightlies=[],
            asked_for=self.package,
        ).varying(self.package, held)
        return version_search_for(plan, plan.cell(start, python), repro.failure, repro.trials, self.package)

    def _find_transition(self, search: VersionSearch, last: str, before: Outcome) -> bool:
        """Bisect to where the outcome changed, and record that Transition. Return False if unconfirmed."""
        if search.test(last) != before:  # the outcome may differ on another Python
            return False
        passes = before == "bad"
        boundary = search.later() if passes else search.earlier()
        self._cells |= search.cells
        if not boundary.good:
            return False
        self._outcomes |= {version: search.test(version) for version in list(search.cells)}
        after, version = (boundary.bad, boundary.good) if passes else (boundary.good, boundary.bad)
        if not self._was_reported(version, passes):
            sharp = boundary.sharp and channel_of(version) in ("release", channel_of(after))
            self.transitions.append(
                Transition(package=self.package, version=version, passes=passes, after=after, sharp=sharp)
            )
        return True

    def _was_reported(self, version: str, passes: bool) -> bool:
        """Return whether this change is already recorded for the nightlies or commits.

        A patch release lacks what main has fixed, so the same change would be found again after it.
        """
        track = channel_of(version)
        reported = [each.passes for each in self._earlier_transitions if channel_of(each.version) == track]
        return track != "release" and reported[-1:] == [passes]


def with_fix_in_the_repository(
    checked: CheckResult, job: Job, findings: Findings, trials: CheckTrials
) -> CheckResult:
    """Return `checked` with the commit added that has fixed the issue's test, if there is a new one."""
    findings = checked.findings or findings
    transition = fix_in_the_repository(job, findings, trials)
    if transition is None:
        return checked
    findings = findings.model_copy(update={"turns": [*findings.turns, transition]})
    return checked.model_copy(update={"findings": findings, "turns": [*checked.turns, transition]})


def recheck(job: Job, findings: Findings, pool: TrialPool, executor: SweepExecutor) -> CheckResult:
    """Run an issue's script on the newest versions, bisect any change, and retry its workarounds.

    The pool must start with the findings' trials. If nothing new was run, the result has no findings.
    """
    if findings.test:
        job = executor.projects.with_test_of(job, findings)
    repro = resume(job, findings, pool, executor)
    packages = [_PackageRecheck(history, repro, executor) for history in _histories(repro)]
    for each in packages:
        each.try_new_versions()
    checked = CheckResult(
        sightings=[result for each in packages for result in each.results],
        faults=[fault for each in packages for fault in each.faults],
        turns=[transition for each in packages for transition in each.transitions],
    )
    if not checked.sightings:
        return checked

    without_upgrade = [workaround for workaround in findings.workarounds if not workaround.changes_release]
    withdrawals = []
    for each in packages:
        if cell := each.newly_failing_cell():
            without_upgrade, more = _withdraw(without_upgrade, each.package, cell, repro)
            withdrawals += more
    varied = 1 + len(findings.others)
    histories = [each.history() for index, each in enumerate(packages) if index < varied or each.results]
    tied_to = workarounds.tied_releases(job, repro.baseline, executor)
    update = {
        **dict(histories[0]),
        "others": histories[1:],
        "workarounds": ranked_workarounds(histories, repro.baseline, without_upgrade, tied_to),
        "turns": [*findings.turns, *checked.turns],
        "trials": [trial for trial in pool.judged() if all(each.keeps(trial) for each in packages)],
    }
    updated = findings.model_copy(update=update)
    return checked.model_copy(update={"findings": updated, "withdrawals": withdrawals})


def _histories(repro: ResumedInvestigation) -> list[History]:
    """Return the verdict's histories, and a new one for each package that was pinned in the verdict."""
    findings, baseline = repro.findings, repro.baseline
    varied = [history_of(findings), *findings.others]
    pinned = [
        History(package=name, releases=[version], cells=[baseline])
        for name, version in baseline.packages.items()
        if name in ("torch", *repro.plan.imported) and name not in {history.package for history in varied}
    ]
    return [*varied, *pinned]


def _withdraw(
    offered: list[Workaround], package: str, cell: Cell, repro: ResumedInvestigation
) -> tuple[list[Workaround], list[WithdrawnWorkaround]]:
    """Try the verified workarounds again. Return all of them, updated, and those that stopped working."""
    version = cell.packages[package]
    stopped = [each for each in offered if each.verified and _has_stopped(each, cell, repro)]
    update = {"verified": False, "withdrawn_in": f"{package} {version}"}
    updated = [each.model_copy(update=update) if each in stopped else each for each in offered]
    withdrawn = [WithdrawnWorkaround(package=package, version=version, workaround=each) for each in stopped]
    return updated, withdrawn


def _has_stopped(workaround: Workaround, cell: Cell, repro: ResumedInvestigation) -> bool:
    trials = with_inductor_ready(repro).trials
    if workaround.override:
        return has_stopped_working(trials, cell, workaround.override)
    known = known_failures().get(repro.findings.known.name) if repro.findings.known else None
    if not (known and workaround.remedy):
        return False
    for remedy in known.remedies:
        edited = remedy.applied_to(trials.variant.script)
        if edited and workaround.remedy.name == remedy.name:
            return has_stopped_working(trials.edited(edited), cell, remedy.override)
    return False
