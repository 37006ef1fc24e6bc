"""Measures the cost of a run's compiled calls: run time, compile time and memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import re
import resource
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, Callable

from repro_templates.harness.cuda import is_capturing
from repro_templates.harness.request import Json

# The meter repeats a script's call until it has this many timings, over this many seconds. It keeps the best,
# because another process on the same core can halve the speed for most of a second.
FEWEST_CALLS, LEAST_SECONDS = 5, 1.0
M_MMAP_THRESHOLD = -3


class Meter:
    def __init__(self, measure: str) -> None:
        self.measure = measure
        self.steady: dict[object, list[float]] = defaultdict(list)  # times of calls that didn't compile
        self.compiling: list[tuple[object, float]] = []
        self.repeats: dict[object, tuple[Callable[[], Any], bool]] = {}  # the last call and its grad mode
        self.frames: dict[object, int] = {}  # Dynamo's frame count after each function's last call
        if measure == "memory":
            # Make malloc return a freed tensor's memory to the system at once.
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
        self.bytes_at_start = _status("RssAnon")
        self.counts_at_start = _counts()  # a warm process has compiled once

    def time(self, function: object, work: Callable[[], Any], *, repeatable: bool = False) -> Any:
        """Run and time a call. It counts as compiling if it is the first, or if Dynamo handles a frame."""
        torch = sys.modules["torch"]
        frames = _frames()
        _wait_for_gpu(torch)
        started = time.perf_counter()
        result = work()
        _wait_for_gpu(torch)
        seconds = time.perf_counter() - started
        # A backward pass is compiled when it first runs, after its forward pass was.
        before = frames if repeatable else self.frames.get(function)
        if function in self.frames and before == _frames():
            self.steady[function].append(seconds)
        else:
            self.compiling.append((function, seconds))
        self.frames[function] = _frames()
        if repeatable and self.measure == "slow":
            self.repeats[function] = work, torch.is_grad_enabled()
        return result

    def watch_backward_passes(self, is_outside_a_call: Callable[[], bool]) -> None:
        import torch._dynamo

        original = torch.Tensor.backward

        def backward(*args: Any, **kwargs: Any) -> Any:
            work = functools.partial(original, *args, **kwargs)
            return self.time("backward", work) if is_outside_a_call() and not is_capturing() else work()

        torch._dynamo.eval_frame.skip_code(backward.__code__)
        torch.Tensor.backward = backward

    def summary(self) -> Json:
        """Return the fields of a `Cost`. If run time is measured, first repeat each function's last call."""
        for function, (work, with_grad) in list(self.repeats.items()):
            times = self.steady[function]
            end = time.perf_counter() + LEAST_SECONDS / len(self.repeats) - sum(times)
            # A call may use up its arguments. If repeating it fails, the script's own calls must suffice.
            with contextlib.suppress(Exception), sys.modules["torch"].set_grad_enabled(with_grad):
                frames = _frames()
                while (len(times) < FEWEST_CALLS or time.perf_counter() < end) and _frames() == frames:
                    self.time(function, work, repeatable=True)
        usual = {function: min(times) for function, times in self.steady.items() if times}
        compiling = [seconds - usual.get(function, 0) for function, seconds in self.compiling]
        return {
            "call_seconds": sum(usual.values()) if usual and self.repeats.keys() <= usual.keys() else None,
            "compile_seconds": max(0.0, sum(compiling)),
            "peak_bytes": self._peak_bytes(),
            **{name: max(0, count - self.counts_at_start[name]) or None for name, count in _counts().items()},
        }

    def _peak_bytes(self) -> int:
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            return int(torch.cuda.max_memory_allocated())
        return max(0, _status("VmHWM") - _status("RssFile") - self.bytes_at_start)


def _frames() -> int:
    counters = sys.modules["torch._dynamo.utils"].counters
    return int(counters["frames"]["total"] + counters["stats"]["unique_graphs"])


def _wait_for_gpu(torch: Any) -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _status(field: str) -> int:
    try:
        status = Path("/proc/self/status").read_text()
    except OSError:
        # This sandbox has no /proc. Fall back on the peak RSS, though that counts libraries' pages too.
        return 0 if field == "RssFile" else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    found = re.search(rf"{field}:\s+(\d+) kB", status)
    return int(found[1]) << 10 if found else 0


def _counts() -> dict[str, int]:
    """Return the counts of nodes, kernels and guards so far. A count that this release lacks is 0."""
    utils, metrics = sys.modules.get("torch._dynamo.utils"), sys.modules.get("torch._inductor.metrics")
    compilations: list[Any] = getattr(utils, "get_compilation_metrics", list)()
    return {
        "nodes": utils.counters["stats"]["calls_captured"] if utils else 0,
        "kernels": getattr(metrics, "generated_kernel_count", 0),
        "guards": sum(getattr(each, "guard_count", None) or 0 for each in compilations),
    }
