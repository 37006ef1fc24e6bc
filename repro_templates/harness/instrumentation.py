"""Records what a run executes: queries such as `is_compiling()` or `cuda.is_available()`, and lines."""

from __future__ import annotations

import ast
import builtins
import importlib.util
import inspect
import itertools
import re
import sys
import traceback
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

from repro_templates.harness.request import COUNT_OF_GRAPHS, COUNT_OF_OPS, OWN_CODE

NOTE, REORDER = "__note_question__", "__reorder__"
MEMORY = [f"{peak}memory_{what}" for peak in ("", "max_") for what in ("allocated", "reserved", "summary")]
SUBJECTS = {
    # With any of these, the script itself chooses to run other code when it is compiled. A twin can take
    # that path too, but only for the first kind.
    "compiling": {"is_compiling", "is_dynamo_compiling"},
    "tracing": {"is_exporting", "substitute_in_graph"},
    "gpu": {"is_available", "device_count", "current_accelerator"},
    "counters": {"counters", "metrics", "compile_times", "profiler", *MEMORY},
}
ITERATING_BUILTINS = {"list", "tuple", "iter", "enumerate", "zip", "map", "filter"}


def instrument(tree: ast.Module, asked: set[str], *, is_twin: bool) -> None:
    """Rewrite the script in place, so that a query such as `is_compiling()` adds its subject to `asked`.

    This is for uncompiled runs. Assertions on the number of graphs or ops are removed, as they can't hold
    there. A twin varies what may rightly differ under the compiler: it is told that it is being compiled, and
    its sets come in another order.
    """

    def note(subject: str, value: Any) -> Any:
        if not _belongs_to_torch(value):
            return value
        asked.add(subject)
        return (lambda: True) if is_twin and subject == "compiling" else value

    setattr(builtins, NOTE, note)
    setattr(builtins, REORDER, lambda items: list(items)[::-1] if type(items) in (set, frozenset) else items)
    _Instrumenter().visit(tree)
    if is_twin:
        _reorder_sets(tree)
    ast.fix_missing_locations(tree)


def _reorder_sets(tree: ast.Module) -> None:
    def reordered(items: ast.expr) -> ast.expr:
        if isinstance(items, ast.Starred):
            return items
        return ast.copy_location(ast.Call(ast.Name(REORDER, ast.Load()), [items], []), items)

    for node in list(ast.walk(tree)):
        if isinstance(node, (ast.For, ast.comprehension)):
            node.iter = reordered(node.iter)
        elif isinstance(node, ast.Starred) and isinstance(node.ctx, ast.Load):
            node.value = reordered(node.value)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ITERATING_BUILTINS:
            node.args = list(map(reordered, node.args))


class MissingPackageWatcher:
    """The last import finder. It records that the script tried to import a package that is missing."""

    def __init__(self, script: str, asked: set[str]) -> None:
        self.script, self.asked = script, asked

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if path is None and next((file for file in files if "importlib" not in file), None) == self.script:
            self.asked.add("missing package")


def _belongs_to_torch(value: Any) -> bool:
    """Return whether the value is torch's, and not something of the script's with the same name."""
    if isinstance(value, (FunctionType, ModuleType)):
        return str(getattr(value, "__module__", value.__name__)).partition(".")[0] == "torch"
    return value is getattr(sys.modules.get("torch._dynamo.utils"), "counters", NOTE)


class _Instrumenter(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        if _counts_graphs(node.test):
            node.test = ast.copy_location(ast.Constant(value=True), node.test)
        return self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        method = _name(node.value.func) if isinstance(node.value, ast.Call) else None
        if re.match("assert[A-Z]", method or "") and _counts_graphs(node):
            return ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return _noted(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return _noted(node)


def _counts_graphs(check: ast.AST) -> bool:
    """Return whether an assertion is about the number of compiled graphs or ops."""
    names = [_name(inner) or getattr(inner, "value", None) for inner in ast.walk(check)]
    return any(
        isinstance(name, str) and (COUNT_OF_GRAPHS.fullmatch(name) or COUNT_OF_OPS.fullmatch(name))
        for name in names
    )


def _name(node: ast.AST) -> str | None:
    return getattr(node, "attr", None) or getattr(node, "id", None)


def _noted(node: ast.Attribute | ast.Name) -> ast.expr:
    subject = next((subject for subject, names in SUBJECTS.items() if _name(node) in names), None)
    if subject is None or not isinstance(node.ctx, ast.Load):
        return node
    noting = ast.Call(ast.Name(NOTE, ast.Load()), [ast.Constant(value=subject), node], [])
    return ast.copy_location(noting, node)


class Coverage:
    """A record of which lines of one package ran, by file, with the order in which each last ran."""

    def __init__(self, package: str, script: str) -> None:
        spec = None if package == OWN_CODE else importlib.util.find_spec(package)
        origin = script if package == OWN_CODE else spec and spec.origin
        self.folder = f"{Path(origin).parent}/" if origin else "//"
        self.package = package
        self.lines: dict[str, dict[int, int]] = {}

    def start(self) -> None:
        import torch._dynamo

        folder, files, clock = self.folder, self.lines, itertools.count()
        is_own = self.package == OWN_CODE

        def on_call(frame: FrameType, event: str, argument: Any) -> Any:
            code = frame.f_code
            # Skip a package's module and class bodies, which run wherever they are first imported.
            counts = is_own or code.co_flags & inspect.CO_NEWLOCALS
            if not (counts and code.co_filename.startswith(folder)):
                return None
            if code.co_filename not in files:
                files[code.co_filename] = {}
            return on_line

        def on_line(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "line":
                files[frame.f_code.co_filename][frame.f_lineno] = next(clock)
            return on_line

        for function in (on_call, on_line):
            torch._dynamo.eval_frame.skip_code(function.__code__)
        sys.settrace(on_call)

    def stop(self) -> dict[str, dict[int, int]]:
        sys.settrace(None)
        return {
            f"{self.package}/{file[len(self.folder) :]}": {line: time for line, time in lines.items() if line}
            for file, lines in self.lines.items()
            if file.endswith(".py")
        }


def merge_coverage(files: dict[str, dict[int, int]], more: dict[str, dict[int, int]]) -> None:
    """Add the lines in `more` to `files`."""
    for file, lines in more.items():
        files.setdefault(file, {}).update(lines)
