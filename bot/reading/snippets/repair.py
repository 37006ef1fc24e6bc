"""Undoes what editors, Markdown, notebooks and interactive sessions do to pasted code."""

import html
import re
import textwrap
from collections.abc import Callable

from bot.reading.snippets.syntax import MAX_SCRIPT_CHARACTERS, analyse, opens_block, parses, statements
from bot.reading.text import indentation

# A character that Markdown escaped: `\_`.
ESCAPE = re.compile(r"\\([_*\[\]#<>])")
# A dunder name that Markdown turned bold: `**init**`.
BOLD_NAME = re.compile(r"\*\*(init|name|main|call|len|getitem|setitem|getattr|iter|repr|enter|exit)\*\*")
# A string literal on one line, even an unclosed one: `"text"`.
STRING = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?)""")
# A main guard that lost its underscores: `if name == "main":`.
BARE_MAIN_GUARD = re.compile(r"""^if name ?== ?(["'])main\1:""", re.MULTILINE)
# An `__init__` that lost its underscores: `def init(`, `super().init(`.
BARE_INIT = re.compile(r"(\bdef |\bsuper\([\w, ]{0,80}\)\.)init\(")
# The prompt of Python or IPython: `>>> `, `In [3]: `.
PROMPT = re.compile(r"\s*+(?:>>>|In ?\[[\d *]{0,6}\]:)(?: |$)")
# The prompt of a continued statement: `... `.
CONTINUATION = re.compile(r"\s*+\.\.\.:?(?: |$)")
# The label of IPython's output: `Out[3]:`.
CELL_OUTPUT = re.compile(r"\s*+Out ?\[\d{1,6}\]:")
EXIT_COMMANDS = (["exit()"], ["quit()"], ["exit"], ["quit"])
# An error that a typo causes: `NameError: name 'troch' is not defined`.
TYPO = re.compile(r"(?:NameError|SyntaxError|IndentationError): ")
# An HTML entity: `&lt;`, `&#39;`.
ENTITY = re.compile(r"&(?:lt|gt|amp|quot|apos|nbsp|#\d{2,4}|#x[0-9a-fA-F]{2,4});")
STRAIGHT_QUOTES = str.maketrans("\u201c\u201d\u201e\u2018\u2019", '"""\'\'')
PLAIN_SPACES = str.maketrans("\u00a0\u2002\u2003\u2009\u202f\u3000", "      ", "\u200b\u200c\u200d\u2060")
# A notebook magic or a shell command: `%env A=1`, `!ls`, `pip install torch`.
MAGIC = re.compile(r"(\s*+)(?:[!%]%?[a-zA-Z./]|\$ |(?:pip3?|conda|uv pip) install |python3? \S+\.py\b)")
# A magic that times a statement: `%timeit f(x)`.
TIMED = re.compile(r"(\s*+)%(?:time|timeit)(?: -[nr] ?\d+)* (.+)")
# A line number that was copied with the code: `12: x = 1`.
LINE_NUMBER = re.compile(r" {0,6}(\d{1,4})(?:[ \t:|]|$)")
# A dedent that misses a level by this many columns or fewer was meant for that level.
STRAY_COLUMNS = 1

WITHOUT_PROMPTS = "Removed the prompts and the output of an interactive session."
WITHOUT_ENTITIES = "Replaced HTML entities with their characters."
WITH_UNDERSCORES = "Restored the double underscores that Markdown took."


def _without_markup(code: str) -> str:
    """Remove Markdown's backslash escapes, and turn bold names such as `**init**` back into dunders."""
    # A backslash in a string may be the author's own.
    parts = STRING.split(BOLD_NAME.sub(r"__\1__", code))
    parts[::2] = [ESCAPE.sub(r"\1", part) for part in parts[::2]]
    return "".join(parts).replace(r"\_\_main\_\_", "__main__")


def _with_underscores(code: str) -> str:
    """Restore `__init__` and `__main__` in code copied from rendered Markdown, which hides underscores."""
    if (
        "__init__" not in code
        and "def init(self" in code
        and re.search(r"\bsuper\([\w, ]{0,80}\)\.init\(", code)
    ):
        code = BARE_INIT.sub(r"\1__init__(", code)
    if not re.search(r"^name\b", code, re.MULTILINE):
        code = BARE_MAIN_GUARD.sub('if __name__ == "__main__":', code)
    return code


def is_session(lines: list[str]) -> bool:
    """Return whether the lines are an interactive session. Prompts inside a docstring don't count."""
    for line in lines:
        if PROMPT.match(line):
            return True
        if '"""' in line or "'''" in line:
            return False
    return False


def session_input(lines: list[str]) -> tuple[list[str], list[str]]:
    """Return the lines that were typed in an interactive session, and a sentence for each change."""
    entries: list[list[str]] = []
    typos: set[int] = set()
    is_typing = is_cell = False
    for line in lines:
        if prompt := PROMPT.match(line):
            entries.append([line[prompt.end() :]])
            # A notebook's cell has its prompt on a line of its own, and none on the lines after it.
            is_cell = "In" in prompt[0] and not entries[-1][0]
            is_typing = True
        elif is_typing and (prompt := CONTINUATION.match(line)):
            entries[-1].append(line[prompt.end() :])
        elif is_typing and not CELL_OUTPUT.match(line) and (is_cell or _continues(entries[-1], line)):
            entries[-1].append(line)
        elif line:
            is_typing = False
            if TYPO.match(line):
                typos.add(len(entries) - 1)
    # A session continues after a typo, but a script would stop there. The last entry may be the bug.
    typos &= set(range(len(entries) - 1))
    typos = {index for index in typos if "compile" not in "".join(entries[index])}
    repairs = [WITHOUT_PROMPTS]
    if typos:
        repairs.append("Left out the session's mistyped statements.")
    kept = [entry for index, entry in enumerate(entries) if index not in typos and entry not in EXIT_COMMANDS]
    return [line for entry in kept for line in entry], repairs


def _continues(entry: list[str], line: str) -> bool:
    """Return whether a line without a prompt is still input: a block's body, or the rest of a call."""
    return entry[0].endswith((":", "(", "[", "{", ",", "\\")) and line.startswith((" ", "\t", ")", "]", "}"))


def undo_pasting(code: str) -> tuple[str, list[str]]:
    """Repair pasted code step by step until it parses. Return it, and a sentence for each change."""
    if len(code) > MAX_SCRIPT_CHARACTERS:
        return code, []
    code = textwrap.dedent(code).strip("\n")
    repairs = []
    # `a &lt; b` parses too, as `a & lt; b`.
    if ENTITY.search(code) and (not parses(code) or {"lt", "gt", "amp"} & set(analyse(code).undefined)):
        code = ENTITY.sub(lambda entity: html.unescape(entity[0]), code)
        repairs.append(WITHOUT_ENTITIES)
    is_valid = parses(code)
    for repair, sentence in STEPS:
        if is_valid:
            break
        repaired = textwrap.dedent(repair(code)).strip("\n")
        if repaired == code:
            continue
        is_valid = parses(repaired)
        if is_valid or repair not in (_without_markup, _reindent):
            code = repaired
            repairs.append(sentence)
    if (restored := _with_underscores(code)) != code:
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
    """Remove notebook magics and shell commands, but keep the statement that `%time` or `%timeit` runs."""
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
    """Indent each statement to the depth that its neighbours imply."""
    levels: list[int] = []
    repaired = []
    is_body = False
    for statement in statements(code.split("\n")):
        first = statement[0].lstrip()
        if not first or first.startswith("#"):
            depth = len(levels) if is_body else len(levels) - 1
            repaired.append("    " * depth + first if first else "")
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


STEPS: list[tuple[Callable[[str], str], str]] = [
    (lambda code: code.translate(PLAIN_SPACES), "Replaced no-break and invisible spaces."),
    (_without_line_numbers, "Removed line numbers."),
    (_without_magics, "Removed notebook magics and shell commands."),
    (lambda code: code.translate(STRAIGHT_QUOTES), "Replaced typographic quotes with straight ones."),
    (_without_markup, "Removed Markdown's escapes and bold marks."),
    (_reindent, "Fixed the indentation."),
]
# These only undo what pasting did, so the script still counts as the one that was posted.
RESTORATIONS = {
    WITHOUT_PROMPTS,
    WITHOUT_ENTITIES,
    WITH_UNDERSCORES,
    *(sentence for step, sentence in STEPS if step not in (_without_magics, _reindent)),
}
