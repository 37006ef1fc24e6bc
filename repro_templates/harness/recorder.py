"""Records each call of a compiled function: what went in, what came out, and what Dynamo did."""

from __future__ import annotations

import functools
import traceback
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable

from repro_templates.harness.errors import describe_error, headline
from repro_templates.harness.request import Json

if TYPE_CHECKING:
    from repro_templates.harness.snapshots import Camera

MOST_ERRORS = 10
# What Dynamo raises when it merely declines a frame.
DECLINED = {"Unsupported", "UserError", "SkipFrame", "SkipCodeRecursiveException"}


class Recorder:
    def __init__(self, script: str, *, compiling: bool, nudging: bool) -> None:
        self.nudging = nudging
        self.script = script
        self.compiling = compiling
        self.camera: Camera | None = None
        self.in_call = False
        self.calls = 0
        self.graphs = 0
        self.compilations: Counter[int] = Counter()
        self.graph_breaks: dict[str, None] = {}
        self.call_errors: list[tuple[BaseException, Json]] = []
        self.swallowed: list[Json] = []

    def watch(self, function: Callable[..., Any], owner: Any) -> Callable[..., Any]:
        import torch._dynamo

        camera = self.camera or self._start()
        is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", torch._dynamo.is_compiling)

        def watched(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or self.in_call:
                return function(*args, **kwargs)
            return self._record(camera, function, owner, args, kwargs)

        # Called from inside another compiled function, this frame must not be compiled as the user's.
        torch._dynamo.eval_frame.skip_code(watched.__code__)
        return functools.update_wrapper(watched, function)

    def account_of(self, error: BaseException) -> Json | None:
        return next((account for raised, account in self.call_errors if raised is error), None)

    def save(self, path: Path) -> None:
        if self.camera:
            self.camera.save(path)

    def summary(self) -> Json:
        return {
            "calls": self.calls,
            "graphs": self.graphs,
            "recompiles": max(self.compilations.values(), default=1) - 1,
            "graph_breaks": list(self.graph_breaks)[:20],
            "call_errors": [account for _, account in self.call_errors],
            "swallowed": self.swallowed[:MOST_ERRORS],
        }

    def _start(self) -> Camera:
        from repro_templates.harness.snapshots import Camera

        if self.compiling:
            self._watch_for_swallowed_errors()
        self.camera = Camera(nudging=self.nudging)
        return self.camera

    def _record(
        self, camera: Camera, function: Callable[..., Any], owner: Any, args: Any, kwargs: Any
    ) -> Any:
        from torch._dynamo.utils import counters

        # Differences, not totals: scripts clear these counters themselves.
        graphs, breaks = counters["stats"]["unique_graphs"], Counter(counters["graph_break"])
        callers = [frame for frame in traceback.extract_stack() if frame.filename == self.script]
        number, self.calls, self.in_call = self.calls, self.calls + 1, True
        camera.before(callers[0].lineno if callers else None, owner, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            camera.raised(error)
            if len(self.call_errors) < MOST_ERRORS:
                account = describe_error(error, self.script, callers, compiled=self.compiling)
                self.call_errors.append((error, {**account, "call": number}))
            raise
        finally:
            self.in_call = False
        camera.after(result, owner, args, kwargs)
        new_graphs = counters["stats"]["unique_graphs"] - graphs
        if new_graphs > 0:
            self.graphs += new_graphs
            self.compilations[id(function)] += 1
        self.graph_breaks.update(dict.fromkeys(map(headline, Counter(counters["graph_break"]) - breaks)))
        return result

    def _watch_for_swallowed_errors(self) -> None:
        from torch._dynamo import config, convert_frame

        original = convert_frame._compile

        @functools.wraps(original)
        def compile_frame(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except Exception as error:
                if config.suppress_errors and not DECLINED & {c.__name__ for c in type(error).__mro__}:
                    self.swallowed.append(describe_error(error, self.script, compiled=True))
                raise

        convert_frame._compile = compile_frame
