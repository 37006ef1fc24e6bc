"""Which statement of a script binds, and which reads, each of its names."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Symbol = tuple[ast.AST, str]  # a name in its scope; `self.x` is a name of the class


def own_nodes(statement: ast.AST) -> Iterator[ast.AST]:
    """All that is in it, apart from the statements under it."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt):
            yield child
            yield from own_nodes(child)


def children(node: ast.AST) -> list[ast.stmt]:
    holders = [node, *own_nodes(node)]  # an `except` clause is no statement, but has a body
    return [node for holder in holders for node in ast.iter_child_nodes(holder) if isinstance(node, ast.stmt)]


def statements(node: ast.AST) -> list[ast.stmt]:
    """All under it, each before those under it."""
    return [statement for child in children(node) for statement in (child, *statements(child))]


class NameBindings:
    """Only a guide to which cuts are worth a trial, so it may err."""

    def __init__(self, tree: ast.Module) -> None:
        self.binders: defaultdict[Symbol, set[ast.stmt]] = defaultdict(set)
        self.reads: defaultdict[ast.stmt, dict[ast.expr, Symbol]] = defaultdict(dict)
        self._scopes: dict[ast.stmt, list[Scope]] = {}
        self._bind(tree, [tree])
        for statement, scopes in self._scopes.items():
            self._read(statement, scopes)

    def needs(self, statement: ast.stmt) -> set[Symbol]:
        """With those of the statements under it."""
        return {
            symbol for node in (statement, *statements(statement)) for symbol in self.reads[node].values()
        }

    def lost_with(self, cut: set[ast.stmt]) -> set[Symbol]:
        return {symbol for symbol, binders in self.binders.items() if binders <= cut}

    def is_variable(self, symbol: Symbol) -> bool:
        """A value that the script passes round, unlike a module, a function, a class or a layer."""
        scope, name = symbol
        declares = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef
        is_declared = any(
            isinstance(binder, declares) and binder is not scope for binder in self.binders[symbol]
        )
        return not (is_declared or name == "self" or isinstance(scope, ast.ClassDef))

    def _bind(self, node: ast.AST, scopes: list[Scope]) -> None:
        for statement in children(node):
            self._scopes[statement] = scopes
            for symbol in _bound_by(statement, scopes):
                self.binders[symbol].add(statement)
            self._bind(statement, [*scopes, statement] if isinstance(statement, Scope) else scopes)

    def _read(self, statement: ast.stmt, scopes: list[Scope]) -> None:
        visible = [scopes[-1], *(scope for scope in scopes[-2::-1] if not isinstance(scope, ast.ClassDef))]
        private = _private_names(statement)
        for node in own_nodes(statement):
            if isinstance(node, ast.Name) and node.id not in private:
                choices: list[Symbol] = [(scope, node.id) for scope in visible]
            elif isinstance(node, ast.Attribute):
                choices = list(_on_self(node, scopes))
            else:
                continue
            is_read = isinstance(node.ctx, ast.Load) or isinstance(statement, ast.AugAssign | ast.Delete)
            if is_read and (symbol := next((choice for choice in choices if choice in self.binders), None)):
                self.reads[statement][node] = symbol


def _bound_by(statement: ast.stmt, scopes: list[Scope]) -> Iterator[Symbol]:
    scope, private = scopes[-1], _private_names(statement)
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield scope, statement.name
    for node in () if isinstance(statement, ast.AugAssign) else own_nodes(statement):
        if isinstance(node, ast.alias):
            yield scope, (node.asname or node.name).partition(".")[0]
        elif isinstance(node, ast.arg) and node.arg not in private:
            yield statement, node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in private:
            yield scope, node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from _on_self(node, scopes)


def _on_self(node: ast.Attribute, scopes: list[Scope]) -> Iterable[Symbol]:
    classes = [scope for scope in scopes if isinstance(scope, ast.ClassDef)]
    is_on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
    return [(classes[-1], node.attr)] if classes and is_on_self else []


def _private_names(statement: ast.stmt) -> set[str]:
    """Those of its lambdas and comprehensions."""
    heads = [
        node.args if isinstance(node, ast.Lambda) else node.target
        for node in own_nodes(statement)
        if isinstance(node, ast.Lambda | ast.comprehension)
    ]
    inside = [node for head in heads for node in ast.walk(head)]
    return {
        node.arg if isinstance(node, ast.arg) else node.id
        for node in inside
        if isinstance(node, ast.arg | ast.Name)
    }
