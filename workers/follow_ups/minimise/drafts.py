"""Holds a script while it is being minimised: its syntax tree, and where each name is bound and read."""

import ast
import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pyflakes.checker import Checker
from pyflakes.messages import UndefinedLocal, UndefinedName

from repro_templates.parsing import parse_python
from workers.follow_ups.cause.definitions import line_span
from workers.verdict.failure import Failure

Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Import = ast.Import | ast.ImportFrom
Declaration = Import | ast.FunctionDef | ast.ClassDef
Symbol = tuple[ast.AST, str]  # a scope and a name in it; the scope of `self.x` is the class
Swaps = Mapping[ast.AST, ast.AST | list[ast.stmt] | None]  # what replaces each node; None deletes it


def own_nodes(statement: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of a statement, except the statements nested in it."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, ast.stmt):
            yield child
            yield from own_nodes(child)


def children(node: ast.AST) -> list[ast.stmt]:
    """Return the statements that are nested directly in a node."""
    holders = [node, *own_nodes(node)]  # an `except` clause is no statement, but has a body
    return [each for holder in holders for each in ast.iter_child_nodes(holder) if isinstance(each, ast.stmt)]


def statements(node: ast.AST) -> list[ast.stmt]:
    """Return all statements nested in a node at any depth, each before its own children."""
    return [statement for child in children(node) for statement in (child, *statements(child))]


def calls_under(node: ast.AST) -> list[ast.Call]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Call)]


def parameters_of(function: ast.FunctionDef) -> list[str]:
    """Return the names of a function's positional parameters, without `self`."""
    names = [each.arg for each in [*function.args.posonlyargs, *function.args.args]]
    return names[1:] if names[:1] == ["self"] else names


