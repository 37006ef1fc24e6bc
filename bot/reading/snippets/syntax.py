"""Questions about Python source that may be anything at all."""

import ast
import builtins
import re
import symtable
import warnings
from collections.abc import Iterator

from pyflakes import checker, messages

# A syntax tree takes some hundred times the memory of its source.
MAX_SCRIPT_CHARACTERS = 100_000
PREDEFINED = frozenset(dir(builtins)) | {"__file__"}
TOKEN = re.compile(r"""\#.*|\"\"\"|'''|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[()\[\]{}]""")


def parse(code: str) -> ast.Module | str:
    """The tree, or why there is none."""
    if len(code) > MAX_SCRIPT_CHARACTERS:
        return f"the script is over the limit of {MAX_SCRIPT_CHARACTERS:,} characters"
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}"
    except (ValueError, RecursionError, MemoryError):
        return "the script is nested too deeply"


def parses(code: str) -> bool:
    return not isinstance(parse(code), str)


def global_names(code: str) -> tuple[frozenset[str], frozenset[str]]:
    """The names that code binds at its top level, and those that it needs from elsewhere."""
    try:
        with warnings.catch_warnings(action="ignore"):
            module = symtable.symtable(code, "script", "exec")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return frozenset(), frozenset()
    bound = {name.get_name() for name in module.get_symbols() if name.is_assigned() or name.is_imported()}
    used: set[str] = set()
    tables = [module]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        # get_symbols() searches all children for each name, so only a table's own list is asked.
        if isinstance(table, symtable.Function):
            used.update(table.get_globals())
        else:
            used.update(name.get_name() for name in table.get_symbols() if not name.is_local())
    return frozenset(bound), frozenset(used - bound - PREDEFINED - {"__class__"})


def lint(tree: ast.Module) -> tuple[list[str], str | None]:
    """The undefined names in order of use, and an error that the parser lets through."""
    try:
        with warnings.catch_warnings(action="ignore"):
            found = checker.Checker(tree, withDoctest=False).messages
    except (RecursionError, MemoryError):
        return [], "the script is nested too deeply"
    found.sort(key=lambda message: (message.lineno, message.col))
    misplaced = (
        messages.ReturnOutsideFunction,
        messages.YieldOutsideFunction,
        messages.BreakOutsideLoop,
        messages.ContinueOutsideLoop,
    )
    errors = [f"line {each.lineno}: {each.message}" for each in found if isinstance(each, misplaced)]
    names = [each.message_args[0] for each in found if isinstance(each, messages.UndefinedName)]
    if names:
        # pyflakes also reads the strings in annotations, and judges by order where `del` or a loop is involved.
        written = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        names = [name for name in dict.fromkeys(names) if name in written]
    return names, errors[0] if errors else None


def statement_end(lines: list[str], start: int, longest: int) -> int | None:
    """The position after the statement that begins at `start`; None if it stays open for `longest` lines."""
    depth, quote = 0, ""
    for position in range(start, min(len(lines), start + longest)):
        depth, quote = _scan(lines[position], depth, quote)
        if depth <= 0 and not quote and not lines[position].endswith("\\"):
            return position + 1
    return None


def statements(lines: list[str]) -> Iterator[list[str]]:
    """The lines, grouped where brackets, strings and backslashes join them."""
    start = 0
    while start < len(lines):
        end = statement_end(lines, start, len(lines)) or len(lines)
        yield lines[start:end]
        start = end


def opens_block(statement: list[str]) -> bool:
    code = TOKEN.sub(lambda token: "" if token[0][0] == "#" else token[0], statement[-1])
    return code.rstrip().endswith(":")


def _scan(line: str, depth: int, quote: str) -> tuple[int, str]:
    position = 0
    while True:
        if quote:
            position = line.find(quote, position)
            if position < 0:
                return depth, quote
            position, quote = position + 3, ""
        token = TOKEN.search(line, position)
        if token is None:
            return depth, quote
        position = token.end()
        if token[0] in ('"""', "'''"):
            quote = token[0]
        elif token[0] in "([{":
            depth += 1
        elif token[0] in ")]}":
            depth -= 1
