"""Runs a watched project's tests on what is newest, and traces each new failure to what moved.

The Action keeps nothing of a quiet night, so no step here needs the night before. Its state only saves runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from packaging.version import Version

from workers.environments.packages import LIBRARIES
from workers.environments.releases import Release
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
from workers.search.plan import Plan, make_plan
from workers.sweep.executor import between, python_for, release_in
from workers.sweep.project_commits import CommitLine
from workers.sweep.suites import (
    CheckTrials,
    Point,
    ProjectSuite,
    ScriptSuite,
    Span,
    WatchedSuite,
    joined_entries,
)

EARLIER_MINORS = 2  # a test that fails on these too is no news
MOST_PROBLEMS = 20


@dataclass(frozen=True)
class Move:
    """A cell to run in, with the package whose newest version it has."""

    cell: Cell
    package: str
    track: list[Release]  # the releases, nightlies or commits that end with that version
    earlier: list[str]  # the versions to compare a failure with, the nearest first


class Night:
    def __init__(self, job: Job, watch: Watch, trials: CheckTrials) -> None:
        self._job, self._watch, self._trials, self._executor = job, watch, trials, trials.executor
        self._line = watch.project and CommitLine.of(watch.project, self._executor)
        self._head = self._line.head if self._line else None
        self._good = watch.state.good
        self._known = list(watch.known)
        self._is_answered: dict[str, bool] = {}  # by cell, for all suites
        self._cells: list[Cell] = []
        self._problems: dict[str, str] = {}
        self._sightings: list[VersionResult] = []
        self._faults: list[BrokenVersion] = []
        self._regressions: list[Regression] = []

    def run(self) -> CheckResult:
        last = self._watch.state
        for suite in self._suites():
            plan = make_plan(suite.job.snippet or "", suite.job, self._executor)
            for move in self._torch_moves(suite, plan) if self._line else self._probe_moves(plan):
                self._cells.append(move.cell)
                if last.commit != self._head or move.cell not in last.tried:
                    self._try(suite, move)
        problems = self._problems if self._is_answered else last.problems | self._problems
        state = WatchState(
            commit=self._head,
            tried=[cell for cell in self._cells if self._is_answered.get(cell.model_dump_json(), True)],
            good=self._good,
            problems=dict([*problems.items()][:MOST_PROBLEMS]),
        )
        return CheckResult(
            sightings=self._sightings, faults=self._faults, regressions=self._regressions, watch=state
        )

    def _suites(self) -> list[WatchedSuite]:
        watch = self._watch
        if not watch.project:
            return [ScriptSuite(self._job, watch.tests, self._trials)]
        project = watch.project.model_copy(update={"commit": self._head})
        jobs, self._problems = joined_entries(self._job, project, watch.tests, self._executor)
        return [ProjectSuite(job, entries, self._trials) for job, entries in jobs]

    def _torch_moves(self, suite: WatchedSuite, plan: Plan) -> Iterator[Move]:
        """A repository's requirements choose its libraries, so only torch moves."""
        releases = [each for each in plan.allowed["torch"] if not self._is_broken("torch", each)]
        if not releases:
            return
        newest, older = releases[-1].version, [release.version for release in releases[:-1]]
        last_patches = {Version(version).release[:2]: version for version in older}
        earlier = [*older[-1:], *[*last_patches.values()][::-1][: EARLIER_MINORS + 1]]
        yield Move(cell_for(suite.job, self._executor, newest), "torch", releases, earlier)
        if nightlies := self._unreleased("torch", plan):
            cell = cell_for(suite.job, self._executor, nightlies[-1].version)
            yield Move(cell, "torch", nightlies, [*(each.version for each in nightlies[-2:-1]), newest])

    def _probe_moves(self, plan: Plan) -> Iterator[Move]:
        """Move one package at a time from where the probe last passed. A pass on a release moves that."""
        good = self._good
        if good is None or (good.device, {*good.packages}) != (plan.device, {*plan.allowed}):
            self._good = None  # it has never passed, or the operator has changed the matrix
            yield Move(_newest_cell(plan), "torch", [], [])
        # What a library builds on goes before it.
        packages = [name for name in ("torch", *LIBRARIES[::-1]) if name in plan.allowed]
        for package in packages:
            yield from self._move_from_good(package, plan.allowed[package], plan)
        for package in packages if self._good else []:
            yield from self._move_from_good(package, self._unreleased(package, plan), plan)

    def _move_from_good(self, package: str, track: list[Release], plan: Plan) -> Iterator[Move]:
        good = self._good
        if not (good and track) or self._is_broken(package, track[-1]):
            return
        newer = [each.version for each in track if Version(each.version) > Version(good.packages[package])]
        held = [release_in(good, name, self._executor) for name in good.packages]
        if newer and (python := python_for([track[-1], *held], good.python, plan)):
            cell = good.model_copy(update={"python": python}).with_release(package, newer[-1])
            yield Move(cell, package, track, [*newer[-2:-1], good.packages[package]])

    def _unreleased(self, package: str, plan: Plan) -> list[Release]:
        """Return nothing while the newest is broken. Older broken ones are left out of the searches."""
        track = self._executor.unreleased(package, plan, self._job.matrix)
        if not track or self._is_broken(package, track[-1]):
            return []
        return [each for each in track if not self._is_broken(package, each)]

    def _is_broken(self, package: str, release: Release) -> bool:
        return (package, release.version) in self._executor.broken

    def _try(self, suite: WatchedSuite, move: Move) -> None:
        cell, package = move.cell, move.package
        results = suite.run(Point(cell, self._head))
        outcome, key = results.outcome, cell.model_dump_json()
        failures = {test: each.failure for test, each in results.by_test.items() if each.outcome == "bad"}
        new = {test: each for test, each in failures.items() if not is_covered(test, each, cell, self._known)}
        if move.earlier and (new or outcome == "other"):
            before = cell.with_release(package, move.earlier[-1])
            if fault := self._executor.fault_in(package, cell, before):
                self._faults.append(fault)
                self._is_answered[key] = False
                return
        self._is_answered[key] = self._is_answered.get(key, True) and results.is_final
        if results.problem:
            self._problems[", ".join(suite.names)] = f"{cell}: {results.problem}"
        if outcome == "good" and not self._line and channel_of(cell.packages[package]) == "release":
            self._good = cell
        unexplained = self._trace(suite, move, new)
        for test in unexplained:
            self._problems[test] = f"{cell}: {new[test].type or new[test].kind}, also on all that came before"
        is_old = bool(failures) and len(unexplained) == len(new)
        self._sightings.append(
            VersionResult(
                package=package,
                version=cell.packages[package],
                before="bad" if is_old else "good",
                outcome=outcome,
            )
        )

    def _trace(self, suite: WatchedSuite, move: Move, failures: dict[str, ReportedFailure]) -> list[str]:
        """Find what moved for each failure. Return the tests that passed nowhere."""
        here, left = Point(move.cell, self._head), list(failures)
        for before in self._earlier_points(move):
            if not left:
                break
            results = suite.run(before, left)
            passed = {test: results.passed_in(test) for test in left}
            left = [test for test in left if not passed[test]]
            # A folder may hold other tests too, and those are for the project's own CI.
            compiling = {
                test: [name for name, each in passed[test].items() if each.compiles] for test in passed
            }
            # Where a whole file fails to load, one of its tests stands for it.
            stands_for = {names[0]: test for test, names in compiling.items() if names}
            steady = {name: failures[stands_for[name]] for name in suite.steady([*stands_for], before, here)}
            confirmed = self._regressions_of(suite, steady, before, move) if steady else []
            for found in confirmed:
                by_test = {stands_for[name]: failure for name, failure in found.failures.items()}
                self._regressions.append(found.model_copy(update={"failures": by_test}))
                self._known.append(KnownFailures(failures=by_test))
            for name in {*stands_for}.difference(*(found.failures for found in confirmed)):
                self._problems[name] = f"{move.cell}: it failed, but not in a way that repeats confirm"
        return left

    def _earlier_points(self, move: Move) -> Iterator[Point]:
        """Each differs from tonight's in the commit alone, or in one version alone. The latest come first."""
        cell, line = move.cell, self._line
        last_night = line and line.of_last_night(self._watch.state.commit)
        if last_night and last_night != self._head:
            yield Point(cell, last_night)
        for version in dict.fromkeys(move.earlier):
            yield Point(cell.with_release(move.package, version), self._head)
        for commit in line.strides_behind(last_night) if line and last_night else []:
            yield Point(cell, commit)

    def _regressions_of(
        self, suite: WatchedSuite, failures: dict[str, ReportedFailure], before: Point, move: Move
    ) -> list[Regression]:
        package, newest = move.package, move.track[-1]
        if self._line and isinstance(suite, ProjectSuite) and before.commit != self._head:
            return self._line.regressions(suite, failures, before, Span(package, [newest]))
        oldest = release_in(before.cell, package, self._executor)
        inner = between(move.track, oldest.version, newest.version)
        span = Span(
            package, [oldest, *(each for each in inner if not self._is_broken(package, each)), newest]
        )
        found = suite.investigate(failures, Point(move.cell, self._head), span)
        # A nightly that was broken as a whole fails the test too, and the Action doesn't remember those.
        for version in {each.findings.first_bad or newest.version for each in found} - {newest.version}:
            fault = self._executor.fault_in(package, move.cell.with_release(package, version), before.cell)
            if fault and fault.kind == "broken":
                self._faults.append(fault)
                return self._regressions_of(suite, failures, before, move)
        return [_with_true_boundary(each) for each in found if each.is_steady and each.findings.last_good]


def _newest_cell(plan: Plan) -> Cell:
    """Return the newest torch and main library, with the other libraries of that one's date."""
    newest = {name: releases[-1] for name, releases in plan.allowed.items()}
    python = python_for([*newest.values()], plan.pythons[0], plan) or plan.pythons[0]
    main = next(iter(plan.imported), "torch")
    pins = {name: release for name, release in newest.items() if name != main}
    return replace(plan, package=main, pins=pins).dated_cell(newest[main].version, python)


def _with_true_boundary(found: Regression) -> Regression:
    """A release is cut from a branch, so it is no neighbour of a nightly or a commit."""
    findings = found.findings
    if channel_of(findings.last_good or "") == channel_of(findings.first_bad or ""):
        return found
    return found.model_copy(update={"findings": findings.model_copy(update={"first_bad": None})})
