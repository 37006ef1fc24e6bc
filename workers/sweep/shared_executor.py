"""Wraps a runner so that many investigations share it, and share what is known about broken versions."""

import copy
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol

from packaging.version import Version

from workers.environments.mirror import Mirror
from workers.environments.projects import Projects
from workers.environments.releases import Release, sorted_releases
from workers.schema.sweep import BrokenVersion
from workers.schema.triage import Activity, Cell, Matrix
from workers.search.executor import Experiment, TrialExecutor, TrialResult
from workers.search.plan import Plan
from workers.verdict.judge import Judge

# If even this script fails, the version of torch is broken as a whole.
CANARY = """\
import torch

layer = torch.nn.Linear(4, 4).to("{device}")
torch.compile(layer)(torch.ones(2, 4, device="{device}")).sum().backward()
"""
ANY_FAILURE = Judge(None, lambda failure: not failure.incidental)


@dataclass(frozen=True)
class Uninstallable(TrialResult):
    """The result of a trial whose packages can't be installed. A download that merely failed is not one."""


class SweepRunner(TrialExecutor, Protocol):
    """What a sweep needs of a runner, besides running trials."""

    @property
    def mirrors(self) -> Mapping[str, Mirror]: ...

    @property
    def projects(self) -> Projects: ...

    def prepare_for(self, matrix: Matrix) -> None: ...

    def commits(self, package: str, release: Release) -> list[Release]:
        """Return the commits of a library's main branch since this release, as versions, oldest first."""


class SweepExecutor:
    """An executor for checks that run side by side. It remembers broken and uninstallable versions."""

    def __init__(self, executor: SweepRunner, broken: Iterable[tuple[str, str]] = ()) -> None:
        self.width = executor.width
        self.keeps_traces = False
        self.broken = set(broken)
        self._executor = executor
        self._commits_lock, self._canary_lock = threading.Lock(), threading.Lock()
        self._commits: dict[tuple[str, str], list[Release]] = {}
        self._uninstallable: dict[str, TrialResult] = {}
        self._canary: dict[str, bool] = {}
        self._as_releases: dict[str, Sequence[Release]] = {}

    def offering(self, package: str, versions: Sequence[Release]) -> "SweepExecutor":
        """Return a copy that lists these nightlies or commits as releases, so that a search bisects them."""
        view = copy.copy(self)
        view._as_releases = {package: versions}
        return view

    def releases(self, package: str) -> list[Release]:
        offered = self._executor.releases(package)
        more = self._as_releases.get(package)
        return sorted_releases([*more, *offered]) if more else offered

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
        """Do nothing, because one check's failure must not end the trials of the others."""

    def observe(self, experiment: Experiment, on_work: Callable[[Activity], None]) -> TrialResult:
        """Run a trial, unless its environment has already proved to be uninstallable."""
        cell = experiment.cell.model_dump_json()
        result = self._uninstallable.get(cell) or self._executor.observe(experiment, on_work)
        # A project's own requirements may be what failed, and that says nothing about other scripts.
        if isinstance(result, Uninstallable) and not experiment.test:
            self._uninstallable[cell] = result
        return result

    def release_in(self, cell: Cell, package: str) -> Release:
        """Return the release of a package that the cell has, even if the index no longer offers it."""
        version = cell.packages[package]
        offered = (release for release in self.releases(package) if release.version == version)
        return next(offered, Release(version, None, frozenset([cell.python])))

    def unreleased(self, package: str, plan: Plan, matrix: Matrix) -> list[Release]:
        """Return the nightlies or commits after the plan's newest release, or none for a pinned package."""
        newest = plan.allowed[package][-1]
        if len(matrix.versions.get(package, [])) == 1:
            return []
        if package == "torch":
            return [each for each in self.nightlies() if Version(each.version) > Version(newest.version)]
        with self._commits_lock:
            if (package, newest.version) not in self._commits:
                self._commits[package, newest.version] = self._executor.commits(package, newest)
            return self._commits[package, newest.version]

    def fault_in(self, package: str, cell: Cell, before: Cell) -> BrokenVersion | None:
        """Return a BrokenVersion if `cell` is uninstallable, or its torch fails CANARY and `before` passes.

        In the second case the version is also added to `broken`, so that other checks skip it.
        """
        version = cell.packages[package]
        if cell.model_dump_json() in self._uninstallable:
            return BrokenVersion(package=package, version=version, kind="uninstallable")
        # If the canary fails on both versions, the fault is this machine's.
        if package == "torch" and not self._passes_canary(cell) and self._passes_canary(before):
            self.broken.add((package, version))
            return BrokenVersion(package=package, version=version, kind="broken")
        return None

    def _passes_canary(self, repro_cell: Cell) -> bool:
        # The answer is used for every issue, so leave out the other packages that this issue chose.
        torch = {"torch": repro_cell.packages["torch"]}
        cell = Cell(python=repro_cell.python, device=repro_cell.device, packages=torch)
        key, script = f"{cell.packages['torch']} {cell.python}", CANARY.format(device=cell.device)
        with self._canary_lock:
            if key not in self._canary:
                tries = (Experiment(script, {}, cell, fresh=fresh) for fresh in (False, True))
                results = (self.observe(experiment, lambda work: None) for experiment in tries)
                self._canary[key] = any(
                    ANY_FAILURE.outcome(each.observation)[0] == "good" for each in results
                )
            return self._canary[key]


class BacklogExecutor(SweepExecutor):
    """An executor that runs all waiting trials of one torch release before it moves to another.

    Many issues then share one warm process, and one install if the disk is small.
    """

    def __init__(self, runner: SweepRunner) -> None:
        super().__init__(runner)
        self.keeps_traces = runner.keeps_traces
        self._changed = threading.Condition()
        self._waiting: Counter[str] = Counter()  # how many trials wait for each release of torch
        self._running = 0
        self._current = ""

    def observe(self, experiment: Experiment, on_work: Callable[[Activity], None]) -> TrialResult:
        with self._slot_for(experiment.cell.packages["torch"]):
            return super().observe(experiment, on_work)

    @contextmanager
    def _slot_for(self, release: str) -> Iterator[None]:
        with self._changed:
            self._waiting[release] += 1
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._running < self.width and self._next_release() == release)
            self._waiting[release] -= 1
            self._running, self._current = self._running + 1, release
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _next_release(self) -> str:
        return self._current if self._waiting[self._current] else self._waiting.most_common(1)[0][0]
