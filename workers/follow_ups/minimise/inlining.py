"""Proposes smaller drafts by writing a variable, function, constructor or class where it is used.

These cuts ignore the order of evaluation and clashes of names, as a trial checks each of them.
"""

import ast
import copy
from collections.abc import Iterator
from dataclasses import replace

from repro_templates.parsing import parse_python
from workers.follow_ups.minimise.drafts import (
    Draft,
    Import,
    Swaps,
    calls_under,
    own_nodes,
    parameters_of,
    rebuilt,
    statements,
)


def variables(draft: Draft) -> Iterator[Draft]:
    """Yield drafts with a variable replaced by its value, if it is read once or is only another name."""
    for statement in statements(draft.tree):
        match statement:
            case ast.Assign(targets=[ast.Name()], value=value):
                uses = draft.uses_of(statement)
                if len(uses) == 1 or (uses and isinstance(value, ast.Name)):
                    yield _written_in(draft, statement, value, uses)
                elif not uses:
                    yield draft.swapped({statement: ast.copy_location(ast.Expr(value), statement)})


def lambdas(draft: Draft) -> Iterator[Draft]:
    """Yield drafts with a function of one expression, which is used once, as a lambda in that place."""
    for function in (node for node in statements(draft.tree) if isinstance(node, ast.FunctionDef)):
        uses = draft.uses_of(function)
        match function.body:
            case [ast.Return() | ast.Expr() | ast.Pass() as only] if len(uses) == 1:
                result = getattr(only, "value", None) or ast.Constant(None)
                value: ast.expr = ast.Lambda(_without_annotations(function.args), result)
                for decorator in reversed(function.decorator_list):
                    value = _decorated(decorator, value)
                yield _written_in(draft, function, value, uses)


def _decorated(decorator: ast.expr, function: ast.expr) -> ast.expr:
    if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "torch.compile":
        return ast.Call(decorator.func, [function], decorator.keywords)
    return ast.Call(decorator, [function], [])


def _without_annotations(arguments: ast.arguments) -> ast.arguments:
    named = [node for node in ast.walk(arguments) if isinstance(node, ast.arg)]
    bare: ast.arguments = rebuilt(arguments, {node: ast.arg(node.arg) for node in named})
    return bare


def _written_in(draft: Draft, binder: ast.stmt, value: ast.expr, uses: dict[ast.expr, ast.stmt]) -> Draft:
    """Return the draft without the statement that binds a name, and with `value` wherever that is read."""
    holder = next(iter(uses.values())).lineno
    moved = {node.lineno: holder for node in (binder, *statements(binder)) if node.lineno not in (0, holder)}
    changed = draft.swapped({binder: None, **{node: copy.deepcopy(value) for node in uses}})
    return replace(changed, merged_into={**draft.merged_into, **moved})


def calls(draft: Draft, *, top_level_only: bool = False) -> Iterator[Draft]:
    """Yield drafts with the body of a function in place of its only call, as for `main()`."""
    for function in (node for node in statements(draft.tree) if isinstance(node, ast.FunctionDef)):
        match [*draft.uses_of(function).items()]:
            case [(name, ast.Expr(value=call) | ast.Assign(value=call) | ast.Return(value=call) as caller)]:
                is_wanted = not function.decorator_list and (caller in draft.tree.body or not top_level_only)
                if is_wanted and isinstance(call, ast.Call) and call.func is name:
                    yield _in_place_of_the_call(draft, function, caller, call)


def _in_place_of_the_call(draft: Draft, function: ast.FunctionDef, caller: ast.stmt, call: ast.Call) -> Draft:
    body = _body_with_arguments(function, call)
    if isinstance(last := body[-1], ast.Return):
        body[-1] = ast.copy_location(rebuilt(caller, {call: last.value or ast.Constant(None)}), last)
    line = draft.called_at.get(caller.lineno, caller.lineno)
    moved = {node.lineno: line for node in statements(function) if caller in draft.tree.body}
    return replace(draft.swapped({function: None, caller: body}), called_at={**draft.called_at, **moved})


def _body_with_arguments(function: ast.FunctionDef, call: ast.Call, instance: str = "self") -> list[ast.stmt]:
    """Return a function's statements for one call. An argument is written in, or else assigned first."""
    given = {**arguments_of(function, call), "self": ast.Name(instance, ast.Load())}
    names = [
        node for statement in function.body for node in ast.walk(statement) if isinstance(node, ast.Name)
    ]
    swaps: dict[ast.AST, ast.AST] = {}
    assignments: list[ast.stmt] = []
    for name, value in given.items():
        uses = [node for node in names if node.id == name]
        is_only_read = all(isinstance(node.ctx, ast.Load) for node in uses)
        if is_only_read and (len(uses) < 2 or isinstance(value, ast.Name | ast.Constant)):
            swaps |= {node: copy.deepcopy(value) for node in uses}
        elif ast.unparse(value) != name:
            assignments.append(_assignment(name, value))
    return [*assignments, *rebuilt(function, swaps).body]


