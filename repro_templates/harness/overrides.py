"""What a trial changes beside torch.compile's arguments."""

from __future__ import annotations

import ast
import importlib
from typing import Any, Callable

from repro_templates.harness.request import NAME_LENGTH, Request, module_of

BISECTOR = "torch._inductor.compiler_bisector.CompilerBisector"
MOST_APPLICATIONS = 2000


def what_is_missing(request: Request) -> str | None:
    """Old releases accept any setting in silence, which would pass for a trial of it."""
    for name in [*request.settings, *([BISECTOR] if request.subsystem else [])]:
        try:
            holder, attribute = _holder(name)
            getattr(holder, attribute)
        except (ImportError, AttributeError):
            return name
    return None


def _holder(name: str) -> tuple[Any, str]:
    module = module_of(name)
    holder = importlib.import_module(module)
    *groups, attribute = name[len(module) + 1 :].split(".")
    for group in groups:
        holder = getattr(holder, group)
    return holder, attribute


def keep_out_of_graph(tree: ast.Module, function: str) -> None:
    """Put torch.compiler.disable on the function, without moving any line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == function:
            decorator = ast.parse("__import__('torch._dynamo')._dynamo.disable", mode="eval").body
            for part in ast.walk(decorator):
                ast.copy_location(part, node)
            node.decorator_list.append(decorator)


def limit_subsystem(subsystem: str, keep: int, applications: list[str]) -> None:
    """torch asks its bisector before each pass, decomposition and lowering. We answer in its place."""

    def disable(backend: str, asked: str, describe: Callable[[], str] | None = None) -> bool:
        if asked != subsystem:
            return False
        if len(applications) < MOST_APPLICATIONS:
            applications.append(str(describe() if describe else asked)[:NAME_LENGTH])
        return len(applications) > keep

    getattr(*_holder(BISECTOR)).disable_subsystem = staticmethod(disable)
