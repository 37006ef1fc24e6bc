"""The environment variables that a post runs its script with."""

import re

from bot.reading.blocks import lead_of
from bot.reading.version_claims import VersionClaim, judgement
from workers.variables import is_allowed

ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z0-9_]{2,80})=("[^"\n]{0,200}"|'[^'\n]{0,200}'|[^\s`]{0,200})""")
COMMAND = re.compile(r"(?:^|\s)(?:python[\d.]{0,5}|pytest|torchrun|accelerate launch)\s")
EXPORT = re.compile(r"[\s$!]*+(?:(?:export|%env|set) |env:)")
IN_A_SENTENCE = re.compile(
    r"\b(?:[Rr]un|[Rr]epro\w{0,6}|fails|happens|occurs|crashes)\b[\w ]{0,40} (?:with|under|set|setting)"
    r" `([^`]{1,200})`"
)
FIXES = re.compile(
    r"work-?around|\bworks\b|\bpasses\b|\bfix(?:es|ed)\b|goes away|disappears|avoids?\b|\balso tried",
    re.IGNORECASE,
)
RANKS = re.compile(r"--nproc[-_]per[-_]node[ =]([1-9]\d?)\b")
MOST_RANKS = 4
LONGEST_COMMAND = 2000


def read_variables(text: str) -> dict[str, str]:
    """Those that are exported, and those before the first command that isn't given as a fix."""
    variables: dict[str, str] = {}
    lines = [line for line in text.replace("\\\n", " ").split("\n") if not line.startswith(("```", "~~~"))]
    for position, line in enumerate(lines):
        if "=" not in line or len(line) > LONGEST_COMMAND:
            continue
        command = COMMAND.search(line)
        settings = ASSIGNMENT.findall(line[: command.start()] if command else _without_a_command(line))
        if not settings or is_cure(lines, position):
            continue
        for name, quoted in settings:
            value = quoted.strip("\"'")
            if is_allowed(name, value):
                variables.setdefault(name, value)
        if command:
            break
    return variables


def read_ranks(text: str) -> int | None:
    given = RANKS.search(text)
    return min(int(given[1]), MOST_RANKS) if given else None


def _without_a_command(line: str) -> str:
    if EXPORT.match(line):
        return line
    said = IN_A_SENTENCE.search(line)
    return said[1] if said else ""


def is_cure(lines: list[str], position: int) -> bool:
    lead = lead_of(lines, position)
    is_another_run = COMMAND.search(lead) and "#" in lead  # its comment is about itself
    line = lines[position]
    remark = line if "`" in line else line.partition("#")[2]
    return judgement(remark.lower()) is VersionClaim.FINE or bool(
        FIXES.search(line) or (FIXES.search(lead) and not is_another_run)
    )
