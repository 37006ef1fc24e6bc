"""Undoes what editors, Markdown, notebooks and interactive sessions do to pasted code."""

import html
import re
import textwrap
from collections.abc import Callable

from bot.reading.snippets.syntax import MAX_SCRIPT_CHARACTERS, analyse, opens_block, parses, statements
from bot.reading.text import indentation

ESCAPE = re.compile(r"\\([_*\[\]#<>])")
BOLD_NAME = re.compile(r"\*\*(init|name|main|call|len|getitem|setitem|getattr|iter|repr|enter|exit)\*\*")
STRING = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?)""")
EATEN_GUARD = re.compile(r"""^if name ?== ?(["'])main\1:""", re.MULTILINE)
EATEN_INIT = re.compile(r"(\bdef |\bsuper\([\w, ]{0,80}\)\.)init\(")
PROMPT = re.compile(r"\s*+(?:>>>|In ?\[[\d *]{0,6}\]:)(?: |$)")
CONTINUATION = re.compile(r"\s*+\.\.\.:?(?: |$)")
CELL_OUTPUT = re.compile(r"\s*+Out ?\[\d{1,6}\]:")
LEAVING = (["exit()"], ["quit()"], ["exit"], ["quit"])
TYPO = re.compile(r"(?:NameError|SyntaxError|IndentationError): ")
ENTITY = re.compile(r"&(?:lt|gt|amp|quot|apos|nbsp|#\d{2,4}|#x[0-9a-fA-F]{2,4});")
STRAIGHT_QUOTES = str.maketrans("\u201c\u201d\u201e\u2018\u2019", '"""\'\'')
PLAIN_SPACES = str.maketrans("\u00a0\u2002\u2003\u2009\u202f\u3000", "      ", "\u200b\u200c\u200d\u2060")
MAGIC = re.compile(r"(\s*+)(?:[!%]%?[a-zA-Z./]|\$ |(?:pip3?|conda|uv pip) install |python3? \S+\.py\b)")
TIMED = re.compile(r"(\s*+)%(?:time|timeit)(?: -[nr] ?\d+)* (.+)")
LINE_NUMBER = re.compile(r" {0,6}(\d{1,4})(?:[ \t:|]|$)")
# A dedent that misses a level by this many columns or fewer was meant for that level.
STRAY_COLUMNS = 1


def without_markup(code: str) -> str:
    # A backslash in a string may be the author's own.
    parts = STRING.split(BOLD_NAME.sub(r"__\1__", code))
    parts[::2] = [ESCAPE.sub(r"\1", part) for part in parts[::2]]
    return "".join(parts).replace(r"\_\_main\_\_", "__main__")


def with_underscores(code: str) -> str:
    """`__init__` shows as a bold "init", and the copy still parses."""
    if (
        "__init__" not in code
        and "def init(self" in code
        and re.search(r"\bsuper\([\w, ]{0,80}\)\.init\(", code)
    ):
        code = EATEN_INIT.sub(r"\1__init__(", code)
    if not re.search(r"^name\b", code, re.MULTILINE):
        code = EATEN_GUARD.sub('if __name__ == "__main__":', code)
    return code


def is_session(lines: list[str]) -> bool:
    """Prompts inside a docstring don't make a session."""
    for line in lines:
        if PROMPT.match(line):
            return True
        if '"""' in line or "'''" in line:
            return False
    return False


def typed_lines(lines: list[str]) -> tuple[list[str], list[str]]:
    """What was typed, and the repairs that this amounts to."""
    entries: list[list[str]] = []
    typos: set[int] = set()
    is_typing = is_cell = False
    for line in lines:
        if prompt := PROMPT.match(line):
            entries.append([line[prompt.end() :]])
            # A notebook's cell has its prompt on a line of its own, and none on the lines after it.
            is_typing, is_cell = True, "In" in prompt[0] and not entries[-1][0]
        elif is_typing and (prompt := CONTINUATION.match(line)):
            entries[-1].append(line[prompt.end() :])
        elif is_typing and not CELL_OUTPUT.match(line) and (is_cell or _goes_on(entries[-1], line)):
            entries[-1].append(line)
        elif line:
            is_typing = False
            if TYPO.match(line):
                typos.add(len(entries) - 1)
    # A session goes on after a typo, where a script would stop.
    typos = {
        index for index in typos & {*range(len(entries) - 1)} if "compile" not in "".join(entries[index])
    }
    repairs = [WITHOUT_PROMPTS]
    if typos:
        repairs.append("Left out the session's mistyped statements.")
    kept = [entry for index, entry in enumerate(entries) if index not in typos and entry not in LEAVING]
    return [line for entry in kept for line in entry], repairs


def _goes_on(entry: list[str], line: str) -> bool:
    """Whether a line without a prompt is still input: the body of a block, or the rest of a call."""
    return entry[0].endswith((":", "(", "[", "{", ",", "\\")) and line.startswith((" ", "\t", ")", "]", "}"))


def undo_pasting(code: str) -> tuple[str, list[str]]:
    """The code, and a sentence for each change to it."""
    if len(code) > MAX_SCRIPT_CHARACTERS:
        return code, []
    code = textwrap.dedent(code).strip("\n")
    repairs = []
    # `a &lt; b` is Python too, of another meaning.
    if ENTITY.search(code) and (not parses(code) or {"lt", "gt", "amp"} & set(analyse(code).undefined)):
        code = ENTITY.sub(lambda entity: html.unescape(entity[0]), code)
        repairs.append(WITHOUT_ENTITIES)
    is_sound = parses(code)
    for repair, sentence in STEPS:
        if is_sound:
            break
        repaired = textwrap.dedent(repair(code)).strip("\n")
        if repaired == code:
            continue
        is_sound = parses(repaired)
        if is_sound or repair not in (without_markup, _reindent):
            code = repaired
            repairs.append(sentence)
    if (restored := with_underscores(code)) != code:
        code = restored
        repairs.append(WITH_UNDERSCORES)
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
    repaired = []
    is_body = False
    for statement in statements(code.split("\n")):
        first = statement[0].lstrip()
        if not first or first.startswith("#"):
            repaired.append("    " * (len(levels) - 1 + is_body) + first if first else "")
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
        repaired += ["    " * (len(levels) - 1) + first, *statement[1:]]
        is_body = opens_block(statement)
    return "\n".join(repaired)


WITHOUT_PROMPTS = "Removed the prompts and the output of an interactive session."
WITHOUT_ENTITIES = "Replaced HTML entities with their characters."
WITH_UNDERSCORES = "Restored the double underscores that Markdown took."
STEPS: list[tuple[Callable[[str], str], str]] = [
    (lambda code: code.translate(PLAIN_SPACES), "Replaced no-break and invisible spaces."),
    (_without_line_numbers, "Removed line numbers."),
    (_without_magics, "Removed notebook magics and shell commands."),
    (lambda code: code.translate(STRAIGHT_QUOTES), "Replaced typographic quotes with straight ones."),
    (without_markup, "Removed Markdown's escapes and bold marks."),
    (_reindent, "Fixed the indentation."),
]
# These only undo what pasting did, so the script still counts as the one that was posted.
RESTORATIONS = {
    WITHOUT_PROMPTS,
    WITHOUT_ENTITIES,
    WITH_UNDERSCORES,
    *(sentence for step, sentence in STEPS if step not in (_without_magics, _reindent)),
}
