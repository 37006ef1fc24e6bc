"""Parses and scans text that is meant to be Python, but may be broken, huge or deeply nested."""

import ast
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from pyflakes import checker, messages

from repro_templates.parsing import parse_python

# A syntax tree takes some hundred times the memory of its source.
MAX_SCRIPT_CHARACTERS = 100_000
TOO_DEEP = "the script is nested too deeply"
# The parser lets these through, and the compiler refuses them.
MISPLACED = (
    messages.ReturnOutsideFunction,
    messages.YieldOutsideFunction,
    messages.BreakOutsideLoop,
    messages.ContinueOutsideLoop,
)
# A token that decides where a statement ends: a comment, a string, triple quotes or a bracket.
TOKEN = re.compile(r"""\#.*|\"\"\"|'''|"(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[()\[\]{}]""")
# A string such as `"a # b"`, captured in group 1, or a comment.
STRING_OR_COMMENT = re.compile(
    r"""((\"\"\"|''')(?:\\.|(?!\2)[^\\])*+\2?|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?)|\#[^\n]*+""",
    re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class Names:
    """The names that a piece of code binds, and those that it uses without defining."""

    bound: frozenset[str] = frozenset()  # at the top level
    undefined: tuple[str, ...] = ()  # in order of use
    undefined_at: frozenset[tuple[int, int]] = frozenset()  # the line and column of each such use
    error: str | None = None  # why Python would refuse the code


@lru_cache(maxsize=2)  # several steps ask about the same code in a row
def parse(code: str) -> ast.Module | str:
    """Return the syntax tree, or a message that says why the code doesn't parse."""
    if len(code) > MAX_SCRIPT_CHARACTERS:
        return f"the script is over the limit of {MAX_SCRIPT_CHARACTERS:,} characters"
    try:
        with warnings.catch_warnings(action="ignore"):
            return parse_python(code)
    except SyntaxError as error:
        return f"line {error.lineno}: {error.msg}"
    except (ValueError, RecursionError, MemoryError):
        return TOO_DEEP


def parses(code: str) -> bool:
    return not isinstance(parse(code), str)


@lru_cache(maxsize=2)
def analyse(code: str) -> Names:
    """Find the code's bound and undefined names with pyflakes, and any reason why Python would refuse it."""
    tree = parse(code)
    if isinstance(tree, str):
        return Names(error=tree)
    try:
        with warnings.catch_warnings(action="ignore"):
            checked = checker.Checker(tree, withDoctest=False)
    except (RecursionError, MemoryError):
        return Names(error=TOO_DEEP)
    found = sorted(checked.messages, key=lambda message: (message.lineno, message.col))
    errors = (
        f"line {message.lineno}: {message.message}" for message in found if isinstance(message, MISPLACED)
    )
    uses = [message for message in found if isinstance(message, messages.UndefinedName)]
    undefined = [use.message_args[0] for use in uses]
    if undefined:
        # pyflakes also reads the strings in annotations, which Python leaves alone.
        written = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        undefined = [name for name in dict.fromkeys(undefined) if name in written]
    module = checked.deadScopes[-1]
    bound = frozenset(name for name, binding in module.items() if not isinstance(binding, checker.Builtin))
    places = frozenset((use.lineno, use.col) for use in uses)
    return Names(bound, tuple(undefined), places, next(errors, None))


def without_comments(code: str) -> str:
    """Remove the code's comments, keeping every line at its number."""
    return STRING_OR_COMMENT.sub(lambda found: found[1] or "", code) if "#" in code else code


def statement_end(lines: list[str], start: int, longest: int) -> int | None:
    """Return the index after the statement at `start`, or None if it doesn't end within `longest` lines."""
    depth, quote = 0, ""
    for position in range(start, min(len(lines), start + longest)):
        line = lines[position]
        if position > start and not quote and not lines[position - 1] and line[:1].isalpha():
            return None  # a new paragraph
        depth, quote = _scan(line, depth, quote)
        if depth <= 0 and not quote and not line.endswith("\\"):
            return position + 1
    return None


def statements(lines: list[str]) -> Iterator[list[str]]:
    """Group the lines into statements, which brackets, strings and backslashes may extend."""
    start = 0
    while start < len(lines):
        end = statement_end(lines, start, len(lines)) or len(lines)
        yield lines[start:end]
        start = end


def opens_block(statement: list[str]) -> bool:
    """Return whether the statement ends in a colon, ignoring a comment."""
    code = TOKEN.sub(lambda token: "" if token[0][0] == "#" else token[0], statement[-1])
    return code.rstrip().endswith(":")


def _scan(line: str, depth: int, quote: str) -> tuple[int, str]:
    """Scan one line. Return the new depth of brackets, and the triple quote that is still open, if any."""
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
