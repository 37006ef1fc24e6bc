"""Runs a watched project's tests on the newest versions, and finds the change behind each new failure.

The Action stores nothing after a sweep that found nothing, so no step here needs the previous sweep's
`WatchState`. That state only lets a step skip some runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.version import Version

from workers.environments.packages import LIBRARIES
from workers.environments.releases import Release, releases_between
from workers.projects.causes import is_covered
from workers.projects.survey import cell_for
from workers.schema.channels import channel_of
from workers.schema.sweep import (
    BrokenVersion,
    CheckResult,
    KnownFailures,
    Regression,
    VersionResult,
    Watch,
    WatchState,
)
from workers.schema.triage import Cell, Job, ReportedFailure
from workers.search.plan import Plan, common_python, make_plan
from workers.sweep.project_commits import DefaultBranch
from workers.sweep.suites import (
    CheckTrials,
    Point,
    ProjectSuite,
    ScriptSuite,
    Span,
    WatchedSuite,
    joined_entries,
)

EARLIER_MINORS = 2  # a test that also fails on this many earlier minor releases is no regression
MOST_PROBLEMS = 20


@dataclass(frozen=True)
class Upgrade:
    """An environment to run the tests in, which has the newest version of one package."""

    cell: Cell
    package: str
    track: list[Release]  # the releases, nightlies or commits that end with that version
    earlier: list[str]  # the versions to compare a failure with, the nearest first


class WatchCheck:
    """One sweep's check of a repository's watched tests, or of one probe."""

    def __init__(self, job: Job, watch: Watch, trials: CheckTrials) -> None:
        self._job, self._watch, self._trials, self._executor = job, watch, trials, trials.executor
        self._branch = watch.project and DefaultBranch.of(watch.project, self._executor)
        self._head = self._branch.head if self._branch else None
        self._good = watch.state.good
        self._known = list(watch.known)
        self._is_answered: dict[str, bool] = {}  # by cell: whether every suite ran to its end there
        self._cells: list[Cell] = []
        self._problems: dict[str, str] = {}
        self._results: list[VersionResult] = []
        self._faults: list[BrokenVersion] = []
        self._regressions: list[Regression] = []

    def run(self) -> CheckResult:
        last = self._watch.state
        for suite in self._suites():
            plan = make_plan(suite.job.snippet or "", suite.job, self._executor)
            upgrades = self._torch_upgrades(suite, plan) if self._branch else self._probe_upgrades(plan)
            for upgrade in upgrades:
                self._cells.append(upgrade.cell)
                if last.commit != self._head or upgrade.cell not in last.tried:
                    self._try(suite, upgrade)
        problems = self._problems if self._is_answered else last.problems | self._problems
        state = WatchState(
            commit=self._head,
            tried=[cell for cell in self._cells if self._is_answered.get(cell.model_dump_json(), True)],
            good=self._good,
            problems=dict([*problems.items()][:MOST_PROBLEMS]),
        )
        return CheckResult(
            sightings=self._results, faults=self._faults, regressions=self._regressions, watch=state
        )

    def _suites(self) -> list[WatchedSuite]:
        watch = self._watch
        if not watch.project:
            return [ScriptSuite(self._job, watch.tests, self._trials)]
        project = watch.project.model_copy(update={"commit": self._head})
        jobs, self._problems = joined_entries(self._job, project, watch.tests, self._executor)
        return [ProjectSuite(job, entries, self._trials) for job, entries in jobs]

    def _torch_upgrades(self, suite: WatchedSuite, plan: Plan) -> Iterator[Upgrade]:
        """Yield the newest release and nightly of torch. A repository's requirements choose its libraries."""
        releases = self._usable("torch", plan.allowed["torch"])
        if not releases:
            return
        newest, older = releases[-1].version, [release.version for release in releases[:-1]]
        last_patches = {Version(version).release[:2]: version for version in older}
        earlier = [*older[-1:], *[*last_patches.values()][::-1][: EARLIER_MINORS + 1]]
        yield Upgrade(cell_for(suite.job, self._executor, newest), "torch", releases, earlier)
        if nightlies := self._unreleased("torch", plan):
            cell = cell_for(suite.job, self._executor, nightlies[-1].version)
            yield Upgrade(cell, "torch", nightlies, [*(each.version for each in nightlies[-2:-1]), newest])

    def _probe_upgrades(self, plan: Plan) -> Iterator[Upgrade]:
        """Yield the probe's last good environment with one package upgraded at a time, releases first.

        When the probe passes on a release, the later upgrades start from that environment.
        """
        good = self._good
        if good is None or (good.device, {*good.packages}) != (plan.device, {*plan.allowed}):
            self._good = None  # it has never passed, or the operator has changed the matrix
            yield Upgrade(_newest_cell(plan), "torch", [], [])
        # Upgrade each package after those that it depends on.
        packages = [name for name in ("torch", *LIBRARIES[::-1]) if name in plan.allowed]
        for package in packages:
            yield from self._upgrade_from_good(package, plan.allowed[package], plan)
        if not self._good:
            return
        for package in packages:
            yield from self._upgrade_from_good(package, self._unreleased(package, plan), plan)

    def _upgrade_from_good(self, package: str, track: list[Release], plan: Plan) -> Iterator[Upgrade]:
        good = self._good
        if not (good and track) or self._is_broken(package, track[-1]):
            return
        newer = [each.version for each in track if Version(each.version) > Version(good.packages[package])]
        held = [self._executor.release_in(good, name) for name in good.packages]
        if newer and (python := common_python([track[-1], *held], good.python, plan)):
            cell = good.model_copy(update={"python": python}).with_release(package, newer[-1])
            yield Upgrade(cell, package, track, [*newer[-2:-1], good.packages[package]])

    def _unreleased(self, package: str, plan: Plan) -> list[Release]:
        """Return the package's working nightlies or commits, or none at all while the newest is broken."""
        track = self._executor.unreleased(package, plan, self._job.matrix)
        if not track or self._is_broken(package, track[-1]):
            return []
        return self._usable(package, track)

    def _usable(self, package: str, releases: list[Release]) -> list[Release]:
        return [each for each in releases if not self._is_broken(package, each)]

    def _is_broken(self, package: str, release: Release) -> bool:
        return (package, release.version) in self._executor.broken

    def _try(self, suite: WatchedSuite, upgrade: Upgrade) -> None:
        cell, package = upgrade.cell, upgrade.package
        results = suite.run(Point(cell, self._head))
        outcome, key = results.outcome, cell.model_dump_json()
        failures = {test: each.failure for test, each in results.by_test.items() if each.outcome == "bad"}
        new = {test: each for test, each in failures.items() if not is_covered(test, each, cell, self._known)}
        if upgrade.earlier and (new or outcome == "other"):
            before = cell.with_release(package, upgrade.earlier[-1])
            if fault := self._executor.fault_in(package, cell, before):
                self._faults.append(fault)
                self._is_answered[key] = False
                return
        self._is_answered[key] = self._is_answered.get(key, True) and results.is_final
        if results.problem:
            self._problems[", ".join(suite.names)] = f"{cell}: {results.problem}"
        if outcome == "good" and not self._branch and channel_of(cell.packages[package]) == "release":
            self._good = cell
        unexplained = self._explain(suite, upgrade, new)
        for test in unexplained:
            self._problems[test] = f"{cell}: {new[test].type or new[test].kind}, also on all that came before"
        is_old = bool(failures) and len(unexplained) == len(new)
        version = cell.packages[package]
        self._results.append(
            VersionResult(
                package=package, version=version, before="bad" if is_old else "good", outcome=outcome
            )
        )

    def _explain(
        self, suite: WatchedSuite, upgrade: Upgrade, failures: dict[str, ReportedFailure]
    ) -> list[str]:
        """Record each confirmed regression among the failures. Return the tests that fail earlier too."""
        here, left = Point(upgrade.cell, self._head), list(failures)
        for before in self._earlier_points(upgrade):
            if not left:
                break
            results = suite.run(before, left)
            passed = {test: results.passed_in(test) for test in left}
            left = [test for test in left if not passed[test]]
            # Tests that compile nothing are left to the project's own CI.
            compiling = {
                test: [name for name, each in passed[test].items() if each.compiles] for test in passed
            }
            # If a whole file fails to load, its first compiling test represents it.
            stands_for = {names[0]: test for test, names in compiling.items() if names}
            steady = {name: failures[stands_for[name]] for name in suite.steady([*stands_for], before, here)}
            confirmed = self._regressions_of(suite, steady, before, upgrade) if steady else []
            for found in confirmed:
                by_test = {stands_for[name]: failure for name, failure in found.failures.items()}
                self._regressions.append(found.model_copy(update={"failures": by_test}))
                self._known.append(KnownFailures(failures=by_test))
            for name in {*stands_for}.difference(*(found.failures for found in confirmed)):
                self._problems[name] = (
                    f"{upgrade.cell}: it failed, but repeated runs did not confirm a regression"
                )
        return left

    def _earlier_points(self, upgrade: Upgrade) -> Iterator[Point]:
        """Yield points to compare a failure with, nearest first. Each changes the commit or one version."""
        cell, branch = upgrade.cell, self._branch
        previous = branch and branch.previously_swept(self._watch.state.commit)
        if previous and previous != self._head:
            yield Point(cell, previous)
        for version in dict.fromkeys(upgrade.earlier):
            yield Point(cell.with_release(upgrade.package, version), self._head)
        if branch and previous:
            yield from (Point(cell, commit) for commit in branch.strides_behind(previous))

    def _regressions_of(
        self, suite: WatchedSuite, failures: dict[str, ReportedFailure], before: Point, upgrade: Upgrade
    ) -> list[Regression]:
        package, newest = upgrade.package, upgrade.track[-1]
        if self._branch and isinstance(suite, ProjectSuite) and before.commit != self._head:
            return self._branch.regressions(suite, failures, before, Span(package, [newest]))
        oldest = self._executor.release_in(before.cell, package)
        inner = releases_between(upgrade.track, oldest.version, newest.version)
        span = Span(package, [oldest, *self._usable(package, inner), newest])
        found = suite.investigate(failures, Point(upgrade.cell, self._head), span)
        # The search may have blamed a nightly that is broken as a whole, as the Action doesn't store those.
        for version in {each.findings.first_bad or newest.version for each in found} - {newest.version}:
            fault = self._executor.fault_in(package, upgrade.cell.with_release(package, version), before.cell)
            if fault and fault.kind == "broken":
                self._faults.append(fault)
                return self._regressions_of(suite, failures, before, upgrade)
        return [
            _without_false_first_bad(each) for each in found if each.is_steady and each.findings.last_good
        ]


def _newest_cell(plan: Plan) -> Cell:
    """Return an environment with the newest torch and main library, and its dependencies of that date."""
    newest = {name: releases[-1] for name, releases in plan.allowed.items()}
    python = common_python([*newest.values()], plan.pythons[0], plan) or plan.pythons[0]
    main = next(iter(plan.imported), "torch")
    pins = {name: release for name, release in newest.items() if name != main}
    return replace(plan, package=main, pins=pins).dated_cell(newest[main].version, python)


def _without_false_first_bad(found: Regression) -> Regression:
    """Clear `first_bad` if only one side of the boundary is a release, as the two are then not neighbours."""
    findings = found.findings
    if channel_of(findings.last_good or "") == channel_of(findings.first_bad or ""):
        return found
    return found.model_copy(update={"findings": findings.model_copy(update={"first_bad": None})})
