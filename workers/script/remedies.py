"""Edits of the script at the line that fails. Each is offered only if the edited script passes."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import libcst as cst

from workers.script.editing import PARSE_ERRORS, Position, by_end, dotted, edit_script, replace_expression

LOGS = re.compile(r"print|(?:\w+\.)*(?:debug|info|warning|warn|warning_once|error|log)")
REORDERING = "torch._dynamo.config.reorderable_logging_functions.add(print)"
MOST_MARKS = 3


@dataclass(frozen=True)
class LineEdit:
    name: str  # stored with findings, so it must not change
    title: str
    script: str


def for_marked_dimensions(script: str) -> Iterator[LineEdit]:
    """Soften each `mark_dynamic` by itself, the last first, and then all of them."""
    marks = _nodes(
        script, lambda node: isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".mark_dynamic")
    )

    def softened(ends: list[Position]) -> str:
        def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
            if not (isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and end in ends):
                return node
            # It takes no bounds.
            args = [arg.with_changes(comma=cst.MaybeSentinel.DEFAULT) for arg in node.args[:2]]
            function = node.func.with_changes(attr=cst.Name("maybe_mark_dynamic"))
            return replace_expression(node, node.with_changes(func=function, args=args))

        return edit_script(script, edit)

    choices = [[end] for end in sorted(marks, reverse=True)[:MOST_MARKS]] + (
        [list(marks)] if len(marks) > 1 else []
    )
    for ends in choices:
        yield LineEdit(
            "maybe-mark-dynamic", "use `maybe_mark_dynamic`, which lets that size be fixed", softened(ends)
        )


def for_a_guarded_float(script: str, guard: str) -> Iterator[LineEdit]:
    """Make a tensor of each value that the script gives to the name that the guard ends in."""
    names = re.findall(r"[A-Za-z_]\w*", guard.partition("==")[0], re.ASCII)
    if not names:
        return
    name = names[-1]
    values = by_end(script, _values_given_to(name, script))

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
        if (
            isinstance(node, cst.Arg | cst.Assign)
            and end in values
            and dotted(getattr(node.value, "func", node)) != "torch.tensor"
        ):
            return node.with_changes(
                value=cst.Call(cst.parse_expression("torch.tensor"), [cst.Arg(node.value)])
            )
        return node

    yield LineEdit(
        "float-as-tensor", f"make `{name}` a tensor, with `torch.tensor(...)`", edit_script(script, edit)
    )


def for_logging(script: str, line: int) -> Iterator[LineEdit]:
    """Move a print or a logger's call out of the graph."""
    statements = _statement_at(script, line)
    calls = [node.value for node in statements.values() if isinstance(node, ast.Expr)]
    called = [ast.unparse(call.func) for call in calls if isinstance(call, ast.Call)]
    if "print" in called:
        edited = re.sub(r"^import torch$", f"import torch\n{REORDERING}", script, count=1, flags=re.MULTILINE)
        yield LineEdit("reorder-print", "add `print` to Dynamo's `reorderable_logging_functions`", edited)
    if any(map(LOGS.fullmatch, called)):
        edited = _with_value(script, statements, "None if torch.compiler.is_compiling() else {}")
        yield LineEdit("log-in-eager", "print or log only when not compiling", edited)


def for_the_wrapper(script: str) -> Iterator[LineEdit]:
    """Compile each module in place, so that the script keeps the object that it had."""

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
        match node:
            case cst.Assign(targets=[target], value=cst.Call(func=function, args=[compiled, *options])) if (
                dotted(function) == "torch.compile" and compiled.value.deep_equals(target.target)
            ):
                module = compiled.value
                if isinstance(module, cst.Attribute) and module.attr.value == "forward":
                    module = module.value
                return cst.Expr(cst.Call(cst.Attribute(module, cst.Name("compile")), options))
        return node

    yield LineEdit("compile-in-place", "call the module's own `compile()`", edit_script(script, edit))


def for_any_line(script: str, line: int) -> list[LineEdit]:
    edited = _with_value(script, _statement_at(script, line), "torch._dynamo.disable(lambda: {})()")
    return [LineEdit("line-in-eager", "run the failing line outside the graph", edited)]


def _statement_at(script: str, line: int) -> dict[Position, ast.expr | ast.stmt]:
    return _nodes(
        script,
        lambda node: (
            isinstance(node, ast.Expr | ast.Assign | ast.AugAssign | ast.Return)
            and node.lineno <= line <= (node.end_lineno or 0)
        ),
    )


def _nodes(script: str, is_wanted: Callable[[ast.AST], bool]) -> dict[Position, ast.expr | ast.stmt]:
    return by_end(script, [node for node in _walk(script) if is_wanted(node)])


def _walk(script: str) -> list[ast.expr | ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.expr | ast.stmt)]
    except PARSE_ERRORS:  # the syntax of a newer Python than ours
        return []


def _values_given_to(name: str, script: str) -> Iterator[ast.expr]:
    nodes = _walk(script)
    places = _places_of_parameter(name, nodes)
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Attribute(attr=target)]) if target == name:
                yield node.value
            case ast.Assign(targets=[ast.Name(id=target)]) if target == name and not places:
                yield node.value
            case ast.Call():
                yield from (keyword.value for keyword in node.keywords if keyword.arg == name)
                if (place := places.get(ast.unparse(node.func))) is not None:
                    yield from node.args[place : place + 1]


def _places_of_parameter(name: str, nodes: list[ast.expr | ast.stmt]) -> dict[str, int]:
    """Return the parameter's position, by each name that a function with it is called under."""
    places = {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and name in (
            parameters := [each.arg for each in node.args.args]
        ):
            places[node.name] = parameters.index(name)
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=alias)], value=ast.Call(args=[ast.Name(id=compiled), *_])):
                if compiled in places:
                    places[alias] = places[compiled]
    return places


def _with_value(script: str, statements: dict[Position, ast.expr | ast.stmt], pattern: str) -> str:
    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
        if not (
            isinstance(node, cst.Expr | cst.Assign | cst.AugAssign | cst.Return)
            and node.value
            and end in statements
        ):
            return node
        code = cst.Module([]).code_for_node(node.value)
        is_bare_tuple = isinstance(node.value, cst.Tuple) and not node.value.lpar
        return node.with_changes(
            value=cst.parse_expression(pattern.format(f"({code})" if is_bare_tuple else code))
        )

    return edit_script(script, edit)
