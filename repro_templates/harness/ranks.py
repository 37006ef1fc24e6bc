"""Records the processes of torch.multiprocessing.spawn. Their calls join the run's own, rank after rank."""

from __future__ import annotations

import functools
import importlib
import pickle
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from repro_templates.harness.errors import describe_error
from repro_templates.harness.importing import when_imported
from repro_templates.harness.unrecorded import note_unrecorded

if TYPE_CHECKING:
    from repro_templates.harness.interception import Interceptor
    from repro_templates.harness.recorder import Recorder
    from repro_templates.harness.recording import Call
    from repro_templates.harness.request import Json


class RanksNotSupportedError(Exception):
    """This kind of run, such as the one in float64, can't follow values from one process to another."""


@dataclass
class RankResult:
    ended_at: float
    error: Json | None
    calls: list[Call]
    recorded: Json  # the summaries of its recorder and its interceptor
    asked: set[str]


class Ranks:
    """The ranks are forks, so that they inherit the run's seed and interception."""

    def __init__(self, interceptor: Interceptor, recorder: Recorder, *, supported: bool) -> None:
        self.interceptor, self.recorder, self.supported = interceptor, recorder, supported

    def install(self) -> None:
        for module in ("torch.multiprocessing.spawn", "torch.multiprocessing"):
            when_imported(module, self._replace)

    def _replace(self, module: Any) -> None:
        original = getattr(module.start_processes, "__wrapped__", module.start_processes)

        @functools.wraps(original)
        def start_processes(
            fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *more: Any, **options: Any
        ) -> Any:
            if not join or sys.modules["torch"].cuda.is_initialized():  # a fork can't follow CUDA's start
                return original(fn, args, nprocs, join, *more, **options)
            return self._run(lambda rank: original(rank, args, nprocs, start_method="fork"), fn)

        module.start_processes = start_processes

    def _run(self, start: Callable[[Any], Any], function: Callable[..., Any]) -> Any:
        if not self.supported:
            raise RanksNotSupportedError
        if self.interceptor.recorder is None:
            note_unrecorded()  # a fork is not quite what the script asked for, so its errors blame nobody
        importlib.import_module("torch._dynamo")  # once, and not in each rank
        folder = Path(tempfile.mkdtemp())
        try:
            start(functools.partial(self._be_a_rank, function, folder))
        except Exception as error:
            if name := getattr(error, "signal_name", None):
                signal.raise_signal(signal.Signals[name])  # a crash of a rank is a crash of the script
            # The others have failed, or were ended, only because the first did.
            failed = [result for result in _results(folder) if result.error]
            if failed:
                first = min(failed, key=lambda result: result.ended_at)
                self._join(first, [], error)
            raise
        for result in _results(folder):
            self._join(result, result.calls, None)
        return None

    def _be_a_rank(self, function: Callable[..., Any], folder: Path, rank: int, *args: Any) -> None:
        recorder, account = self.recorder, None
        sys.modules["torch"].set_num_threads(1)  # OpenMP's threads don't survive a fork
        recorder.start_over()
        try:
            function(rank, *args)
        except BaseException as error:
            account = recorder.account_of(error) or describe_error(error, recorder.script, recorder.callers())
            raise
        finally:
            calls = recorder.snapshotter.finish() if recorder.snapshotter else []
            recorded = {**recorder.summary(), **self.interceptor.summary()}
            result = RankResult(time.monotonic(), account, calls, recorded, recorder.asked)
            draft = folder / f"draft.{rank}"
            draft.write_bytes(pickle.dumps(result))
            draft.rename(folder / f"{rank:04}.rank")

    def _join(self, result: RankResult, calls: list[Call], error: Exception | None) -> None:
        self.interceptor.join(result.recorded)
        self.recorder.asked |= result.asked
        self.recorder.join(result.recorded, calls, (error, result.error) if error and result.error else None)


def _results(folder: Path) -> list[RankResult]:
    # These pickles are written and read inside the sandbox, and never leave it.
    return [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("*.rank"))]
