"""Notes what the script asks about its machine or the compiler. Only a line that runs asks anything."""

from __future__ import annotations

import ast
import builtins
import re
import sys
import traceback
from types import FunctionType, ModuleType
from typing import Any

from repro_templates.harness.request import COUNT_OF_GRAPHS, COUNT_OF_OPS

NOTE = "__note_question__"
MEMORY = [f"{peak}memory_{what}" for peak in ("", "max_") for what in ("allocated", "reserved", "summary")]
SUBJECTS = {
    "compiling": {"is_compiling", "is_dynamo_compiling", "is_exporting"},
    "gpu": {"is_available", "device_count", "current_accelerator"},
    "counters": {"counters", "metrics", "compile_times", "profiler", *MEMORY},
}


def instrument(tree: ast.Module, asked: set[str]) -> None:
    """For an uncompiled run, which adds each subject to `asked` as it comes up."""

    def note(subject: str, value: Any) -> Any:
        if _is_torchs(value):
            asked.add(subject)
        return value

    setattr(builtins, NOTE, note)
    _Instrumenter().visit(tree)
    ast.fix_missing_locations(tree)


class MissingPackageWatcher:
    """The last finder, so it hears only of what no other has. A script may catch the ImportError."""

    def __init__(self, script: str, asked: set[str]) -> None:
        self.script, self.asked = script, asked

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        if path is None and next((file for file in files if "importlib" not in file), None) == self.script:
            self.asked.add("missing package")


def _is_torchs(value: Any) -> bool:
    """A function or a variable of the script's own may have the same name."""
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
    """An assertion on the number of graphs, or of their ops, can't hold where nothing is compiled."""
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
