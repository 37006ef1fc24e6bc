"""Proposes workarounds that edit the script itself. One is offered only if the edited script passes."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

import libcst as cst

from repro_templates.parsing import parse_python
from workers.script.editing import (
    PARSE_ERRORS,
    Position,
    dotted,
    edit_script,
    first_line,
    index_by_end,
    last_line,
    replace_expression,
    spans,
)

# A function that prints or logs: `print`, `logger.warning`.
LOGS = re.compile(r"print|(?:\w+\.)*(?:debug|info|warning|warn|warning_once|error|log)")
REORDER_PRINT = "torch._dynamo.config.reorderable_logging_functions.add(print)"
MOST_MARKS = 3  # calls of `mark_dynamic` that are tried one at a time
MOST_LINES = 10  # lines that are each tried in eager mode, beside the failing one
# For each kind of statement, the field with the expression that it evaluates.
VALUE_OF: dict[type[ast.AST], str] = {
    **dict.fromkeys((ast.Expr, ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return), "value"),
    **dict.fromkeys((ast.If, ast.While), "test"),
    ast.For: "iter",
}
BOUND_TO_THEIR_FUNCTION = (ast.Yield, ast.YieldFrom, ast.Await, ast.NamedExpr)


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
    statements = [node for node in _walk(script) if isinstance(node, ast.Expr) and spans(node, line)]
    called = {
        ast.unparse(each.value.func): each.value for each in statements if isinstance(each.value, ast.Call)
    }
    if "print" in called:
        edited = re.sub(
            r"^import torch$", f"import torch\n{REORDER_PRINT}", script, count=1, flags=re.MULTILINE
        )
        yield LineEdit("reorder-print", "add `print` to Dynamo's `reorderable_logging_functions`", edited)
    if name := next(filter(LOGS.fullmatch, called), None):
        edited = _with_wrapped_value(script, called[name], "None if torch.compiler.is_compiling() else {}")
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


def lines_in_eager(script: str, failing_line: int | None, traced: Collection[int]) -> Iterator[LineEdit]:
    """Yield edits that each run one line's expression in eager mode, with `torch._dynamo.disable`.

    The failing line comes first, and then the lines of the functions that begin on the `traced` lines.
    """
    nodes = _walk(script)
    failing = [value for value in _values_in(nodes) if failing_line and spans(value, failing_line)][:1]
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef) and first_line(node) in traced]
    values = (value for function in functions for value in _values_in(ast.walk(function)))
    others = {value.lineno: value for value in values if value not in failing}
    for value in [*failing, *(others[line] for line in sorted(others)[:MOST_LINES])]:
        line = "the failing line" if value in failing else f"line {value.lineno}"
        edited = _with_wrapped_value(script, value, "torch._dynamo.disable(lambda: {})()")
        yield LineEdit("line-in-eager", f"run {line} outside the graph", edited)


def _values_in(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """Yield the expression that each statement evaluates, if it does some work and can go in a lambda."""
    for node in nodes:
        value = getattr(node, VALUE_OF[type(node)]) if type(node) in VALUE_OF else None
        if value is None or isinstance(value, ast.Name | ast.Constant):
            continue
        if not any(isinstance(part, BOUND_TO_THEIR_FUNCTION) for part in ast.walk(value)):
            yield value


def _walk(script: str) -> list[ast.expr | ast.stmt]:
    try:
        return [node for node in ast.walk(parse_python(script)) if isinstance(node, ast.expr | ast.stmt)]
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


def _with_wrapped_value(script: str, value: ast.expr, template: str) -> str:
    """Put the expression into `template`, in place of its `{}`. Every line keeps its number."""
    text = script.encode()  # `ast` counts columns in bytes
    starts = [0, *accumulate(map(len, text.splitlines(keepends=True)))]
    start = starts[value.lineno - 1] + value.col_offset
    end = starts[last_line(value) - 1] + (value.end_col_offset or 0)
    code = text[start:end].decode()
    wrapped = template.format(f"({code})" if isinstance(value, ast.Tuple) else code)
    return text[:start].decode() + wrapped + text[end:].decode()
