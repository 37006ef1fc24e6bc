"""Finds the test that an issue names, as a pytest id."""

import re
import shlex
from itertools import islice

MOST_FILES = 2000  # that are looked at; a log may name any number
NEARBY = 400  # characters on each side of a file's name
# A relative path alone, as any other is on the reporter's machine.
FILE = re.compile(r"(?<![\w./\\:~-])(?:\.[/\\])?(\w[\w./\\-]{0,300}\.py)(?![\w/])")
NAMES = re.compile(r"(?:::\w++){1,3}(?:\[(?:[^\[\]`]|\[[^\[\]`]*+\])++\])?")
METHOD = re.compile(r" +([A-Z]\w*)\.(test\w*)")
KEYWORD = re.compile(r" -k[ =]?['\"]?(\w+)(?=['\"`]| -| *$)")
PYTHON = re.compile(r"\bpython[\d.]* +$")
PYTEST = re.compile(r"(?:^ *|[`$>] ?|-m |=\S* )py\.?test(?: +-[\w=-]++)* +['\"]?$")


def named_test(text: str) -> str | None:
    """A command says what the reporter ran, so it goes before a log, which lists all that failed."""
    found = filter(None, (_test_at(match, text) for match in islice(FILE.finditer(text), MOST_FILES)))
    return min(found, key=lambda each: each[0], default=(0, None))[1]


def _test_at(match: re.Match[str], text: str) -> tuple[int, str] | None:
    """Return the test that is named at this file, after a rank that is lower for a more exact form."""
    file = match[1].replace("\\", "/")
    before = text[max(0, match.start() - NEARBY) : match.start()].rpartition("\n")[2]
    after = text[match.end() : match.end() + NEARBY].partition("\n")[0]
    is_command = "test" in before and PYTEST.search(before) is not None
    if names := NAMES.match(after):
        return 0 if is_command else 1, file + names[0]
    if (method := METHOD.match(after)) and PYTHON.search(before):
        return 2, f"{file}::{method[1]}::{method[2]}"
    if not is_command:
        return None
    keyword = KEYWORD.search(after)
    return (3, shlex.join([file, "-k", keyword[1]])) if keyword else (4, file)
