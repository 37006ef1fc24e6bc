"""The runner as many investigations share it, keeping to one release for as long as any has a trial there."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from workers.schema.triage import Activity
from workers.search.executor import Experiment, TrialResult
from workers.sweep.executor import SweepExecutor, SweepRunner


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
