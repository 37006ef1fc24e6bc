"""Records the compiled calls of the processes ("ranks") that a script starts with multiprocessing."""

from __future__ import annotations

import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import time
from dataclasses import dataclass
from multiprocessing import context, process
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from repro_templates.harness.cuda import has_driver_started
from repro_templates.harness.importing import when_imported
from repro_templates.harness.instrumentation import merge_coverage
from repro_templates.harness.recording import before_calls, note_unrecorded

if TYPE_CHECKING:
    from repro_templates.harness.instrumentation import Coverage
    from repro_templates.harness.interception import Interceptor
    from repro_templates.harness.recorder import Recorder
    from repro_templates.harness.recording import Call
    from repro_templates.harness.request import Json

CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL, signal.SIGBUS)


class RanksNotSupportedError(Exception):
    """This mode of run, such as float64, can't follow values from one process to another."""


class RankFailedError(Exception):
    """One of the ranks that `Ranks.launch` started exited with an error."""


@dataclass
class RankResult:
    ended_at: float
    error: Json | None
    calls: list[Call]
    recorded: Json  # the summaries of its recorder and its interceptor
    asked: set[str]
    lines: dict[str, dict[int, int]]  # its line coverage, if that is recorded


def _let_gloo_finish(distributed: Any) -> None:
    """Pause before `destroy_process_group`, which deadlocks if a Gloo thread still has a tensor to free."""
    if distributed.is_available():
        before_calls(distributed, "destroy_process_group", lambda *_: time.sleep(0.1))


class Ranks:
    """The child processes of one run. Each is forked, so that it inherits the run's seed and patches."""

    def __init__(
        self,
        interceptor: Interceptor,
        recorder: Recorder,
        folder: Path,
        coverage: Coverage | None,
        *,
        supported: bool,
    ) -> None:
        self.interceptor, self.recorder, self.supported = interceptor, recorder, supported
        self.folder, self.coverage = folder, coverage
        self.started: list[Any] = []

    def install(self) -> None:
        start, process_id = process.BaseProcess.start, os.getpid()

        def start_as_a_rank(child: Any) -> None:
            # Inductor's own workers aren't ranks. And a fork can't use CUDA once the driver has started.
            if os.getpid() == process_id and not self.recorder.in_call and not has_driver_started():
                self._adopt(child)
            start(child)

        process.BaseProcess.start = start_as_a_rank  # type: ignore[method-assign,assignment]

    def launch(self, count: int, script: Callable[[], None]) -> None:
        """Run the whole script in each of `count` processes until one fails, as torchrun does."""

        def run(rank: int) -> None:
            os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)))
            os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)))
            os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="29500")
            script()

        ranks = [multiprocessing.Process(target=run, args=(rank,)) for rank in range(count)]
        for rank in ranks:
            rank.start()
        while running := [rank.sentinel for rank in ranks if rank.exitcode is None]:
            if any(rank.exitcode for rank in ranks):
                break
            multiprocessing.connection.wait(running)
        if any(rank.exitcode for rank in ranks):
            raise RankFailedError

    def join(self) -> Json | None:
        """Add the ranks' records to the run's. If any failed, add only the first, and return its error.

        If a rank crashed, raise its signal in this process too, unless a compiled call had raised an error.
        """
        paths = [self._path(place) for place in range(len(self.started))]
        # These pickles are written and read inside the sandbox, and never leave it.
        results: list[RankResult] = [pickle.loads(path.read_bytes()) for path in paths if path.exists()]
        crashes = [-child.exitcode for child in self._unclosed() if -(child.exitcode or 0) in CRASHES]
        failed = [result for result in results if result.error]
        # A crash of a rank is a crash of the script, unless an exception came before it.
        if crashes and not any(result.recorded["call_errors"] for result in failed):
            signal.raise_signal(crashes[0])
        if failed:
            first = min(failed, key=lambda result: result.ended_at)
            return self._add(first, [])
        if any(path.with_suffix(".began").exists() and not path.exists() for path in paths):
            note_unrecorded()  # a rank was killed before it could report
        for result in results:
            self._add(result, result.calls if result.recorded["calls"] else [])
        return None

    def _adopt(self, child: Any) -> None:
        is_a_fork = isinstance(child, context.ForkProcess) or (
            isinstance(child, context.Process) and multiprocessing.get_start_method(True) in (None, "fork")
        )
        if self.interceptor.recorder is None and not is_a_fork:
            note_unrecorded()  # the script didn't ask for a fork, so its errors may be our doing
        # Import Dynamo once, not in each rank. Don't with a GPU, where the import may start the driver.
        if "torch" in sys.modules and "CUDA_VISIBLE_DEVICES" not in os.environ:
            importlib.import_module("torch._dynamo")
        run, path = child.run, self._path(len(self.started))
        child._Popen = context.ForkProcess._Popen
        child.run = lambda: self._run_rank(run, path)
        self.started.append(child)

    def _run_rank(self, run: Callable[[], None], path: Path) -> None:
        recorder, described = self.recorder, None
        if "torch" in sys.modules:
            sys.modules["torch"].set_num_threads(1)  # OpenMP's threads don't survive a fork
        when_imported("torch.distributed", _let_gloo_finish)
        recorder.start_over(lambda: self._begin(path))
        try:
            run()
        except BaseException as error:
            # A launcher's wrapper turns a rank's exception into an exit status.
            cause = error.__context__ if isinstance(error, SystemExit) and error.code else error
            if cause and not isinstance(cause, SystemExit):
                described = recorder.describe(cause)
            raise
        finally:
            calls = recorder.snapshotter.finish() if recorder.snapshotter else []
            recorded = {**recorder.summary(), **self.interceptor.summary()}
            sys.settrace(None)
            lines = self.coverage.lines if self.coverage else {}
            result = RankResult(time.monotonic(), described, calls, recorded, recorder.asked, lines)
            path.with_suffix(".draft").write_bytes(pickle.dumps(result))
            path.with_suffix(".draft").rename(path)

    def _begin(self, path: Path) -> None:
        if not self.supported:
            raise RanksNotSupportedError
        path.with_suffix(".began").touch()

    def _add(self, result: RankResult, calls: list[Call]) -> Json | None:
        self.interceptor.join(result.recorded)
        if self.coverage:
            merge_coverage(self.coverage.lines, result.lines)
        self.recorder.asked |= result.asked
        return self.recorder.join(result.recorded, calls, result.error)

    def _unclosed(self) -> list[Any]:
        return [child for child in self.started if not child._closed]

    def _path(self, place: int) -> Path:
        return self.folder / f"{place}.rank"
