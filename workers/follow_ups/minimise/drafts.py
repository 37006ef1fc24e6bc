"""A script on its way to being minimal. Each statement remembers the line that it came from."""

import ast
import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pyflakes.checker import Checker
from pyflakes.messages import UndefinedLocal, UndefinedName

from workers.follow_ups.minimise.names import NameBindings, statements
from workers.verdict.failure import Failure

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
