"""Lists each graph break and recompile, with its line in the script and Dynamo's reason."""

from __future__ import annotations

import functools
from typing import Any, Iterable

from repro_templates.harness.errors import headline
from repro_templates.harness.request import MOST_EVENTS, Json


class CompileEvents:
    def __init__(self, script: str) -> None:
        self.script = script
        self.guard_failures: dict[Any, list[Any]] = {}
        self.seen: dict[tuple[str, int | None, str], None] = {}

    def install(self) -> None:
        from torch._dynamo import exc, output_graph, utils

        count, describe = exc.Unsupported.add_to_stats, output_graph.GraphCompileReason.__init__

        @functools.wraps(count)
        def add_to_stats(error: Any, category: str = "unimplemented") -> None:
            if category == "graph_break":
                self._add_break(error.msg, getattr(error, "real_stack", None) or ())
            count(error, category)

        # Some breaks, such as one at a branch on a tensor, are in no counter of older releases.
        @functools.wraps(describe)
        def __init__(reason: Any, *args: Any, **kwargs: Any) -> None:  # noqa: N807
            describe(reason, *args, **kwargs)
            if getattr(reason, "graph_break", reason.reason != "return_value"):
                self._add_break(reason.reason, reason.user_stack)

        exc.Unsupported.add_to_stats = add_to_stats
        output_graph.GraphCompileReason.__init__ = __init__
        self.guard_failures = utils.guard_failures

    def note_skipped_frame(self, error: Any) -> None:
        """Where Dynamo can't resume after a break, it leaves the whole function uncompiled."""
        self._add_break(error.msg, getattr(error, "real_stack", None) or ())

    def note_recompiles(self) -> None:
        """After each call, as the script may reset Dynamo."""
        for code, failures in list(self.guard_failures.items()):
            line = code.co_firstlineno if code.co_filename == self.script else None
            for failure in failures[:MOST_EVENTS]:
                self._add("recompile", line, f"{code.co_name}: {getattr(failure, 'reason', failure)}")

    def reasons_for_breaks(self) -> list[str]:
        return list(dict.fromkeys(reason for kind, _, reason in self.seen if kind == "graph-break"))

    def summary(self) -> list[Json]:
        return [dict(zip(("kind", "line", "reason"), event)) for event in self.seen]

    def join(self, events: list[Json]) -> None:
        for event in events:
            self._add(**event)

    def _add_break(self, reason: object, stack: Iterable[Any]) -> None:
        lines = [frame.lineno for frame in stack if frame.filename == self.script]
        self._add("graph-break", lines[-1] if lines else None, str(reason))

    def _add(self, kind: str, line: int | None, reason: str) -> None:
        if len(self.seen) < MOST_EVENTS:
            self.seen[kind, line, headline(reason)] = None
