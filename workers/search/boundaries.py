"""Finds the first bad and the first fixed release of each package, and which package is to blame."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from packaging.version import Version

from workers.schema.observation import Observation
from workers.schema.triage import Cell, History, Outcome, Override
from workers.script.editing import with_version
from workers.search.confirm import are_confirmed, settle, settled
from workers.search.plan import Plan
from workers.search.trials import VariantTrials
from workers.verdict.bisect import Boundary, bisect_versions, find_boundary
from workers.verdict.failure import Failure

# A library has dozens of minors, and a script that runs on none of so many won't on those beyond.
PATIENCE = 4


@dataclass(frozen=True)
class VersionSearch:
    """Searches the releases of one package, with all others held at the baseline's versions."""

    plan: Plan
    baseline: Cell
    trials: VariantTrials
    is_innermost: bool = False  # whether the failure lies in this package's code
    cells: dict[str, Cell] = field(default_factory=dict)

    @property
    def origin(self) -> str:
        return self.baseline.packages[self.plan.package]

    @property
    def newest(self) -> str:
        """Return the newest release that runs on the baseline's Python."""
        fitting = [
            release.version for release in self.plan.releases if self.baseline.python in release.pythons
        ]
        return max([*fitting, self.origin], key=Version)

    def start(self, version: str) -> None:
        self.trials.start(self._held(version))

    def cell(self, version: str) -> Cell:
        """Return a release's cell. If it can't start beside the baseline's libraries, use its date's."""
        held = self._held(version)
        dated = self.plan.dated_cell(version, held.python)
        self.cells[version] = dated if dated != held and cannot_start(self.trials.observe(held)) else held
        return self.cells[version]

    def test(self, version: str) -> Outcome:
        return settled(self.trials, self.cell(version))

    def earlier(self) -> Boundary:
        return self._boundary(self.plan.versions[: self.plan.versions.index(self.origin)][::-1])

    def later(self) -> Boundary:
        self.start(self.newest)
        return self._boundary(self.plan.versions[self.plan.versions.index(self.origin) + 1 :])

    def history(self, before: Boundary, after: Boundary) -> History:
        """Return the package's history from the boundaries before and after the baseline."""
        newest_fails = self.test(self.newest) == "bad"
        for version in (self.origin, self.plan.versions[-1]):
            self.test(version)
        # An issue without a version was looked for from the newest release back.
        for version in self.plan.versions[self.plan.versions.index(self.origin) :]:
            if self.trials.has_run(self._held(version)):
                self.cells.setdefault(version, self._held(version))
        return History.model_validate(
            {
                "package": self.plan.package,
                "releases": self.plan.versions,
                "unlisted": self._unlisted(),
                "cells": [self.cells[version] for version in sorted(self.cells, key=Version)],
                "last_good": before.good,
                "first_bad": before.bad if before.sharp else None,
                "fixed_in": after.good if after.sharp else None,
                "next_good": after.good,
                "nightlies": _days(before, "first_bad", "last_good") | _days(after, "last_bad", "fixed_in"),
                "fails_again": newest_fails and bool(after.good),
            }
        )

    def _unlisted(self) -> list[str]:
        """Return the releases on the index that lie inside the matrix's range, but are not in the matrix."""
        first, last = (Version(self.plan.versions[index]) for index in (0, -1))
        offered = (
            release.version
            for release in self.trials.pool.executor.releases(self.plan.package)
            if not release.yanked
        )
        return [
            version
            for version in offered
            if first < Version(version) < last and version not in self.plan.versions
        ]

    def _held(self, version: str) -> Cell:
        return self.plan.cell(version, self.baseline.python)

    def _boundary(self, outward: list[str]) -> Boundary:
        """Find one boundary. It gets a good side only if that is confirmed, and is due to this package."""
        endless = self.plan.package != "torch" and self.plan.package not in self.plan.listed
        found = find_boundary(self.origin, outward, self.test, self.start, PATIENCE if endless else None)
        if not found.good or self._is_avoided(found.bad, found.good):
            return Boundary(found.bad)
        if not (self._is_its_doing(found.bad, found.good) and self._is_confirmed(found)):
            return Boundary(found.bad)
        return replace(found, nightlies=self._in_nightlies(found.bad, found.good)) if found.sharp else found

    def _is_confirmed(self, boundary: Boundary) -> bool:
        good = boundary.good
        return good is not None and are_confirmed(self.trials, self.cell(boundary.bad), self.cell(good))

    def _is_avoided(self, bad: str, good: str) -> bool:
        """Tell whether the good release passes only because the script checks the version, and acts on it."""
        package, run = self.plan.package, self.trials.observe(self.baseline).compiled
        backends = run.backends if run else []  # a crash leaves no record of them
        # A project's test and a script's own backend are meant to adapt to each release.
        if self.trials.variant.test or not backends or "custom" in backends:
            return False
        told = with_version(self.trials.variant.script, package, bad)
        as_the_bad = Override(edit=f"{package}.__version__ taken as {bad}")
        return told is not None and self.trials.edited(told).outcome(self.cell(good), as_the_bad) == "bad"

    def _is_its_doing(self, bad: str, good: str) -> bool:
        """Tell whether the bad release still fails beside the other libraries of the good release's cell."""
        control = self.cell(good).with_release(self.plan.package, bad)
        outcome = settled(self.trials, control)
        return outcome == "bad" or (outcome == "other" and self.is_innermost)

    def _in_nightlies(self, bad: str, good: str) -> Boundary | None:
        """Narrow a boundary between two releases down to two neighbouring nightlies, if it can be."""
        older, newer = sorted([Version(bad), Version(good)])
        # A minor's nightlies sort before it, and after every release of the minor before.
        between = [nightly for nightly in self.plan.nightlies if older < Version(nightly) < newer]
        found = bisect_versions(bad, between if Version(bad) == older else between[::-1], self.test)
        # A release is cut from a branch, so only two nightlies are neighbours in time.
        are_neighbours = found.sharp and Version(found.bad).is_devrelease
        return found if are_neighbours and self._is_confirmed(found) else None


