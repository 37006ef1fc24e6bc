"""The runner as all the checks of one sweep share it: what is new, and which versions are of no use.

Plans for a stretch of versions, in which nightlies and commits count as releases do.

The runner as many investigations share it, keeping to one release for as long as any has a trial there.
"""

import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Protocol

from packaging.version import Version

from workers.environments.mirror import Mirror
from workers.environments.projects import Projects
from workers.environments.releases import Release
from workers.schema.sweep import BrokenVersion
from workers.schema.triage import Activity, Cell, Matrix
from workers.search.executor import Experiment, TrialExecutor, TrialResult
from workers.search.plan import Plan
from workers.verdict.judge import Judge


def release_in(cell: Cell, package: str, executor: TrialExecutor) -> Release:
    """The cell's own, even if the index has dropped it since: its trials still stand."""
    version = cell.packages[package]
    offered = (release for release in executor.releases(package) if release.version == version)
    return next(offered, Release(version, None, frozenset([cell.python])))


def plan_over(span: Iterable[Release], package: str, held: Cell, plan: Plan, executor: TrialExecutor) -> Plan:
    """The package takes the versions of the span alone, and all else is as in `held`."""
    allowed = {
        name: in_order([*plan.allowed.get(name, []), release_in(held, name, executor)])
        for name in held.packages
    }
    allowed[package] = in_order(span)
    narrowed = replace(
        plan, allowed=allowed, companions=held.companions, torch_nightlies=[], asked_for=package
    )
    return narrowed.varying(package, held)


def between(releases: Iterable[Release], first: str, last: str) -> list[Release]:
    return [release for release in releases if Version(first) < Version(release.version) < Version(last)]


def python_for(releases: list[Release], usual: str, plan: Plan) -> str | None:
    """The usual one if it runs them all, or else another that does."""
    return next(
        (p for p in [usual, *plan.pythons] if all(p in release.pythons for release in releases)), None
    )


def in_order(releases: Iterable[Release]) -> list[Release]:
    return sorted(
        {release.version: release for release in releases}.values(),
        key=lambda release: Version(release.version),
    )


CANARY = """\
import torch

layer = torch.nn.Linear(4, 4).to("{device}")
torch.compile(layer)(torch.ones(2, 4, device="{device}")).sum().backward()
"""
ANY_FAILURE = Judge(None, lambda failure: not failure.incidental)


@dataclass(frozen=True)
class Uninstallable(TrialResult):
    """The result in a cell whose packages can't be had. A failed download is never one."""


class SweepRunner(TrialExecutor, Protocol):
    @property
    def mirrors(self) -> Mapping[str, Mirror]: ...

    @property
    def projects(self) -> Projects: ...

    def prepare_for(self, matrix: Matrix) -> None: ...

    def commits(self, package: str, release: Release) -> list[Release]:
        """Those of the library's main branch since this release, oldest first, as versions."""