def arguments_of(function: ast.FunctionDef, call: ast.Call) -> dict[str, ast.expr]:
    """Return the expression for each parameter in this call: its argument, or else its default."""
    names = parameters_of(function)
    given = dict(zip(names[::-1], function.args.defaults[::-1], strict=False))
    given |= zip(names, call.args, strict=False)
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    if function.args.vararg:
        given[function.args.vararg.arg] = ast.Tuple(call.args[len(names) :], ast.Load())
    return given


def _assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value, lineno=0)


def constructors(draft: Draft) -> Iterator[Draft]:
    """Yield drafts in which a class that is built once has no `__init__`. Its statements follow the call."""
    for owner in (node for node in statements(draft.tree) if isinstance(node, ast.ClassDef)):
        init = next((node for node in owner.body if getattr(node, "name", "") == "__init__"), None)
        made = draft.calls_of(owner.name)
        if isinstance(init, ast.FunctionDef) and len(made) == 1:
            holder = next(node for node in statements(draft.tree) if made[0] in own_nodes(node))
            name = draft.free_name(owner.name.lower())
            body = [node for node in _body_with_arguments(init, made[0], name) if not is_boilerplate(node)]
            built = _assignment(name, ast.Call(made[0].func, [], []))
            user = rebuilt(holder, {made[0]: ast.Name(name, ast.Load())})
            # Counting the new name's alias would hide the gain, so write that in at once.
            hoisted = draft.swapped({init: None, holder: [built, *body, user]})
            yield _without_alias(hoisted, name) or hoisted


def _without_alias(draft: Draft, name: str) -> Draft | None:
    """Return the draft with `name` renamed to the variable that it is assigned to, if there is one."""
    for statement in statements(draft.tree):
        match statement:
            case ast.Assign(targets=[ast.Name(id=alias)], value=ast.Name(id=value)) if value == name:
                named = [node for node in ast.walk(draft.tree) if getattr(node, "id", None) == name]
                renamed: Swaps = {node: ast.Name(alias, getattr(node, "ctx", ast.Load())) for node in named}
                return draft.swapped({**renamed, statement: None})
    return None


def is_boilerplate(statement: ast.stmt) -> bool:
    return ast.unparse(statement).startswith(("super(", "pass"))


def stock_classes(draft: Draft) -> Iterator[Draft]:
    """Yield drafts with a class of the script replaced by its base, or a module by `torch.nn.Identity`."""
    for owner in (node for node in statements(draft.tree) if isinstance(node, ast.ClassDef)):
        has_forward = any(getattr(node, "name", "") == "forward" for node in owner.body)
        for stock in [_dotted("torch.nn.Identity")] if has_forward else owner.bases[:1]:
            yield draft.swapped(
                {owner: None, **{node: copy.deepcopy(stock) for node in draft.uses_of(owner)}}
            )


def full_names(draft: Draft) -> Iterator[Draft]:
    """Yield drafts without an import from torch, such as `nn`, whose uses are spelt out as `torch.nn`."""
    for statement in (node for node in draft.tree.body if isinstance(node, Import) and len(node.names) == 1):
        path = ".".join(filter(None, [getattr(statement, "module", None), statement.names[0].name]))
        if path.startswith("torch.") and (statement.names[0].asname or isinstance(statement, ast.ImportFrom)):
            yield draft.swapped(
                {statement: None, **{node: _dotted(path) for node in draft.uses_of(statement)}}
            )


def _dotted(path: str) -> ast.expr:
    [statement] = parse_python(path).body
    assert isinstance(statement, ast.Expr)
    return statement.value


def fewer_parameters(draft: Draft) -> Iterator[Draft]:
    """Yield drafts without the parameters that a function never reads, and without their arguments."""
    for function in (node for node in ast.walk(draft.tree) if isinstance(node, ast.FunctionDef | ast.Lambda)):
        read = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
        parameters = function.args.args
        idle = [place for place, parameter in enumerate(parameters) if parameter.arg not in read]
        uses = draft.uses_of(function) if isinstance(function, ast.FunctionDef) else {}
        # The call may be of a variable, as after `compiled = torch.compile(function)`.
        mentions = {function, *uses, *(node for user in uses.values() for node in draft.uses_of(user))}
        for call in calls_under(draft.tree):
            if idle and len(call.args) == len(parameters) and mentions & {*ast.walk(call.func)}:
                dropped = [
                    *function.args.defaults,
                    *(each[at] for each in (parameters, call.args) for at in idle),
                ]
                yield draft.swapped(dict.fromkeys(dropped))
