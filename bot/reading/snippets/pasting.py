"""Undoes what editors, web pages and notebooks do to code."""

import html
import re
import textwrap
from collections.abc import Callable

from bot.reading.logs import indentation
from bot.reading.snippets.markdown import with_underscores, without_markup
from bot.reading.snippets.syntax import MAX_SCRIPT_CHARACTERS, analyse, opens_block, parses, statements

ENTITY = re.compile(r"&(?:lt|gt|amp|quot|apos|nbsp|#\d{2,4}|#x[0-9a-fA-F]{2,4});")
STRAIGHT_QUOTES = str.maketrans("\u201c\u201d\u201e\u2018\u2019", '"""\'\'')
PLAIN_SPACES = str.maketrans("\u00a0\u2002\u2003\u2009\u202f\u3000", "      ", "\u200b\u200c\u200d\u2060")
MAGIC = re.compile(r"(\s*+)(?:[!%]%?[a-zA-Z./]|\$ |(?:pip3?|conda|uv pip) install |python3? \S+\.py\b)")
TIMED = re.compile(r"(\s*+)%(?:time|timeit)(?: -[nr] ?\d+)* (.+)")
LINE_NUMBER = re.compile(r" {0,6}(\d{1,4})(?:[ \t:|]|$)")
# A dedent that misses a level by this many columns or fewer was meant for that level.
STRAY_COLUMNS = 1


def undo_pasting(code: str) -> tuple[str, list[str]]:
    """The code, and a sentence for each change to it."""
    if len(code) > MAX_SCRIPT_CHARACTERS:
        return code, []
    code = textwrap.dedent(code).strip("\n")
    repairs = []
    # `a &lt; b` is Python too, of another meaning.
    if ENTITY.search(code) and (not parses(code) or {"lt", "gt", "amp"} & set(analyse(code).undefined)):
        code = ENTITY.sub(lambda entity: html.unescape(entity[0]), code)
        repairs.append("Replaced HTML entities with their characters.")
    is_sound = parses(code)
    for mend, sentence in STEPS:
        if is_sound:
            break
        mended = textwrap.dedent(mend(code)).strip("\n")
        if mended == code:
            continue
        is_sound = parses(mended)
        if is_sound or mend not in (without_markup, _reindent, _indent_flat_functions):
            code = mended
            repairs.append(sentence)
    if (restored := with_underscores(code)) != code:
        code = restored
        repairs.append("Restored the double underscores that Markdown took.")
    return code, repairs


def _without_line_numbers(code: str) -> str:
    lines = code.split("\n")
    numbers = [LINE_NUMBER.match(line) for line in lines]
    counted = [int(number[1]) for number in numbers if number]
    if len(lines) < 3 or not counted or counted != list(range(counted[0], counted[0] + len(lines))):
        return code
    return "\n".join(LINE_NUMBER.sub("", line, count=1) for line in lines)


def _without_magics(code: str) -> str:
    kept = []
    for statement in statements(code.split("\n")):
        if timed := TIMED.fullmatch(statement[0]):
            kept += [timed[1] + timed[2], *statement[1:]]
        elif not (magic := MAGIC.match(statement[0])):
            kept += statement
        elif magic[1]:
            kept.append(magic[1] + "pass")
    return "\n".join(kept)


def _reindent(code: str) -> str:
    """Gives each statement the depth that its neighbours imply."""
    levels: list[int] = []
    mended = []
    is_body = False
    for statement in statements(code.split("\n")):
        first = statement[0].lstrip()
        if not first or first.startswith("#"):
            mended.append("    " * (len(levels) - 1 + is_body) + first if first else "")
            continue
        column = indentation(statement[0].expandtabs(4))
        if not levels or (is_body and column > levels[-1]):
            levels.append(column)
        elif column > levels[-1] + STRAY_COLUMNS and len(levels) == 1:
            levels[0] = column  # the first lines lost their margin when they were copied
        while len(levels) > 1 and column < levels[-1] - STRAY_COLUMNS:
            levels.pop()
        if len(levels) == 1:
            levels[0] = min(levels[0], column)
        mended += ["    " * (len(levels) - 1) + first, *statement[1:]]
        is_body = opens_block(statement)
    return "\n".join(mended)


def _indent_flat_functions(code: str) -> str:
    """Restores lost indentation where there is one way to: from a `def` straight down to its `return`."""
    mended: list[str] = []
    body: list[str] | None = None
    for statement in statements(code.split("\n")):
        if body is None:
            mended += statement
            body = [] if statement[0].startswith("def ") and opens_block(statement) else None
        elif opens_block(statement) or statement[0].startswith((" ", "\t")):
            return code
        else:
            body += [textwrap.indent(statement[0], "    "), *statement[1:]]
            if re.match(r"return\b", statement[0]):
                mended += body
                body = None
    return "\n".join(mended) if body is None else code


STEPS: list[tuple[Callable[[str], str], str]] = [
    (lambda code: code.translate(PLAIN_SPACES), "Replaced no-break and invisible spaces."),
    (_without_line_numbers, "Removed line numbers."),
    (_without_magics, "Removed notebook magics and shell commands."),
    (lambda code: code.translate(STRAIGHT_QUOTES), "Replaced typographic quotes with straight ones."),
    (without_markup, "Removed Markdown's escapes and bold marks."),
    (_reindent, "Mended the indentation."),
    (_indent_flat_functions, "Indented the bodies of functions."),
]