class NameBindings:
    """Which statements bind and read each name. It may be wrong, as it only suggests which cuts to try."""

    def __init__(self, tree: ast.Module) -> None:
        self.binders: defaultdict[Symbol, set[ast.stmt]] = defaultdict(set)
        self.reads: defaultdict[ast.stmt, dict[ast.expr, Symbol]] = defaultdict(dict)
        self._scopes: dict[ast.stmt, list[Scope]] = {}
        self._bind(tree, [tree])
        for statement, scopes in self._scopes.items():
            self._read(statement, scopes)

    def needs(self, statement: ast.stmt) -> set[Symbol]:
        """Return the symbols that a statement reads, including those that its nested statements read."""
        return {each for node in (statement, *statements(statement)) for each in self.reads[node].values()}

    def symbols_at(self, node: ast.AST) -> list[Symbol]:
        """Return the symbol that this name or attribute reads, or nothing if the script doesn't bind it."""
        return [reads[node] for reads in self.reads.values() if node in reads]

    def is_imported(self, symbol: Symbol) -> bool:
        return any(isinstance(binder, Import) for binder in self.binders[symbol])

    def lost_with(self, cut: set[ast.stmt]) -> set[Symbol]:
        """Return the symbols that would be left unbound if these statements were deleted."""
        return {symbol for symbol, binders in self.binders.items() if binders <= cut}

    def is_variable(self, symbol: Symbol) -> bool:
        """Return whether a symbol is a plain variable, and not an import, function, class or attribute."""
        scope, name = symbol
        is_declared = any(
            isinstance(each, Declaration) and each is not scope for each in self.binders[symbol]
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
        inner = _inner_names(statement)
        for node in own_nodes(statement):
            if isinstance(node, ast.Name) and node.id not in inner:
                choices: list[Symbol] = [(scope, node.id) for scope in visible]
            elif isinstance(node, ast.Attribute):
                choices = list(_on_self(node, scopes))
            else:
                continue
            is_read = isinstance(node.ctx, ast.Load) or isinstance(statement, ast.AugAssign | ast.Delete)
            if is_read and (symbol := next((choice for choice in choices if choice in self.binders), None)):
                self.reads[statement][node] = symbol


def _bound_by(statement: ast.stmt, scopes: list[Scope]) -> Iterator[Symbol]:
    scope, inner = scopes[-1], _inner_names(statement)
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield scope, statement.name
    if isinstance(statement, ast.AugAssign):
        return
    for node in own_nodes(statement):
        if isinstance(node, ast.alias):
            yield scope, (node.asname or node.name).partition(".")[0]
        elif isinstance(node, ast.arg) and node.arg not in inner:
            yield statement, node.arg
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id not in inner:
            yield scope, node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from _on_self(node, scopes)


def _on_self(node: ast.Attribute, scopes: list[Scope]) -> Iterable[Symbol]:
    classes = [scope for scope in scopes if isinstance(scope, ast.ClassDef)]
    is_on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
    return [(classes[-1], node.attr)] if classes and is_on_self else []


def _inner_names(statement: ast.stmt) -> set[str]:
    """Return the names that the statement's lambdas and comprehensions bind for themselves."""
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


@dataclass(frozen=True)
class Draft:
    """One version of the script. Each statement in `tree` keeps its line number in the original script."""

    tree: ast.Module
    # Maps the line of each statement that was inlined from a function to the line of the call it replaced.
    called_at: Mapping[int, int] = field(default_factory=dict)
    # Maps the line of each statement that became part of another to the line of that one.
    merged_into: Mapping[int, int] = field(default_factory=dict)

    @cached_property
    def script(self) -> str:
        return ast.unparse(self.tree) + "\n"

    @cached_property
    def printed(self) -> ast.Module:
        """The tree of `script`, whose line numbers are the ones that a trial reports."""
        return parse_python(self.script)

    @cached_property
    def names(self) -> NameBindings:
        return NameBindings(self.tree)

    @cached_property
    def size(self) -> tuple[int, int, int]:
        """The number of statements, the number of nodes and the sum of integers. Each cut must lower it."""
        return len(statements(self.tree)), len([*ast.walk(self.tree)]), sum(integers_in(self.tree).values())

    @cached_property
    def width(self) -> int:
        return max(map(len, self.script.splitlines()))

    @cached_property
    def undefined(self) -> set[str]:
        messages = Checker(self.printed).messages
        return {each.message_args[0] for each in messages if isinstance(each, UndefinedName | UndefinedLocal)}

    @property
    def compiles(self) -> bool:
        try:
            compile(self.script, "repro.py", "exec", dont_inherit=True)
        except (SyntaxError, ValueError):
            return False
        return True

    def line_of(self, line: int) -> int:
        """Return the original line of the statement that now holds the code from this original line."""
        return self.line_of(self.merged_into[line]) if line in self.merged_into else line

    def uses_of(self, binder: ast.stmt) -> dict[ast.expr, ast.stmt]:
        """Return the names that read what this statement binds, each with the statement that it is in."""
        everything, names = statements(self.tree), self.names
        uses: dict[ast.expr, ast.stmt] = {}
        for symbol in (each for each, binders in names.binders.items() if binder in binders):
            if symbol[0] is binder:  # a parameter
                continue
            # A name that is bound several times has this value until its next binding.
            first, *later = (at for at, each in enumerate(everything) if each in names.binders[symbol])
            start = everything.index(binder)
            end = next((at for at in later if at > start), len(everything))
            for statement in everything[(0 if start == first else start + 1) : end + 1]:
                uses |= {node: statement for node, read in names.reads[statement].items() if read == symbol}
        inside = statements(binder)
        return {node: statement for node, statement in uses.items() if statement not in inside}

    def free_name(self, name: str) -> str:
        """Return the name, with underscores added until the script doesn't have it."""
        taken = {getattr(node, "id", None) or getattr(node, "arg", None) for node in ast.walk(self.tree)}
        return self.free_name(f"{name}_") if name in taken else name

    def count_calls(self, line: int) -> int | None:
        """Count the calls in the statement from this original line. Return None if that statement was cut."""
        kept = [statement for statement in statements(self.tree) if statement.lineno == self.line_of(line)]
        return len(calls_under(kept[0])) if kept else None

    def calls_of(self, name: str) -> list[ast.Call]:
        return [call for call in calls_under(self.tree) if ast.unparse(call.func) == name]

    def swapped(self, swaps: Swaps) -> "Draft":
        return replace(self, tree=rebuilt(self.tree, swaps))

    def with_original_lines(self, failure: Failure) -> Failure:
        """Return a failure of this draft with its line numbers translated to those of the original script."""
        origins = dict(zip(statements(self.printed), statements(self.tree), strict=True))
        found = (statement_at(self.printed, line) for line in _lines_of(failure))
        line, user_line = (origins[statement].lineno if statement else None for statement in found)
        return self.with_merged_lines(_with_lines(failure, line, user_line))

    def with_merged_lines(self, failure: Failure) -> Failure:
        """Return the failure with one line number for all the original statements that have become one."""
        line, user_line = (each and self.line_of(each) for each in _lines_of(failure))
        return _with_lines(failure, line and self.line_of(self.called_at.get(line, line)), user_line)


def with_statement_lines(failure: Failure, tree: ast.Module) -> Failure:
    """Return the failure with each line number moved to the first line of its statement."""
    line, user_line = (statement_line(tree, line) for line in _lines_of(failure))
    return _with_lines(failure, line, user_line)


def statement_at(tree: ast.Module, line: int | None) -> ast.stmt | None:
    """Return the innermost statement that holds this line."""
    holding = [each for each in statements(tree) if (line or 0) - 1 in range(*line_span(each))]
    return holding[-1] if holding else None


def statement_line(tree: ast.Module, line: int | None) -> int | None:
    """Return the first line of the innermost statement that holds this line."""
    statement = statement_at(tree, line)
    return statement.lineno if statement else None


def is_integer(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant) and type(node.value) is int


def integers_in(tree: ast.Module) -> dict[ast.AST, int]:
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {node: node.value for node in constants if type(node.value) is int}


def count_lines(script: str) -> int:
    return len([line for line in script.splitlines() if line.strip()])


def rebuilt(node: Any, swaps: Swaps) -> Any:
    """Return a copy of the tree with the swaps applied. A block that becomes empty gets a `pass`."""
    if not isinstance(node, ast.AST):
        return node
    new = copy.copy(node)
    for name, value in ast.iter_fields(node):
        if not isinstance(value, list):
            setattr(new, name, _in_place_of(value, swaps)[0])
            continue
        items = [item for each in value for item in _in_place_of(each, swaps)]
        if value and not items and name in ("body", "finalbody") and not isinstance(node, ast.Module):
            items = [ast.Pass(lineno=0)]
        setattr(new, name, items)
    return new


def _in_place_of(node: Any, swaps: Swaps) -> list[Any]:
    if not (isinstance(node, ast.AST) and node in swaps):
        return [rebuilt(node, swaps)]
    swap = swaps[node]
    if isinstance(swap, list):
        return [item for each in swap for item in _in_place_of(each, swaps)]
    return _in_place_of(swap, swaps) if swap else []


def _lines_of(failure: Failure) -> tuple[int | None, int | None]:
    return failure.line, failure.error.user_line if failure.error else None


def _with_lines(failure: Failure, line: int | None, user_line: int | None) -> Failure:
    # Cutting a caller changes the outermost line, so only the innermost is kept.
    lines = {"user_line": user_line, "script_line": user_line}
    return replace(failure, line=line, error=failure.error and failure.error.model_copy(update=lines))
