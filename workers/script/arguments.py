"""Writes arguments into a script's calls of torch.compile and torch.export.export, as its author would."""

import ast
import logging
import re
from collections.abc import Mapping
from functools import lru_cache

import libcst as cst

from repro_templates.harness.request import EXPORTS_OWN, INDUCTORS_OWN, OPTIMIZE_NAMES
from repro_templates.models.live_code import LiveCode
from workers.script import editing

log = logging.getLogger(__name__)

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
    except editing.PARSE_ERRORS as error:  # a maintainer's changed script, whose trial will say so
        log.warning("a script is left without its arguments: %s", error)
        return script
    literals = {name: repr(value).replace("'", '"') for name, value in arguments}
    of_export = {name: literals.pop(name) for name in EXPORTS_OWN if name in literals}
    calls = editing.by_end(script, (node for node in code.nodes if isinstance(node, ast.Call)))
    decorators = (decorator for node in code.nodes for decorator in getattr(node, "decorator_list", ()))
    bare = editing.by_end(script, (node for node in decorators if COMPILE.fullmatch(code.dotted(node))))

    def edit(node: cst.CSTNode, end: editing.Position) -> cst.CSTNode:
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

    return editing.edit_script(script, edit)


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
    return arg.with_changes(value=editing.replace_expression(arg.value, literal))


def _without_argument(call: cst.Call, index: int) -> cst.Call:
    """The line breaks in and after the argument go to the whitespace before it."""
    args = list(call.args)
    gone = args.pop(index)
    lost = editing.line_breaks(gone)
    if index == 0:
        space = editing.with_line_breaks(call.whitespace_before_args, lost)
        return call.with_changes(args=args, whitespace_before_args=space)
    previous = args[index - 1]
    if editing.line_breaks(previous) or editing.line_breaks(gone.value):
        comma = previous.comma if isinstance(previous.comma, cst.Comma) else cst.Comma()
        comma = comma.with_changes(whitespace_after=editing.with_line_breaks(comma.whitespace_after, lost))
        args[index - 1] = previous.with_changes(comma=comma)
    else:  # they share a line, whose ending stays
        args[index - 1] = previous.with_changes(
            comma=gone.comma, whitespace_after_arg=gone.whitespace_after_arg
        )
    return call.with_changes(args=args)
