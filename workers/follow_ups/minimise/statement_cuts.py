"""Proposes smaller drafts by deleting and unwrapping whole statements."""

import ast
import copy
from collections.abc import Collection, Iterator

from workers.follow_ups.minimise.drafts import (
    Declaration,
    Draft,
    Import,
    Swaps,
    Symbol,
    calls_under,
    children,
    rebuilt,
    statements,
)
from workers.follow_ups.minimise.inlining import arguments_of, is_boilerplate


def slices(draft: Draft, lines: Collection[int]) -> Iterator[Draft]:
    """Yield the draft cut down to what these lines need, then that plus whatever might affect those values.

    The second draft also keeps the statements that change torch's settings.
    """
    top, names = draft.tree.body, draft.names
    holder = {inner: node for node in top for inner in (node, *statements(node))}
    seeds = {holder[node] for node in holder if node.lineno in lines}
    seeds = seeds or {node for node in top if "compile" in ast.unparse(node)}
    for wide in (False, True):
        kept: set[ast.stmt] = set()
        more = seeds | {node for node in top if wide and _is_a_setting(node, draft)}
        while more - kept:
            kept |= more
            needed = {symbol for node in kept for symbol in names.needs(node)}
            more = {holder[binder] for symbol in needed for binder in names.binders[symbol]}
            made = {symbol for symbol in needed if not names.is_imported(symbol)}
            more |= {node for node in top if wide and names.needs(node) & made}
        yield draft.swapped({node: None for node in top if node not in kept})


def unwrappings(draft: Draft) -> Iterator[Draft]:
    """Yield drafts with a block in place of its `if`, `with`, loop or `try`, or with one value of it."""
    for statement in statements(draft.tree):
        if isinstance(statement, ast.If | ast.With | ast.For | ast.While | ast.Try):
            for block in filter(None, [statement.body, getattr(statement, "orelse", [])]):
                yield draft.swapped({statement: block})
        match statement:
            case ast.If(test=value, body=[ast.Pass()]) | ast.Assign(targets=[ast.Subscript()], value=value):
                yield draft.swapped({statement: ast.copy_location(ast.Expr(value), statement)})
            case ast.For(iter=value, body=[ast.Pass()]):
                listed = ast.Call(ast.Name("list", ast.Load()), [value], [])
                yield draft.swapped({statement: ast.copy_location(ast.Expr(listed), statement)})
            case ast.For(iter=ast.Tuple(elts=[value, *_]) | ast.List(elts=[value, *_])):
                first = ast.copy_location(ast.Assign([statement.target], value), statement)
                yield draft.swapped({statement: [first, *statement.body]})


def unused_assignments(draft: Draft) -> Iterator[Draft]:
    """Yield the draft without any assignment that is never read, such as a layer that is no longer called."""
    names = draft.names
    read = {symbol for read in names.reads.values() for symbol in read.values()}
    bound = {binder for symbol in read for binder in names.binders[symbol]}
    unread = {binder for binders in names.binders.values() for binder in binders} - bound
    idle = [node for node in statements(draft.tree) if isinstance(node, ast.Assign) and node in unread]
    # Keep the calls of the script's own functions, as one of them may be the call that fails.
    yield _without(draft, [node for node in idle if not _calls_a_name(node, draft)], {})


def related_prints(draft: Draft, line: int) -> list[ast.stmt]:
    """Return the `print` calls that share an input with the statement on this line, the nearest first."""
    everything = statements(draft.tree)
    shown = {symbol for node in everything if node.lineno == line for symbol in _inputs_of(node, draft)}
    prints = [node for node in everything if ast.unparse(node).startswith("print(")]
    related = [node for node in prints if _inputs_of(node, draft) & shown]
    return sorted(related, key=lambda node: abs(node.lineno - line))


def shown_by(draft: Draft, prints: list[ast.stmt]) -> list[ast.stmt]:
    """Return these `print` calls, and the assignments of the variables that they show."""
    symbols = {symbol for node in prints for symbol in draft.names.needs(node)}
    binders = {binder for symbol in symbols for binder in draft.names.binders[symbol]}
    return [*prints, *(node for node in binders if isinstance(node, ast.Assign))]


def _inputs_of(statement: ast.stmt, draft: Draft) -> set[Symbol]:
    """Return the symbols that a statement depends on, directly or indirectly, except imports."""
    names, found = draft.names, set[Symbol]()
    more = names.needs(statement)
    while more - found:
        found |= more
        more = {need for symbol in found for binder in names.binders[symbol] for need in names.needs(binder)}
    return {symbol for symbol in found if not names.is_imported(symbol)}


def _calls_a_name(statement: ast.stmt, draft: Draft) -> bool:
    return any(call.func in draft.names.reads[statement] for call in calls_under(statement))


