"""The ways to take whole statements out of a draft."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import replace

from workers.follow_ups.minimise.drafts import Draft, Swaps
from workers.follow_ups.minimise.names import Symbol, children, statements

Import = ast.Import | ast.ImportFrom
Declaration = Import | ast.FunctionDef | ast.ClassDef


def slices(draft: Draft, lines: Collection[int]) -> Iterator[Draft]:
    """Only what these lines depend on; then also what may act on that, or on torch's settings."""
    top, names = draft.tree.body, draft.names
    holder = {inner: each for each in top for inner in (each, *statements(each))}
    seeds = {holder[each] for each in holder if each.lineno in lines}
    seeds = seeds or {each for each in top if "compile" in ast.unparse(each)}
    for wide in (False, True):
        kept: set[ast.stmt] = set()
        more = seeds | {each for each in top if wide and _is_a_setting(each, draft)}
        while more - kept:
            kept |= more
            needed = {symbol for each in kept for symbol in names.needs(each)}
            more = {holder[binder] for symbol in needed for binder in names.binders[symbol]}
            made = {s for s in needed if not any(isinstance(each, Import) for each in names.binders[s])}
            more |= {each for each in top if wide and names.needs(each) & made}
        yield draft.swapped({each: None for each in top if each not in kept})


def unwrappings(draft: Draft) -> Iterator[Draft]:
    """A block in place of its `if`, `with`, `for` or `try`, and a `main` in place of its call."""
    for each in statements(draft.tree):
        if isinstance(each, ast.If | ast.With | ast.For | ast.While | ast.Try):
            for block in filter(None, [each.body, getattr(each, "orelse", [])]):
                yield draft.swapped({each: block})
    functions = {each.name: each for each in draft.tree.body if isinstance(each, ast.FunctionDef)}
    for call in draft.tree.body:
        function = functions.get(ast.unparse(call).removesuffix("()")) if isinstance(call, ast.Expr) else None
        if function and not function.decorator_list:
            line = draft.called_at.get(call.lineno, call.lineno)
            moved = {each.lineno: line for each in statements(function)}
            inlined = draft.swapped({function: None, call: function.body})
            yield replace(inlined, called_at={**draft.called_at, **moved})


def leftovers(draft: Draft) -> Iterator[Draft]:
    """All that is bound and never read, at once. Earlier cuts leave a layer with no call, and its like."""
    names = draft.names
    read = {symbol for each in names.reads.values() for symbol in each.values()}
    bound = {each for symbol in read for each in names.binders[symbol]}
    unread = [each for each in statements(draft.tree) if isinstance(each, ast.Assign) and each not in bound]
    idle = [each for each in unread if any(each in binders for binders in names.binders.values())]
    # A call of one of the script's own functions may be the very one that fails.
    yield _without(draft, [each for each in idle if not _calls_a_name(each, draft)], {})


def related_prints(draft: Draft, line: int) -> list[ast.stmt]:
    """Those that show anything which this line depends on, the nearest first."""
    everything = statements(draft.tree)
    shown = {symbol for each in everything if each.lineno == line for symbol in _sources(each, draft)}
    prints = [each for each in everything if ast.unparse(each).startswith("print(")]
    related = [each for each in prints if _sources(each, draft) & shown]
    return sorted(related, key=lambda each: abs(each.lineno - line))


def _sources(statement: ast.stmt, draft: Draft) -> set[Symbol]:
    names, found = draft.names, set[Symbol]()
    more = names.needs(statement)
    while more - found:
        found |= more
        more = {need for symbol in found for each in names.binders[symbol] for need in names.needs(each)}
    return {symbol for symbol in found if not any(isinstance(each, Import) for each in names.binders[symbol])}


def _calls_a_name(statement: ast.stmt, draft: Draft) -> bool:
    called = {node.func for node in ast.walk(statement) if isinstance(node, ast.Call)}
    return not called.isdisjoint(draft.names.reads[statement])


def deletions(draft: Draft, size: int) -> Iterator[Draft]:
    """Runs of `size` statements, from the end back, so that a name's uses go before its definition."""
    for node in [draft.tree, *statements(draft.tree)]:
        block = [each for each in children(node) if not isinstance(each, ast.Pass)]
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
        cut |= {inner for each in more for inner in (each, *statements(each))}
        lost = names.lost_with(cut) - bypasses.keys()
        more = {each for each in everything if lost & {*names.reads[each].values()}}
        freed = {symbol for each in cut for symbol in names.reads[each].values()}
        freed -= {symbol for each in everything if each not in cut for symbol in names.reads[each].values()}
        more |= {each for symbol in freed for each in names.binders[symbol] if _only_declares(each, symbol)}
    renamed: Swaps = {
        node: ast.Name(bypasses[symbol][1], ast.Load())
        for each in everything
        for node, symbol in names.reads[each].items()
        if symbol in bypasses
    }
    return draft.swapped({**renamed, **dict.fromkeys(cut)})


def _bypasses(draft: Draft, run: list[ast.stmt]) -> dict[Symbol, Symbol]:
    """`y = layer(x)` can go if those who read y take x."""
    names, found = draft.names, dict[Symbol, Symbol]()
    lost = names.lost_with(set(run))
    for each in run:
        made = [symbol for symbol in lost if each in names.binders[symbol] and names.is_variable(symbol)]
        called = {node.func for node in ast.walk(each) if isinstance(node, ast.Call)}
        inputs = [
            found.get(symbol, symbol) for node, symbol in names.reads[each].items() if node not in called
        ]
        inputs = [symbol for symbol in inputs if names.is_variable(symbol) and symbol not in lost]
        if isinstance(each, ast.Assign) and len(made) == 1 and inputs:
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
    binders = [each for symbol in draft.names.needs(statement) for each in draft.names.binders[symbol]]
    acts = sets or isinstance(statement, ast.Expr)
    return acts and bool(binders) and all(isinstance(each, Import) for each in binders)