class SweepExecutor:
    """An executor, for checks that run side by side."""

    def __init__(self, executor: SweepRunner, broken: Iterable[tuple[str, str]] = ()) -> None:
        self.width = executor.width
        self.keeps_traces = False
        self.broken = set(broken)
        self._executor = executor
        self._listing, self._vetting = threading.Lock(), threading.Lock()
        self._commits: dict[tuple[str, str], list[Release]] = {}
        self._uninstallable: dict[str, TrialResult] = {}
        self._sound: dict[str, bool] = {}
        self._as_releases: dict[str, Sequence[Release]] = {}

    def offering(self, package: str, versions: Sequence[Release]) -> "SweepExecutor":
        """Return a view in which these versions are releases, so that nightlies and commits are searched."""
        view = copy.copy(self)
        view._as_releases = {package: versions}
        return view

    def releases(self, package: str) -> list[Release]:
        offered = self._executor.releases(package)
        more = self._as_releases.get(package)
        return in_order([*more, *offered]) if more else offered

    def nightlies(self) -> list[Release]:
        return [] if self._as_releases else self._executor.nightlies()

    @property
    def projects(self) -> Projects:
        return self._executor.projects

    def pythons(self) -> list[str]:
        return self._executor.pythons()

    def source_of(self, package: str, version: str, file: str) -> str | None:
        return self._executor.source_of(package, version, file)

    def has_weights_for(self, script: str) -> bool:
        return self._executor.has_weights_for(script)

    def matching_releases(self, cell: Cell, packages: Sequence[str]) -> dict[str, str]:
        return self._executor.matching_releases(cell, packages)

    def find_wheel(self, name: str, version: str | None, date: datetime | None, python: str) -> str | None:
        return self._executor.find_wheel(name, version, date, python)

    def interrupt(self) -> None:
        """A check that breaks must not end the others' trials."""

    def observe(self, experiment: Experiment, on_work: Callable[[Activity], None]) -> TrialResult:
        """An install that has failed is not tried again for each repro."""
        cell = experiment.cell.model_dump_json()
        result = self._uninstallable.get(cell) or self._executor.observe(experiment, on_work)
        # One project's requirements say nothing of what others can install.
        if isinstance(result, Uninstallable) and not experiment.test:
            self._uninstallable[cell] = result
        return result

    def unreleased(self, package: str, plan: Plan, matrix: Matrix) -> list[Release]:
        """torch's nightlies or a library's commits, after the matrix's newest release. A pin has none."""
        newest = plan.allowed[package][-1]
        if len(matrix.versions.get(package, [])) == 1:
            return []
        if package == "torch":
            return [
                nightly for nightly in self.nightlies() if Version(nightly.version) > Version(newest.version)
            ]
        with self._listing:
            if (package, newest.version) not in self._commits:
                self._commits[package, newest.version] = self._executor.commits(package, newest)
            return self._commits[package, newest.version]

    def fault_in(self, package: str, cell: Cell, before: Cell) -> BrokenVersion | None:
        """Tell whether the new version as a whole is why a trial went worse than in `before`."""
        version = cell.packages[package]
        if cell.model_dump_json() in self._uninstallable:
            return BrokenVersion(package=package, version=version, kind="uninstallable")
        # If the canary fails on both, the trouble is this machine's.
        if package == "torch" and not self._is_sound(cell) and self._is_sound(before):
            self.broken.add((package, version))
            return BrokenVersion(package=package, version=version, kind="broken")
        return None

    def _is_sound(self, repros_cell: Cell) -> bool:
        # The answer holds for every issue, so no package that one of them chose may sway it.
        torch = {"torch": repros_cell.packages["torch"]}
        cell = Cell(python=repros_cell.python, device=repros_cell.device, packages=torch)
        key, script = f"{cell.packages['torch']} {cell.python}", CANARY.format(device=cell.device)
        with self._vetting:
            if key not in self._sound:
                tries = (Experiment(script, {}, cell, fresh=fresh) for fresh in (False, True))
                results = (self.observe(experiment, lambda work: None) for experiment in tries)
                self._sound[key] = any(
                    ANY_FAILURE.outcome(result.observation)[0] == "good" for result in results
                )
            return self._sound[key]


class BacklogExecutor(SweepExecutor):
    """A release's start, and its install if the disk is small, then serve all issues at once."""

    def __init__(self, runner: SweepRunner) -> None:
        super().__init__(runner)
        self.keeps_traces = runner.keeps_traces
        self._changed = threading.Condition()
        self._waiting: Counter[str] = Counter()  # by release of torch
        self._running = 0
        self._current = ""

    def observe(self, experiment: Experiment, on_work: Callable[[Activity], None]) -> TrialResult:
        with self._turn_of(experiment.cell.packages["torch"]):
            return super().observe(experiment, on_work)

    @contextmanager
    def _turn_of(self, release: str) -> Iterator[None]:
        with self._changed:
            self._waiting[release] += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._running < self.width and self._next() == release)
            self._waiting[release] -= 1
            self._running, self._current = self._running + 1, release
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _next(self) -> str:
        return self._current if self._waiting[self._current] else self._waiting.most_common(1)[0][0]
