"""A script on its way to being minimal. Each statement remembers the line that it came from.

Which statement of a script binds, and which reads, each of its names.
"""

import ast
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pyflakes.checker import Checker
from pyflakes.messages import UndefinedLocal, UndefinedName

from workers.verdict.failure import Failure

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


# What stands in place of a node: another, several statements, or nothing.
Swaps = Mapping[ast.AST, ast.AST | list[ast.stmt] | None]


@dataclass(frozen=True)
class Draft:
    tree: ast.Module
    # For a statement that was moved out of a function, the line of the call that it replaced.
    called_at: Mapping[int, int] = field(default_factory=dict)

    @cached_property
    def script(self) -> str:
        return ast.unparse(self.tree) + "\n"

    @cached_property
    def printed(self) -> ast.Module:
        """With the lines that a trial sees."""
        return ast.parse(self.script)

    @cached_property
    def names(self) -> NameBindings:
        return NameBindings(self.tree)

    @cached_property
    def size(self) -> tuple[int, int, int]:
        """Each cut must lessen this, so the search ends."""
        nodes = list(ast.walk(self.tree))
        real = [statement for statement in statements(self.tree) if not isinstance(statement, ast.Pass)]
        return len(real), len(nodes), sum(node.value for node in nodes if is_count(node))  # type: ignore[attr-defined]

    @cached_property
    def undefined(self) -> set[str]:
        messages = Checker(self.printed).messages
        return {
            message.message_args[0]
            for message in messages
            if isinstance(message, UndefinedName | UndefinedLocal)
        }

    @property
    def is_python(self) -> bool:
        try:
            compile(self.script, "repro.py", "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            return False
        return True

    def calls_in(self, line: int) -> int | None:
        """Of the statement that came from this line. None if it has been cut."""
        kept = [statement for statement in statements(self.tree) if statement.lineno == line]
        return sum(isinstance(node, ast.Call) for node in ast.walk(kept[0])) if kept else None

    def swapped(self, swaps: Swaps) -> "Draft":
        return replace(self, tree=rebuilt(self.tree, swaps))

    def traced_back(self, failure: Failure, printed: ast.Module) -> Failure:
        """With the lines of the original script in place of this one's."""
        origins = dict(zip(statements(printed), statements(self.tree), strict=True))
        line, user_line = (
            (origins[found].lineno if (found := statement_at(printed, line)) else None)
            for line in _lines_of(failure)
        )
        return _with_lines(failure, self.called_at.get(line or 0, line), user_line)


def by_statement(failure: Failure, tree: ast.Module) -> Failure:
    """The original's failure, as `traced_back` would give it."""
    line, user_line = (
        (found.lineno if (found := statement_at(tree, line)) else None) for line in _lines_of(failure)
    )
    return _with_lines(failure, line, user_line)


def statement_at(tree: ast.Module, line: int | None) -> ast.stmt | None:
    holding = [
        statement
        for statement in statements(tree)
        if _first_line(statement) <= (line or 0) <= (statement.end_lineno or 0)
    ]
    return holding[-1] if holding else None


def is_count(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int


def count_lines(script: str) -> int:
    return sum(bool(line.strip()) for line in script.splitlines())


def rebuilt(node: Any, swaps: Swaps) -> Any:
    """A copy. A block that the swaps leave empty gets a `pass`."""
    if not isinstance(node, ast.AST):
        return node
    new = copy.copy(node)
    for name, value in ast.iter_fields(node):
        if not isinstance(value, list):
            setattr(new, name, _in_place_of(value, swaps)[0])
            continue
        items = [item for node in value for item in _in_place_of(node, swaps)]
        needs_a_body = name in ("body", "finalbody") and value and not isinstance(node, ast.Module)
        setattr(new, name, items or ([ast.Pass(lineno=0)] if needs_a_body else []))
    return new


def _in_place_of(node: Any, swaps: Swaps) -> list[Any]:
    if not (isinstance(node, ast.AST) and node in swaps):
        return [rebuilt(node, swaps)]
    swap = swaps[node]
    return [
        item
        for node in (swap if isinstance(swap, list) else filter(None, [swap]))
        for item in _in_place_of(node, swaps)
    ]


def _first_line(statement: ast.stmt) -> int:
    return min(part.lineno for part in [statement, *getattr(statement, "decorator_list", [])])


def _lines_of(failure: Failure) -> tuple[int | None, int | None]:
    return failure.line, failure.error.user_line if failure.error else None


def _with_lines(failure: Failure, line: int | None, user_line: int | None) -> Failure:
    # Cutting a caller changes the outermost line, so only the innermost is kept.
    error = failure.error and failure.error.model_copy(
        update={"user_line": user_line, "script_line": user_line}
    )
    return replace(failure, line=line, error=error)
