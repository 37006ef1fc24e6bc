"""Proposes workarounds that edit the script itself. One is offered only if the edited script passes."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from workers.script.editing import (
    PARSE_ERRORS,
    Position,
    dotted,
    edit_script,
    index_by_end,
    replace_expression,
    source_of,
    spans,
)

# A function that prints or logs: `print`, `logger.warning`.
LOGS = re.compile(r"print|(?:\w+\.)*(?:debug|info|warning|warn|warning_once|error|log)")
REORDER_PRINT = "torch._dynamo.config.reorderable_logging_functions.add(print)"
MOST_MARKS = 3  # calls of `mark_dynamic` that are tried one at a time


@dataclass(frozen=True)
class LineEdit:
    """A workaround to try: its name, its title in the issue comment, and the edited script."""

    name: str  # stored with findings, so it must not change
    title: str
    script: str


def for_marked_dimensions(script: str) -> Iterator[LineEdit]:
    """Replace `mark_dynamic` with `maybe_mark_dynamic`: one call at a time from the last, then all."""
    calls = [node for node in _walk(script) if isinstance(node, ast.Call)]
    marks = index_by_end(script, [call for call in calls if ast.unparse(call.func).endswith(".mark_dynamic")])

    def softened(ends: list[Position]) -> str:
        def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
            if not (isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) and end in ends):
                return node
            # `maybe_mark_dynamic` takes no min or max.
            args = [arg.with_changes(comma=cst.MaybeSentinel.DEFAULT) for arg in node.args[:2]]
            function = node.func.with_changes(attr=cst.Name("maybe_mark_dynamic"))
            return replace_expression(node, node.with_changes(func=function, args=args))

        return edit_script(script, edit)

    choices = [[end] for end in sorted(marks, reverse=True)[:MOST_MARKS]]
    if len(marks) > 1:
        choices.append(list(marks))
    for ends in choices:
        yield LineEdit(
            "maybe-mark-dynamic", "use `maybe_mark_dynamic`, which lets that size be fixed", softened(ends)
        )


def for_a_guarded_float(script: str, guard: str) -> Iterator[LineEdit]:
    """Wrap in `torch.tensor(...)` each value given to the float that a failed guard names.

    For the guard `L['self'].scale == 0.5`, those are the values given to `scale`.
    """
    names = re.findall(r"[A-Za-z_]\w*", guard.partition("==")[0], re.ASCII)
    if not names:
        return
    name = names[-1]
    values = index_by_end(script, _values_given_to(name, script))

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
    """Yield edits that move the print or logging call on this line out of the graph."""
    statements = _statement_at(script, line)
    calls = [node.value for node in statements.values() if isinstance(node, ast.Expr)]
    called = [ast.unparse(call.func) for call in calls if isinstance(call, ast.Call)]
    if "print" in called:
        edited = re.sub(
            r"^import torch$", f"import torch\n{REORDER_PRINT}", script, count=1, flags=re.MULTILINE
        )
        yield LineEdit("reorder-print", "add `print` to Dynamo's `reorderable_logging_functions`", edited)
    if any(map(LOGS.fullmatch, called)):
        edited = _with_wrapped_value(script, statements, "None if torch.compiler.is_compiling() else {}")
        yield LineEdit("log-in-eager", "print or log only when not compiling", edited)


def for_the_wrapper(script: str) -> Iterator[LineEdit]:
    """Replace `model = torch.compile(model)` with `model.compile()`, which keeps the same object."""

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
    """Return an edit that runs this line's expression in eager mode, with `torch._dynamo.disable`."""
    edited = _with_wrapped_value(script, _statement_at(script, line), "torch._dynamo.disable(lambda: {})()")
    return [LineEdit("line-in-eager", "run the failing line outside the graph", edited)]


def _statement_at(script: str, line: int) -> dict[Position, ast.stmt]:
    """Return the expression statements, assignments and returns on this line, by their end position."""
    kinds = (ast.Expr, ast.Assign, ast.AugAssign, ast.Return)
    return index_by_end(
        script, [node for node in _walk(script) if isinstance(node, kinds) and spans(node, line)]
    )


def _walk(script: str) -> list[ast.expr | ast.stmt]:
    try:
        return [node for node in ast.walk(ast.parse(script)) if isinstance(node, ast.expr | ast.stmt)]
    except PARSE_ERRORS:  # the script may be written for a newer Python than ours
        return []


def _values_given_to(name: str, script: str) -> Iterator[ast.expr]:
    """Yield each expression that the script assigns or passes to `name`."""
    nodes = _walk(script)
    positions = _parameter_positions(name, nodes)
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Attribute(attr=target)]) if target == name:
                yield node.value
            case ast.Assign(targets=[ast.Name(id=target)]) if target == name and not positions:
                yield node.value
            case ast.Call():
                yield from (keyword.value for keyword in node.keywords if keyword.arg == name)
                if (position := positions.get(ast.unparse(node.func))) is not None:
                    yield from node.args[position : position + 1]


def _parameter_positions(name: str, nodes: list[ast.expr | ast.stmt]) -> dict[str, int]:
    """Return the position of the parameter `name` in each function that has it, by function name.

    An alias such as `fast = torch.compile(f)` counts as another name of `f`.
    """
    positions = {}
    for node in nodes:
        if not isinstance(node, ast.FunctionDef):
            continue
        parameters = [parameter.arg for parameter in node.args.args]
        if name in parameters:
            positions[node.name] = parameters.index(name)
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=alias)], value=ast.Call(args=[ast.Name(id=compiled), *_])):
                if compiled in positions:
                    positions[alias] = positions[compiled]
    return positions


def _with_wrapped_value(script: str, statements: dict[Position, ast.stmt], template: str) -> str:
    """Put each of these statements' values into `template`, in place of its `{}`."""

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode:
        if not (
            isinstance(node, cst.Expr | cst.Assign | cst.AugAssign | cst.Return)
            and node.value
            and end in statements
        ):
            return node
        code = source_of(node.value)
        if isinstance(node.value, cst.Tuple) and not node.value.lpar:
            code = f"({code})"
        return node.with_changes(value=cst.parse_expression(template.format(code)))

    return edit_script(script, edit)
