"""A script cut from a larger program often still imports a package that it has no use for."""

import ast
import re

from workers.schema.observation import Run


def missing_package(run: Run | None) -> str | None:
    """The one whose import ended the run. A missing module of a package that is here doesn't count."""
    error = run.error if run else None
    if not error or error.type != "ModuleNotFoundError" or error.call is not None:
        return None
    named = re.fullmatch(r"No module named '(\w{1,60})'", error.message, re.ASCII)
    return named[1] if named else None


def without_import(script: str, package: str) -> str | None:
    """The script with its line numbers kept, or None if it needs that package."""
    nodes = list(ast.walk(ast.parse(script)))
    used = {"*", *(node.id for node in nodes if isinstance(node, ast.Name))}
    lines = script.split("\n")
    imports = [
        node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) and package in _packages(node)
    ]
    for node in imports:
        first, end = node.lineno - 1, node.end_lineno or node.lineno
        bound = {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
        indent = lines[first][: node.col_offset]
        shares_its_line = indent.strip() or ";" in lines[end - 1]
        if bound & used or shares_its_line or len(_packages(node)) > 1:
            return None
        lines[first:end] = [f"{indent}pass  # was an import of {package}", *[""] * (end - first - 1)]
    return "\n".join(lines) if imports else None


def _packages(node: ast.Import | ast.ImportFrom) -> set[str]:
    modules = [node.module or ""] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
    return {module.partition(".")[0] for module in modules}
