"""Records each call of a compiled function: what went in, what came out, and what Dynamo did."""

from __future__ import annotations

import functools
import os
import time
import traceback
from collections import Counter
from typing import TYPE_CHECKING, Any, Callable

from repro_templates.harness.controls import drops_guards
from repro_templates.harness.cuda import is_capturing, watch_what_is_skipped
from repro_templates.harness.errors import describe_error
from repro_templates.harness.events import CompileEvents
from repro_templates.harness.meter import Meter
from repro_templates.harness.recording import note_unrecorded
from repro_templates.harness.request import MOST_ERRORS, MOST_EVENTS, Json

if TYPE_CHECKING:
    from repro_templates.harness.recording import Call
    from repro_templates.harness.snapshots import Invocation, Snapshotter

COMPARED_IF_TIMED = 2  # a timed run copies the values of only this many calls, as copying disturbs timing
# The slow twin sleeps as if it compiled, which shows the prints and checks that depend on the clock.
FIRST_CALL_SECONDS, LATER_CALL_SECONDS, SLOWED_CALLS = 1.0, 0.01, 100
# Dynamo raises these when it merely declines to compile a frame.
DECLINED = {"Unsupported", "UserError", "SkipFrame", "SkipCodeRecursiveException"}


class Recorder:
    """The record of one process's compiled calls: their number, their errors and their graphs."""

    def __init__(
        self,
        script: str,
        make_snapshotter: Callable[[], Snapshotter],
        asked: set[str],
        *,
        compiling: bool,
        slowly: bool,
        meter: Meter | None = None,
    ) -> None:
        self.meter = meter
        self.events = CompileEvents(script)
        self.script = script
        self.make_snapshotter = make_snapshotter
        self.asked = asked
        self.compiling = compiling
        self.slowly = slowly
        self.snapshotter: Snapshotter | None = None
        self.in_call = False
        self.compiles_backward = False  # true under compiled autograd, where a backward pass is a call too
        self.has_unguarded_functions = False  # such as one marked `allow_in_graph`
        self.skipped_for_gpu: set[str] = set()
        self.start_over()

    def start_over(self, on_first_call: Callable[[], None] = lambda: None) -> None:
        """Clear the record, so that a forked rank reports only what it does itself."""
        self.on_first_call = on_first_call
        self.process = os.getpid()
        self.calls = 0
        self.exports = 0  # how many of the calls return a program, as export does, instead of values
        self.unguarded_calls: list[int] = []  # the calls that run code without guards, which can go stale
        self.graphs = 0
        self.compilations: Counter[object] = Counter()
        self.events.seen.clear()
        self.events.frames_ended.clear()
        self.events.traced_functions.clear()
        self.call_errors: list[tuple[BaseException | None, Json]] = []
        self.swallowed: list[Json] = []
        if self.snapshotter:
            self.snapshotter.calls = []

    def join(self, summary: Json, calls: list[Call], error: Json | None) -> Json | None:
        """Append a child process's calls to this record. Return its error, with the call's new number."""

        def renumbered(described: Json) -> Json:
            return {**described, "call": self.calls + described["call"]} if "call" in described else described

        for call in calls:
            call.number = None if call.number is None else self.calls + call.number
            self.ensure_started().calls.append(call)
        self.call_errors += [(None, renumbered(described)) for described in summary["call_errors"]]
        del self.call_errors[MOST_ERRORS:]
        error = error and renumbered(error)
        self.unguarded_calls += [self.calls + number for number in summary["unguarded_calls"]]
        self.swallowed += summary["swallowed"]
        self.skipped_for_gpu.update(summary["skipped_for_gpu"])
        self.events.join(summary["events"])
        self.compilations[0] = max(self.compilations[0], summary["recompiles"] + 1)
        self.calls += summary["calls"]
        self.exports += summary["traces"]
        self.graphs += summary["graphs"]
        return error

    def record_export(self, work: Callable[[], Any]) -> Any:
        """Run a compiler call that returns a program, such as export. Count it, and keep only its errors."""
        if self.in_call:
            return work()
        self.ensure_started()
        self.exports += 1
        program = self._call(work, object())
        if self.compiling:
            self.graphs += 1
        return program

    def watch(
        self, function: Callable[..., Any], target: Any, *, values_only: bool = False
    ) -> Callable[..., Any]:
        """Wrap `function` to record each call. `target` is what the script gave to torch.compile."""
        import torch._dynamo

        from repro_templates.harness.snapshots import Invocation

        snapshotter = self.ensure_started()
        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", torch._dynamo.is_compiling)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self.in_call:
                return function(*args, **kwargs)
            return self._record(snapshotter, function, Invocation(target, args, kwargs, values_only))

        # When another compiled function calls the wrapper, Dynamo must not compile it as user code.
        torch._dynamo.eval_frame.skip_code(watched.__code__)
        return functools.update_wrapper(watched, function)

    @property
    def current_call(self) -> int:
        """The number of the call that is running, or else of the next call."""
        return self.calls - 1 if self.in_call else self.calls

    def describe(self, error: BaseException) -> Json:
        """Return the error as plain data. If a compiled call raised it, reuse the description made then."""
        for raised, described in self.call_errors:
            if raised is error:
                return described
        return describe_error(error, self.script)

    def summary(self) -> Json:
        return {
            "calls": self.calls,
            "traces": self.exports,
            "unguarded_calls": self.unguarded_calls,
            "traced_whole": self.events.frames_ended == {True},
            "traced_functions": sorted(self.events.traced_functions)[:MOST_EVENTS],
            "graphs": self.graphs,
            "recompiles": max(self.compilations.values(), default=1) - 1,
            "graph_breaks": self.events.reasons_for_breaks()[:20],
            "events": self.events.summary(),
            "call_errors": [described for _, described in self.call_errors],
            "swallowed": self.swallowed[:MOST_ERRORS],
            "skipped_for_gpu": sorted(self.skipped_for_gpu),
        }

    def ensure_started(self) -> Snapshotter:
        if self.snapshotter:
            return self.snapshotter
        if self.compiling:
            self._watch_for_swallowed_errors()
            self.events.install()
            watch_what_is_skipped(self.skipped_for_gpu)
        self.snapshotter = self.make_snapshotter()
        if self.meter:
            self.meter.watch_backward_passes(lambda: bool(self.calls) and not self.in_call)
        else:
            self._watch_backward_passes(self.snapshotter)
        return self.snapshotter

    def _record(self, snapshotter: Snapshotter, function: Callable[..., Any], invocation: Invocation) -> Any:
        self.has_unguarded_functions |= drops_guards({})
        if self.has_unguarded_functions:
            self.unguarded_calls.append(self.calls)
        work = functools.partial(function, *invocation.args, **invocation.kwargs)
        if self.slowly and self.calls < SLOWED_CALLS:
            time.sleep(LATER_CALL_SECONDS if self.calls else FIRST_CALL_SECONDS)
        if is_capturing():
            note_unrecorded()  # the values exist only when the CUDA graph is replayed, which we don't see
            return self._count_graphs(lambda: self._call(work, id(function)), id(function))
        if self.meter and self.calls >= COMPARED_IF_TIMED:
            return self._count_graphs(lambda: self._call(work, id(function)), id(function))
        return self._count_graphs(
            lambda: self._call_with_snapshots(snapshotter, work, id(function), invocation), id(function)
        )

    def _count_graphs(self, call: Callable[[], Any], function: object) -> Any:
        from torch._dynamo.utils import counters

        # Take a difference, not the total, because scripts clear these counters themselves.
        graphs = counters["stats"]["unique_graphs"]
        result = call()
        new_graphs = counters["stats"]["unique_graphs"] - graphs
        if new_graphs > 0:
            self.graphs += new_graphs
            self.compilations[function] += 1
            self.events.note_recompiles()
        return result

    def _call_with_snapshots(
        self, snapshotter: Snapshotter, work: Callable[[], Any], function: int, invocation: Invocation
    ) -> Any:
        callers = self.callers()
        snapshotter.before(callers[0].lineno if callers else None, self.calls, invocation)
        try:
            result = self._call(work, function)
        except BaseException as error:
            snapshotter.raised(error)
            raise
        finally:
            if snapshotter.current:
                snapshotter.current.asks_if_tracing = "tracing" in self.asked
        snapshotter.after(result, invocation)
        return result

    def callers(self) -> list[traceback.FrameSummary]:
        return [frame for frame in traceback.extract_stack() if frame.filename == self.script]

    def _call(self, work: Callable[[], Any], function: object) -> Any:
        """Run and count one call, keeping its error. `function` is the callee's id, or else a new object."""
        if not self.calls:
            self.on_first_call()
        number, self.calls, self.in_call = self.calls, self.calls + 1, True
        try:
            if self.meter and not is_capturing():  # the meter waits for the GPU, which ends a capture
                return self.meter.time(function, work, repeatable=isinstance(function, int))
            return work()
        except BaseException as error:
            self.events.note_recompiles()  # the script may have made a recompile an error
            if len(self.call_errors) < MOST_ERRORS:
                described = describe_error(error, self.script, self.callers(), compiled=self.compiling)
                self.call_errors.append((error, {**described, "call": number}))
            raise
        finally:
            self.in_call = False

    def _watch_backward_passes(self, snapshotter: Snapshotter) -> None:
        """Record the gradients after each backward pass. This works from torch 2.3 on."""
        import torch._dynamo

        # Patch the function under `backward` and `grad`, because Dynamo recognises those two by identity.
        original = getattr(torch.autograd, "_engine_run_backward", None)
        if original is None:
            return

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            # AOTAutograd traces a backward pass of its own, and checkpoints run one inside another.
            follows_compiling = self.calls or self.compiles_backward
            is_nested = self.in_call or torch._C._current_graph_task_id() >= 0
            if is_nested or not follows_compiling or is_capturing():
                return original(*args, **kwargs)
            work = functools.partial(original, *args, **kwargs)
            if self.compiles_backward:
                gradients = self._count_graphs(lambda: self._call(work, object()), object())
            else:
                gradients = work()
            snapshotter.after_backward(gradients)
            return gradients

        torch._dynamo.eval_frame.skip_code(run_backward.__code__)
        torch.autograd._engine_run_backward = run_backward

    def _watch_for_swallowed_errors(self) -> None:
        from torch._dynamo import config, convert_frame

        original = convert_frame._compile

        @functools.wraps(original)
        def compile_frame(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except Exception as error:
                classes = {c.__name__ for c in type(error).__mro__}
                if "Unsupported" in classes:
                    self.events.note_skipped_frame(error)
                if config.suppress_errors and not DECLINED & classes:
                    self.swallowed.append(describe_error(error, self.script, compiled=True))
                raise

        convert_frame._compile = compile_frame
