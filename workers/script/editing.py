"""Edits a stranger's script with LibCST. No line moves, as failures are compared by line.

Writes arguments into a script's calls of torch.compile and torch.export.export, as its author would.
"""

import ast
import io
import logging
import re
import tokenize
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from repro_templates.harness.request import EXPORTS_OWN, INDUCTORS_OWN, OPTIMIZE_NAMES
from repro_templates.models.live_code import LiveCode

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


COMPILE = re.compile(r"torch(\.compiler)?\.compile")
OPTIMIZE = re.compile(r"torch\._dynamo(\.eval_frame)?\.optimize")
EXPORT = re.compile(r"torch\.export\.export(_for_training)?")
IN_PLACE = re.compile(r".*\.compile(_repeated_blocks)?")
EQUAL = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
Arguments = Mapping[str, bool | str]


def with_arguments(script: str, arguments: Arguments) -> str:
    """If the script can't be edited, the harness forces the arguments, and says that it did."""
    return _with_arguments(script, tuple(arguments.items())) if arguments else script


@lru_cache(maxsize=64)
def _with_arguments(script: str, arguments: tuple[tuple[str, bool | str], ...]) -> str:
    try:
        code = LiveCode(script)
    except PARSE_ERRORS as error:  # a maintainer's changed script, whose trial will say so
        log.warning("a script is left without its arguments: %s", error)
        return script
    literals = {name: repr(value).replace("'", '"') for name, value in arguments}
    of_export = {name: literals.pop(name) for name in EXPORTS_OWN if name in literals}
    calls = by_end(script, (node for node in code.nodes if isinstance(node, ast.Call)))
    decorators = (decorator for node in code.nodes for decorator in getattr(node, "decorator_list", ()))
    bare = by_end(script, (node for node in decorators if COMPILE.fullmatch(code.dotted(node))))

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
        if isinstance(node, cst.Decorator) and end in bare and literals:
            return node.with_changes(decorator=_with_keywords(cst.Call(node.decorator), literals))
        if isinstance(node, cst.Call) and (call := calls.get(end)):
            called = code.dotted(call.func)
            if EXPORT.fullmatch(called):
                return _with_keywords(node, of_export)
            if OPTIMIZE.fullmatch(called):
                return _edit_optimize(node, literals, has_positional=bool(call.args))
            if COMPILE.fullmatch(called) or (IN_PLACE.fullmatch(called) and not call.args):
                return _with_keywords(node, literals)
        return node

    return edit_script(script, edit)


def _edit_optimize(call: cst.Call, literals: dict[str, str], has_positional: bool) -> cst.Call:
    """`torch._dynamo.optimize` takes the backend first, and has older names for some keywords."""
    literals = {OPTIMIZE_NAMES.get(name, name): literal for name, literal in literals.items()}
    if has_positional and "backend" in literals:
        call = call.with_changes(args=[_with_value(call.args[0], literals.pop("backend")), *call.args[1:]])
    return _with_keywords(call, literals)


def _with_keywords(call: cst.Call, literals: dict[str, str]) -> cst.Call:
    args = list(call.args)
    names = [arg.keyword.value if arg.keyword else arg.star for arg in args]
    for index, name in enumerate(names):
        if name in literals:
            args[index] = _with_value(args[index], literals[name])
    is_inductor = literals.get("backend", '"inductor"') == '"inductor"'
    refused = [index for index, name in enumerate(names) if name in INDUCTORS_OWN and not is_inductor]
    keywords = [index for index, name in enumerate(names) if name not in ("", "*")]
    new = [
        cst.Arg(cst.parse_expression(literal), cst.Name(name), EQUAL)
        for name, literal in literals.items()
        if name not in names
    ]
    place = [*refused, *keywords, len(args)][0]
    call = call.with_changes(args=[*args[:place], *new, *args[place:]])
    for index in reversed(refused):
        call = _without_argument(call, index + len(new))
    return call


def _with_value(arg: cst.Arg, literal: str) -> cst.Arg:
    return arg.with_changes(value=replace_expression(arg.value, literal))


def _without_argument(call: cst.Call, index: int) -> cst.Call:
    """The line breaks in and after the argument go to the whitespace before it."""
    args = list(call.args)
    gone = args.pop(index)
    lost = line_breaks(gone)
    if index == 0:
        space = with_line_breaks(call.whitespace_before_args, lost)
        return call.with_changes(args=args, whitespace_before_args=space)
    previous = args[index - 1]
    if line_breaks(previous) or line_breaks(gone.value):
        comma = previous.comma if isinstance(previous.comma, cst.Comma) else cst.Comma()
        comma = comma.with_changes(whitespace_after=with_line_breaks(comma.whitespace_after, lost))
        args[index - 1] = previous.with_changes(comma=comma)
    else:  # they share a line, whose ending stays
        args[index - 1] = previous.with_changes(
            comma=gone.comma, whitespace_after_arg=gone.whitespace_after_arg
        )
    return call.with_changes(args=args)