class _CaughtUpError(Exception):
    """The baseline's plain run has ended, and with it the head start."""


class HeadStart(VersionSearch):
    """A search that runs only while the baseline's plain run does, which would leave the other cores idle.

    Its boundaries are dropped. If the gate accepts the failure, the real search finds these trials done.
    """

    def run(self) -> None:
        def until_caught_up(step: Callable[[], Boundary]) -> None:
            with suppress(_CaughtUpError):
                self._check_the_plain_run()
                step()

        steps = {"earlier releases": self.earlier, "later releases": self.later}
        self.trials.pool.side_by_side({name: partial(until_caught_up, step) for name, step in steps.items()})

    def test(self, version: str) -> Outcome:
        self._check_the_plain_run()
        return super().test(version)

    def _check_the_plain_run(self) -> None:
        if self.trials.start_plain_run(self.baseline).done():
            raise _CaughtUpError


def cannot_start(observation: Observation) -> bool:
    """Tell whether the trial couldn't be installed, or its script failed before any compiled call."""
    eager = observation.eager
    return eager.ended == "raised" and not eager.calls if eager else observation.not_run == "not-installed"


def _days(boundary: Boundary, bad: str, good: str) -> dict[str, str | None]:
    return {bad: boundary.nightlies.bad, good: boundary.nightlies.good} if boundary.nightlies else {}


def suspects(plan: Plan, failure: Failure, trials: VariantTrials) -> tuple[list[str], list[str]]:
    """Return the packages to search, the likeliest first, and then those that are merely installed too."""
    if plan.asked_for:
        return [plan.asked_for], []
    free = [name for name, releases in plan.allowed.items() if len(releases) > 1]
    if template := trials.variant.template:
        return [name for name in template.vary if name in free], []
    on_the_stack = failure.error.libraries if failure.error else []
    likely = [*plan.listed, *(name for name in on_the_stack if name != "torch"), *plan.imported, "torch"]
    chosen = [name for name in dict.fromkeys(likely) if name in free]
    return chosen, [name for name in free if name not in chosen]


def makes_a_difference(search: VersionSearch) -> bool:
    """Tell whether the script passes with this package's newest release, or with its previous minor."""
    minor = Version(search.origin).release[:2]
    older = [version for version in search.plan.versions if Version(version).release[:2] < minor]
    return any(search.test(version) == "good" for version in [search.plan.versions[-1], *older[-1:]])


def by_blame(histories: list[History], plan: Plan) -> list[History]:
    """Sort packages by blame: the newest regression first, then those that only have a fix."""

    def blame(history: History) -> tuple[bool, bool, bool, datetime]:
        dates = {release.version: release.date for release in plan.allowed[history.package or ""]}
        brought = dates.get(history.first_bad or history.last_good or "") or datetime.min.replace(tzinfo=UTC)
        return bool(history.last_good), bool(history.good_releases), history.package in plan.listed, brought

    return sorted(histories, key=blame, reverse=True)


def fill_grid(histories: list[History], baseline: Cell, trials: VariantTrials) -> None:
    """If two packages each have good releases, try those in combination, for the comment's table."""
    mattering = [history for history in histories if history.good_releases][:2]
    if len(mattering) < 2:
        return
    one, other = mattering
    corners = [
        baseline.with_release(one.package or "", first).with_release(other.package or "", second)
        for first in one.good_releases
        for second in other.good_releases
    ]
    for corner in corners:
        trials.start(corner)
    for corner in corners:
        settle(trials, corner)
