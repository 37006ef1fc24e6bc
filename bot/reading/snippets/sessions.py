"""Turns an interactive session, Python's or IPython's, into the statements that were typed."""

import re

PROMPT = re.compile(r"\s*+(?:>>>|In ?\[[\d *]{0,6}\]:)(?: |$)")
CONTINUATION = re.compile(r"\s*+\.\.\.:?(?: |$)")
CELL_OUTPUT = re.compile(r"\s*+Out ?\[\d{1,6}\]:")
LEAVING = (["exit()"], ["quit()"], ["exit"], ["quit"])
SLIP = re.compile(r"(?:NameError|SyntaxError|IndentationError): ")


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
    slips: set[int] = set()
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
            if SLIP.match(line):
                slips.add(len(entries) - 1)
    # A session goes on after a slip of the hand, where a script would stop.
    slips &= set(range(len(entries) - 1))
    slips = {index for index in slips if "compile" not in "".join(entries[index])}
    repairs = ["Removed the prompts and the output of an interactive session."]
    if slips:
        repairs.append("Left out the session's mistyped statements.")
    kept = [entry for index, entry in enumerate(entries) if index not in slips and entry not in LEAVING]
    return [line for entry in kept for line in entry], repairs


def _goes_on(entry: list[str], line: str) -> bool:
    """Whether a line without a prompt is still input: the body of a block, or the rest of a call."""
    return entry[0].endswith((":", "(", "[", "{", ",", "\\")) and line.startswith((" ", "\t", ")", "]", "}"))
