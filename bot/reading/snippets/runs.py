"""Finds runs of Python among other lines: prose, shell commands, output."""

import re

from bot.reading.logs import indentation
from bot.reading.snippets.pasting import ENTITY, MAGIC, PLAIN_SPACES, STRAIGHT_QUOTES
from bot.reading.snippets.syntax import opens_block, parses, statement_end

TARGET = r"[A-Za-z_][\w.]*+(?:\[[^\]]{0,80}\])?"
STATEMENT = re.compile(
    rf"""import\ [a-zA-Z_] | from\ [\w.]++\ import\b | (?:async\ )?def\ \w++\( | class\ \w++[(:]
    | @[a-z_][\w.]*+(?:\(|$|\ \ ?\#)
    | (?:for|while|if|with)\ .*[:(,\[\\](?:\ *+\#.*)?$ | try:
    | \(?{TARGET}(?:,\ ?\*?{TARGET}){{0,20}}\)?(?::\ [\w.\[\], ]{{1,60}})?\ {{0,20}}[-+*/@|&]?=(?!=)
    | (?!tensor\(|array\(|torch\.Size\()[A-Za-z_][\w.]*+\(""",
    re.VERBOSE,
)
FOLLOWER = re.compile(
    r"(?:elif|else|except|finally|assert|del|return|raise|pass|global|for|while|if|with)\b"
    r"|[rf]?(?:\"\"\"|''')|\.\.\.$|[a-z_][\w.]*+\[|\((?!tensor\()"
    r"|[a-z_]\w*+(?:\.(?!py\b|com\b|org\b)\w++)++(?:$|\s*+#)"
    r"|[a-z_]\w*+, .*= |[a-z_][\w.]*+ (?://|\*\*|[%^]|[<>]{2}|=)= "
)
CLAUSE = re.compile(r"(?:elif|else|except|finally|try)\b")
SETTING = re.compile(r"[A-Z][A-Za-z0-9_]*+=\S*+(?: |$)")
MARKDOWN_HEADING = re.compile(r"#{2,6} \S")
LONGEST_STATEMENT = 200  # lines


def find_runs(lines: list[str], is_output: list[bool]) -> list[tuple[int, int]]:
    """The start and the end of each run."""
    runs = []
    position = 0
    while position < len(lines):
        bare = _plain(lines[position]).lstrip()
        if bare and not is_output[position] and STATEMENT.match(bare) and not SETTING.match(bare):
            end, resume = _run_end(lines, is_output, position)
            if end > position:
                runs.append((position, end))
            position = max(position + 1, resume)
        else:
            position += 1
    return runs


def _plain(line: str) -> str:
    return line if line.isascii() else line.translate(PLAIN_SPACES).translate(STRAIGHT_QUOTES)


def _run_end(lines: list[str], is_output: list[bool], start: int) -> tuple[int, int]:
    """Where the run ends, and where the search goes on, so that no line is scanned often."""
    margin = indentation(lines[start])
    end = position = start
    in_block = False
    while position < len(lines) and not is_output[position]:
        line = _plain(lines[position])
        bare = line.lstrip()
        is_heading = MARKDOWN_HEADING.match(line) and not any(lines[position + 1 : position + 2])
        if is_heading or bare.startswith("$ "):
            break
        if not bare or bare[0] == "#" or MAGIC.match(line):
            position += 1
            continue
        is_body = in_block and indentation(line) > margin
        if not (is_body or STATEMENT.match(bare) or FOLLOWER.match(bare)):
            break
        after = statement_end(lines, position, LONGEST_STATEMENT)
        if after is None:
            return end, _paragraph_end(lines, position)
        statement = lines[position:after]
        if not is_body and not _is_python(statement):
            return end, after
        in_block = is_body or opens_block(statement)
        end = position = after
    return end, position


def _paragraph_end(lines: list[str], position: int) -> int:
    while position < len(lines) and lines[position]:
        position += 1
    return position


def _is_python(statement: list[str]) -> bool:
    code = "\n".join(statement).lstrip()
    if CLAUSE.match(code):
        return opens_block(statement)
    if ENTITY.search(code):
        return True
    code += "\ndef f(): pass" if code[0] == "@" else "\n pass" if opens_block(statement) else ""
    return parses(code) or (not code.isascii() and parses(_plain(code)))