def deletions(draft: Draft, size: int) -> Iterator[Draft]:
    """Yield drafts without `size` statements in a row, last ones first, to cut uses before definitions."""
    for node in [draft.tree, *statements(draft.tree)]:
        block = [child for child in children(node) if not isinstance(child, ast.Pass)]
        if len(block) < size:  # a pass with a smaller size will get to it
            continue
        for end in range(len(block), 0, -size):
            deleted = block[max(0, end - size) : end]
            yield _without(draft, deleted, {})
            if bypasses := _bypasses(draft, deleted):
                yield _without(draft, deleted, bypasses)


def _without(draft: Draft, deleted: list[ast.stmt], bypasses: dict[Symbol, Symbol]) -> Draft:
    """Return the draft without these statements, their dependants, and the declarations only they used."""
    names, cut = draft.names, set[ast.stmt]()
    everything, more = statements(draft.tree), set(deleted)
    while more - cut:
        cut |= {inner for node in more for inner in (node, *statements(node))}
        lost = names.lost_with(cut) - bypasses.keys()
        more = {node for node in everything if lost & {*names.reads[node].values()}}
        freed = {symbol for node in cut for symbol in names.reads[node].values()}
        freed -= {symbol for node in everything if node not in cut for symbol in names.reads[node].values()}
        more |= {each for symbol in freed for each in names.binders[symbol] if _only_declares(each, symbol)}
    renamed: Swaps = {
        node: ast.Name(bypasses[symbol][1], ast.Load())
        for statement in everything
        for node, symbol in names.reads[statement].items()
        if symbol in bypasses
    }
    return draft.swapped({**renamed, **dict.fromkeys(cut)})


def _bypasses(draft: Draft, deleted: list[ast.stmt]) -> dict[Symbol, Symbol]:
    """Map each deleted variable to an input that can replace it: after `y = layer(x)`, y becomes x."""
    names, found = draft.names, dict[Symbol, Symbol]()
    lost = names.lost_with(set(deleted))
    for statement in deleted:
        made = [symbol for symbol in lost if statement in names.binders[symbol] and names.is_variable(symbol)]
        called = {call.func for call in calls_under(statement)}
        inputs = [
            found.get(each, each) for node, each in names.reads[statement].items() if node not in called
        ]
        inputs = [symbol for symbol in inputs if names.is_variable(symbol) and symbol not in lost]
        if isinstance(statement, ast.Assign) and len(made) == 1 and inputs:
            found[made[0]] = inputs[0]
    return found


def _only_declares(statement: ast.stmt, symbol: Symbol) -> bool:
    scope, _ = symbol
    if isinstance(statement, Import):
        return len(statement.names) == 1
    # A method may be called from outside, and a decorator may register what it is given.
    plain = isinstance(statement, Declaration) and not getattr(statement, "decorator_list", None)
    return plain and statement is not scope and not isinstance(scope, ast.ClassDef)


def _is_a_setting(statement: ast.stmt, draft: Draft) -> bool:
    """Return whether a statement acts only on imports, like `torch.manual_seed(0)` or `config.x = True`."""
    sets = isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Name | ast.Tuple)
    binders = [binder for symbol in draft.names.needs(statement) for binder in draft.names.binders[symbol]]
    acts = sets or isinstance(statement, ast.Expr)
    return acts and bool(binders) and all(isinstance(binder, Import) for binder in binders)


def modules_as_functions(draft: Draft) -> Iterator[Draft]:
    """Yield drafts in which a module that is built once becomes a function, with its layers as globals."""
    for module in (node for node in draft.tree.body if isinstance(node, ast.ClassDef)):
        methods = {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}
        made = draft.calls_of(module.name)
        if len(made) == 1 and "forward" in methods and methods.keys() <= {"__init__", "forward"}:
            yield _as_a_function(draft, module, methods, made[0])


def _as_a_function(
    draft: Draft, module: ast.ClassDef, methods: dict[str, ast.FunctionDef], made: ast.Call
) -> Draft:
    free = draft.free_name
    as_globals: dict[ast.AST, ast.AST] = {
        node: ast.Name(free(node.attr), node.ctx)
        for node in ast.walk(module)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self"
    }
    function = rebuilt(methods["forward"], as_globals)
    function.name = free("forward")
    function.args.args = function.args.args[1:]
    setup: list[ast.stmt] = []
    if init := methods.get("__init__"):
        given = arguments_of(init, made)
        names = [
            node for node in ast.walk(init) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        ]
        written_in: Swaps = {node: copy.deepcopy(given[node.id]) for node in names if node.id in given}
        setup = [
            node for node in rebuilt(init, {**as_globals, **written_in}).body if not is_boilerplate(node)
        ]
    return draft.swapped({module: [*setup, function], made: ast.Name(function.name, ast.Load())})
