"""Gives a script the arguments, and its own variables, that the post runs it with."""

import re
import shlex
from dataclasses import replace

from bot.reading.snippets.complete import Script, first_free_line
from bot.reading.snippets.syntax import parse
from bot.reading.variables import ASSIGNMENT, LONGEST_COMMAND, is_cure
from workers.variables import REFUSED, is_allowed

RUNS_A_FILE = re.compile(r"(?:^|[\s`])(?:python[\d.]{0,5}|torchrun)\s[^`#|;&<>]{0,200}?\.py\b([^`#|;&<>]*)")
REDIRECTED_STREAM = re.compile(r"\s\d$")
READS_ARGUMENTS = re.compile(r"\bparse_(?:known_)?args\(\)|\bsys\.argv\b")


def invocations(text: str, script: Script) -> list[tuple[str, ...]]:
    """For each different command that isn't given as a fix, the statements that take its place."""
    lines = [line for line in text.replace("\\\n", " ").split("\n") if not line.startswith(("```", "~~~"))]
    found = [
        _statements(line, command, script.effective_code)
        for position, line in enumerate(lines)
        if len(line) <= LONGEST_COMMAND
        and (command := RUNS_A_FILE.search(line))
        and not is_cure(lines, position)
    ]
    return list(dict.fromkeys(found))


def as_invoked(script: Script, statements: tuple[str, ...]) -> Script:
    tree, lines = parse(script.code), script.code.split("\n")
    if isinstance(tree, str):
        return script
    position = first_free_line(tree)
    lines[position:position] = statements
    told = [f"Added, from the issue's command: {statement}" for statement in statements]
    return replace(script, code="\n".join(lines), repairs=script.repairs + told)


def _statements(line: str, command: re.Match[str], code: str) -> tuple[str, ...]:
    settings = {name: quoted.strip("\"'") for name, quoted in ASSIGNMENT.findall(line[: command.start() + 1])}
    statements = [
        f"import os; os.environ[{name!r}] = {value!r}"
        for name, value in settings.items()
        if re.search(f"[\"']{name}[\"']", code) and not (is_allowed(name, value) or REFUSED.search(name))
    ]
    # In a sentence, only backticks tell where a command ends.
    is_delimited = "`" in line or not re.search(
        "[a-z]{2} [a-z]{2}", line[: command.start() + 1].rpartition("$")[2]
    )
    given = REDIRECTED_STREAM.sub("", command[1]) if line[command.end() :].startswith(">") else command[1]
    try:
        arguments = shlex.split(given) if is_delimited and READS_ARGUMENTS.search(code) else []
    except ValueError:  # an open quote: these are words
        arguments = []
    return (*statements, *[f"import sys; sys.argv[1:] = {arguments!r}"] * bool(arguments))
