"""Edits a stranger's script with LibCST. No line moves, as failures are compared by line."""

import ast
import io
import logging
import tokenize
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

log = logging.getLogger(__name__)

MAX_CHARACTERS = 100_000  # an edit of that much takes seconds
# LibCST's native parser recurses over `a or b or ...` and `import a.b. ...`, and overflows the stack.
# Python's own parser refuses other deep nesting, but reads those as flat lists.
MAX_NAMES_IN_A_STATEMENT = 1000
PARSE_ERRORS = (SyntaxError, ValueError, RecursionError, MemoryError)  # of ast.parse

Position = tuple[int, int]  # a line, and a column in characters
# Takes a node whose children are edited already, and where it ended. Returns it, or its replacement.
Edit = Callable[[cst.CSTNode, Position], cst.CSTNode | cst.FlattenSentinel[Any]]
AstNode = TypeVar("AstNode", bound=ast.expr | ast.stmt)


def edit_script(script: str, edit: Edit) -> str:
    """Apply `edit` to every node. A script that can't be edited safely is returned as it is."""
    try:
        _check_size(script)
        module = MetadataWrapper(cst.parse_module(script), unsafe_skip_copy=True)
        editor = _Editor(edit)
        edited = module.visit(editor).code
        ast.parse(edited)
    except (*PARSE_ERRORS, tokenize.TokenError, cst.ParserSyntaxError) as error:
        log.warning("a script is left unedited: %s: %.200s", type(error).__name__, error)
        return script
    return edited if editor.has_edited else script


def parses(code: str) -> bool:
    try:
        ast.parse(code)
    except PARSE_ERRORS:
        return False
    return True


def by_end(script: str, nodes: Iterable[AstNode]) -> dict[Position, AstNode]:
    """Index the nodes of `ast` by the position that an `Edit` is given. `ast` counts columns in bytes."""
    lines = script.encode().splitlines()
    return {
        (line, len(lines[line - 1][: node.end_col_offset].decode())): node
        for node in nodes
        if (line := node.end_lineno)
    }


def dotted(node: cst.CSTNode) -> str:
    """`torch.cuda.amp` as written. Of `f().a.b` only `.a.b` is left."""
    if isinstance(node, cst.Attribute):
        return f"{dotted(node.value)}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else ""


def line_breaks(node: cst.CSTNode) -> int:
    return cst.Module([]).code_for_node(node).count("\n")


def with_line_breaks(space: cst.BaseParenthesizableWhitespace, count: int) -> cst.CSTNode:
    """Add `count` line breaks to whitespace that stands inside brackets."""
    blank_lines = [cst.EmptyLine(indent=False)] * count
    if isinstance(space, cst.ParenthesizedWhitespace):
        return space.with_changes(empty_lines=[*space.empty_lines, *blank_lines])
    return cst.ParenthesizedWhitespace(empty_lines=blank_lines[1:], indent=True) if count else space


def replace_expression(old: cst.BaseExpression, new: str | cst.BaseExpression) -> cst.BaseExpression:
    """Return `new` with the parentheses of `old`, and with as many lines."""
    new = cst.parse_expression(new) if isinstance(new, str) else new
    new = new.with_changes(lpar=old.lpar, rpar=old.rpar)
    if lost := line_breaks(old) - line_breaks(new):
        closing = cst.RightParen().with_changes(
            whitespace_before=with_line_breaks(cst.SimpleWhitespace(""), lost)
        )
        return new.with_changes(lpar=[*new.lpar, cst.LeftParen()], rpar=[closing, *new.rpar])
    return new


def _check_size(script: str) -> None:
    """Raise one of PARSE_ERRORS for a script that would crash or stall LibCST."""
    if len(script) > MAX_CHARACTERS:
        raise ValueError(f"it has over {MAX_CHARACTERS:,} characters")
    ast.parse(script)
    names = 0
    for token in tokenize.generate_tokens(io.StringIO(script, newline=None).readline):
        if token.type == tokenize.NEWLINE:
            names = 0
        elif token.type == tokenize.NAME:
            names += 1
        elif token.type == tokenize.STRING and "f" in token.string[:2].lower():
            names += len(token.string) // 3  # before Python 3.12, an f-string's code is one token
        if names > MAX_NAMES_IN_A_STATEMENT:
            raise ValueError(f"the statement on line {token.start[0]} is too long")


class _Editor(cst.CSTTransformer):
    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, edit: Edit) -> None:
        super().__init__()
        self._edit = edit
        self.has_edited = False

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> Any:
        end = self.get_metadata(PositionProvider, original_node).end
        edited = self._edit(updated_node, (end.line, end.column))
        self.has_edited |= edited is not updated_node
        return edited
