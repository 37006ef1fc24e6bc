"""Removes the unused import of a missing package, which a script cut from a larger program often has."""

import ast
import logging
import re

import libcst as cst

from workers.schema.observation import Run
from workers.script.editing import PARSE_ERRORS, Position, by_end, edit_script, line_breaks

log = logging.getLogger(__name__)


def missing_package(run: Run | None) -> str | None:
    """The package whose import ended the run. A missing module of a package that is here doesn't count."""
    error = run.error if run else None
    if not error or error.type != "ModuleNotFoundError":
        return None
    # Within a compiled call only the ONNX exporter imports a package of its own.
    if error.call is not None and not (run and "onnx" in run.backends):
        return None
    named = re.fullmatch(r"No module named '(\w{1,60})'", error.message, re.ASCII)
    return named[1] if named else None


def without_import(script: str, package: str) -> str | None:
    """Replace each import of `package` with `pass`. None if the script needs it, or can't be edited."""
    try:
        nodes = list(ast.walk(ast.parse(script)))
    except PARSE_ERRORS as error:
        log.warning("a script keeps its import of %s: %s", package, error)
        return None
    used = {"*", *(node.id for node in nodes if isinstance(node, ast.Name))}
    imports = [
        node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) and package in _packages(node)
    ]
    for node in imports:
        bound = {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
        if bound & used or len(_packages(node)) > 1:
            return None
    remaining = by_end(script, imports)
    note = cst.TrailingWhitespace(cst.SimpleWhitespace("  "), cst.Comment(f"# was an import of {package}"))

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode | cst.FlattenSentinel[cst.CSTNode]:
        if isinstance(node, cst.SimpleStatementLine) and len(node.body) == 1 and end in remaining:
            del remaining[end]
            blank_lines = [cst.EmptyLine(indent=False)] * line_breaks(node.body[0])
            line = node.with_changes(body=[cst.Pass()], trailing_whitespace=note)
            return cst.FlattenSentinel([line, *blank_lines])
        return node

    edited = edit_script(script, edit)
    return None if remaining or edited == script else edited


def _packages(node: ast.Import | ast.ImportFrom) -> set[str]:
    modules = (
        [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    )
    return {module.partition(".")[0] for module in modules}
