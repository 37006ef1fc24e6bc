"""Collects the compiler's diagnostics: graph breaks, recompiles and the TORCH_TRACE log."""

from __future__ import annotations

import base64
import functools
import io
import subprocess
import zipfile
from pathlib import Path
from typing import Any, Iterable

from repro_templates.harness.errors import advice_in, headline, printable, traced_line
from repro_templates.harness.request import (
    MOST_EVENTS,
    TLPARSE,
    TRACE_BYTES,
    TRACE_FOLDER,
    TRACE_LOG,
    Json,
    short_guard,
)

RETURNS = ("RETURN_VALUE", "RETURN_CONST")


class CompileEvents:
    """A list of Dynamo's graph breaks and recompiles, each with its reason and its line in the script."""

    def __init__(self, script: str) -> None:
        self.script = script
        self.guard_failures: dict[Any, list[Any]] = {}
        self.seen: dict[tuple[str, int | None, str], Json] = {}  # by kind, line and reason
        self.guard_stacks: dict[str, Any] = {}  # the traced lines that led to each guard, by its name
        self.frames_ended: set[bool] = set()  # for the traced frames, whether each reached its `return`
        self.traced_functions: set[int] = set()  # the first line of each of the script's, inlined ones too

    def install(self) -> None:
        from torch._dynamo import exc, output_graph, utils

        count, describe = exc.Unsupported.add_to_stats, output_graph.GraphCompileReason.__init__

        @functools.wraps(count)
        def add_to_stats(error: Any, category: str = "unimplemented") -> None:
            if category == "graph_break":
                self._add_break(error.msg, getattr(error, "real_stack", None) or ())
            count(error, category)

        # Older releases don't count some graph breaks, such as a branch on a tensor.
        @functools.wraps(describe)
        def __init__(reason: Any, *args: Any, **kwargs: Any) -> None:  # noqa: N807
            describe(reason, *args, **kwargs)
            if getattr(reason, "graph_break", reason.reason != "return_value"):
                self._add_break(reason.reason, reason.user_stack)

        exc.Unsupported.add_to_stats = add_to_stats
        output_graph.GraphCompileReason.__init__ = __init__
        self.guard_failures = utils.guard_failures
        self._watch_frames()
        self._watch_guards()

    def _watch_frames(self) -> None:
        from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase

        original = InstructionTranslatorBase.run

        @functools.wraps(original)
        def run(translator: Any) -> Any:
            if translator.f_code.co_filename == self.script:
                self.traced_functions.add(translator.f_code.co_firstlineno)
            try:
                return original(translator)
            finally:
                if isinstance(translator, InstructionTranslator):  # not an inlined call
                    self.frames_ended.add(translator.current_instruction.opname in RETURNS)

        InstructionTranslatorBase.run = run

    def _watch_guards(self) -> None:
        """Record the line behind each guard. Some releases do so themselves only when they log guards."""
        from torch import _guards

        if not hasattr(_guards, "GuardsSet"):  # torch 2.0
            return
        original = _guards.GuardsSet.add

        @functools.wraps(original)
        def add(guards: Any, guard: Any, *, skip: int = 0, **kwargs: Any) -> None:
            original(guards, guard, skip=skip + 1, **kwargs)  # or torch names this wrapper as the origin
            if not self.guard_stacks.get(guard.name):
                self.guard_stacks[guard.name] = guard.user_stack or _guards.TracingContext.extract_stack()

        _guards.GuardsSet.add = add

    def note_skipped_frame(self, error: Any) -> None:
        """Record a graph break after which Dynamo can't resume, so that the whole function runs in eager."""
        self._add_break(error.msg, getattr(error, "real_stack", None) or ())

    def note_recompiles(self) -> None:
        """Record the guard failures so far. Do so after each call, because the script may reset Dynamo."""
        for code, failures in list(self.guard_failures.items()):
            line = code.co_firstlineno if code.co_filename == self.script else None
            for failure in failures[:MOST_EVENTS]:
                reason = short_guard(str(getattr(failure, "reason", failure)))
                event = "recompile", line, headline(f"{code.co_name}: {reason}")
                if event not in self.seen:
                    self._add(*event, place=self._origin_of(headline(reason)))

    def reasons_for_breaks(self) -> list[str]:
        return list(dict.fromkeys(reason for kind, _, reason in self.seen if kind == "graph-break"))

    def summary(self) -> list[Json]:
        return [
            dict(zip(("kind", "line", "reason"), event), **details) for event, details in self.seen.items()
        ]

    def join(self, events: list[Json]) -> None:
        for event in events:
            self._add(**event)

    def _origin_of(self, reason: str) -> Json | None:
        """Return the line that read the value whose guard failed, given the reason for a recompile."""
        stacks = {short_guard(name): stack for name, stack in self.guard_stacks.items() if name and stack}
        fitting = [name for name in stacks if name in reason]
        return traced_line(stacks[max(fitting, key=len)], self.script) if fitting else None

    def _add_break(self, reason: object, stack: Iterable[Any]) -> None:
        lines = [frame.lineno for frame in stack if frame.filename == self.script]
        details = {"place": traced_line(stack, self.script), "advice": advice_in(printable(str(reason)))}
        self._add("graph-break", lines[-1] if lines else None, str(reason), **details)

    def _add(self, kind: str, line: int | None, reason: str, **details: Json | None) -> None:
        event = kind, line, headline(reason)
        if len(self.seen) < MOST_EVENTS and not self.seen.get(event, {}).get("place"):
            self.seen[event] = details


def zip_torch_log(folder: Path) -> Json:
    """Return the TORCH_TRACE log as a base64 zip file, with tlparse's report if that fits too.

    The result is empty if the log is too large, or if torch wrote none, as before 2.3.
    """
    logs = sorted(Path(TRACE_FOLDER).glob("*.log"), key=lambda path: path.stat().st_size)
    if not logs:
        return {}
    report = folder / "report"
    if Path(TLPARSE).exists():
        subprocess.run([TLPARSE, logs[-1], "--no-browser", "-o", report], capture_output=True)
    pages = {str(path.relative_to(report)): path for path in sorted(report.rglob("*")) if path.is_file()}
    pages = {name: path for name, path in pages.items() if not name.startswith("raw.")}  # copies of the log
    for files in ({TRACE_LOG: logs[-1], **pages}, {TRACE_LOG: logs[-1]}):
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, path in files.items():
                archive.write(path, name)
        if packed.tell() <= TRACE_BYTES:
            return {"trace": base64.b64encode(packed.getvalue()).decode()}
    return {}
