"""The ways to take whole statements out of a draft."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import replace

from workers.follow_ups.minimise.drafts import Draft, Swaps, Symbol, children, statements

Import = ast.Import | ast.ImportFrom
Declaration = Import | ast.FunctionDef | ast.ClassDef


def slices(draft: Draft, lines: Collection[int]) -> Iterator[Draft]:
    """Only what these lines depend on; then also what may act on that, or on torch's settings."""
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
            made = {s for s in needed if not any(isinstance(binder, Import) for binder in names.binders[s])}
            more |= {node for node in top if wide and names.needs(node) & made}
        yield draft.swapped({node: None for node in top if node not in kept})


def unwrappings(draft: Draft) -> Iterator[Draft]:
    """A block in place of its `if`, `with`, `for` or `try`, and a `main` in place of its call."""
    for statement in statements(draft.tree):
        if isinstance(statement, ast.If | ast.With | ast.For | ast.While | ast.Try):
            for block in filter(None, [statement.body, getattr(statement, "orelse", [])]):
                yield draft.swapped({statement: block})
    functions = {node.name: node for node in draft.tree.body if isinstance(node, ast.FunctionDef)}
    for call in draft.tree.body:
        function = functions.get(ast.unparse(call).removesuffix("()")) if isinstance(call, ast.Expr) else None
        if function and not function.decorator_list:
            line = draft.called_at.get(call.lineno, call.lineno)
            moved = {node.lineno: line for node in statements(function)}
            inlined = draft.swapped({function: None, call: function.body})
            yield replace(inlined, called_at={**draft.called_at, **moved})


def leftovers(draft: Draft) -> Iterator[Draft]:
    """All that is bound and never read, at once. Earlier cuts leave a layer with no call, and its like."""
    names = draft.names
    read = {symbol for read in names.reads.values() for symbol in read.values()}
    bound = {binder for symbol in read for binder in names.binders[symbol]}
    unread = [
        statement
        for statement in statements(draft.tree)
        if isinstance(statement, ast.Assign) and statement not in bound
    ]
    idle = [node for node in unread if any(node in binders for binders in names.binders.values())]
    # A call of one of the script's own functions may be the very one that fails.
    yield _without(draft, [node for node in idle if not _calls_a_name(node, draft)], {})


def related_prints(draft: Draft, line: int) -> list[ast.stmt]:
    """Those that show anything which this line depends on, the nearest first."""
    everything = statements(draft.tree)
    shown = {symbol for node in everything if node.lineno == line for symbol in _sources(node, draft)}
    prints = [node for node in everything if ast.unparse(node).startswith("print(")]
    related = [node for node in prints if _sources(node, draft) & shown]
    return sorted(related, key=lambda node: abs(node.lineno - line))


def _sources(statement: ast.stmt, draft: Draft) -> set[Symbol]:
    names, found = draft.names, set[Symbol]()
    more = names.needs(statement)
    while more - found:
        found |= more
        more = {need for symbol in found for binder in names.binders[symbol] for need in names.needs(binder)}
    return {
        symbol for symbol in found if not any(isinstance(binder, Import) for binder in names.binders[symbol])
    }


def _calls_a_name(statement: ast.stmt, draft: Draft) -> bool:
    called = {node.func for node in ast.walk(statement) if isinstance(node, ast.Call)}
    return not called.isdisjoint(draft.names.reads[statement])


def deletions(draft: Draft, size: int) -> Iterator[Draft]:
    """Runs of `size` statements, from the end back, so that a name's uses go before its definition."""
    for node in [draft.tree, *statements(draft.tree)]:
        block = [child for child in children(node) if not isinstance(child, ast.Pass)]
        # A block that is shorter than the run was cut whole at a larger size, or has its turn at a smaller.
        for end in range(len(block), 0, -size) if len(block) >= size else ():
            run = block[max(0, end - size) : end]
            yield _without(draft, run, {})
            if bypasses := _bypasses(draft, run):
                yield _without(draft, run, bypasses)


def _without(draft: Draft, run: list[ast.stmt], bypasses: dict[Symbol, Symbol]) -> Draft:
    """What can't do without the run goes too, and so do the declarations that only it used."""
    names, cut = draft.names, set[ast.stmt]()
    everything, more = statements(draft.tree), set(run)
    while more - cut:
        cut |= {inner for node in more for inner in (node, *statements(node))}
        lost = names.lost_with(cut) - bypasses.keys()
        more = {node for node in everything if lost & {*names.reads[node].values()}}
        freed = {symbol for node in cut for symbol in names.reads[node].values()}
        freed -= {symbol for node in everything if node not in cut for symbol in names.reads[node].values()}
        more |= {
            binder for symbol in freed for binder in names.binders[symbol] if _only_declares(binder, symbol)
        }
    renamed: Swaps = {
        node: ast.Name(bypasses[symbol][1], ast.Load())
        for statement in everything
        for node, symbol in names.reads[statement].items()
        if symbol in bypasses
    }
    return draft.swapped({**renamed, **dict.fromkeys(cut)})


def _bypasses(draft: Draft, run: list[ast.stmt]) -> dict[Symbol, Symbol]:
    """`y = layer(x)` can go if those who read y take x."""
    names, found = draft.names, dict[Symbol, Symbol]()
    lost = names.lost_with(set(run))
    for statement in run:
        made = [symbol for symbol in lost if statement in names.binders[symbol] and names.is_variable(symbol)]
        called = {node.func for node in ast.walk(statement) if isinstance(node, ast.Call)}
        inputs = [
            found.get(symbol, symbol) for node, symbol in names.reads[statement].items() if node not in called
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
    """`torch.manual_seed(0)`, or `config.flag = True`."""
    sets = isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Name | ast.Tuple)
    binders = [binder for symbol in draft.names.needs(statement) for binder in draft.names.binders[symbol]]
    acts = sets or isinstance(statement, ast.Expr)
    return acts and bool(binders) and all(isinstance(binder, Import) for binder in binders)
