"""Compares the output that an issue shows with what the script printed here."""

import math
import re
from collections.abc import Sequence

from workers.schema.observation import Observation, Run

# A printed line of this length also counts as quoted when the issue has it inside a longer line.
TELLING_LENGTH = 12
# What differs between machines, or is left out by someone who types the output by hand.
NOISE = re.compile(r", ?(?:device='[^']*'|grad_fn=<[^>]*>)|\btorch\.|,")
VALUE = re.compile(r"(?<![\w.])(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf\b)|nan\b|True\b|False\b)")
# Numbers agree within this share. The size of a rounding error depends on the machine, so it gets far more.
TOLERANCE, TOLERANCE_OF_AN_ERROR = 0.01, 0.99
NEGLIGIBLE = 1e-3


def prints_the_quoted(seen: Observation, quoted: list[str]) -> bool:
    """Tell whether the issue shows a line that the script prints only when it is compiled."""
    uncompiled = seen.plain or seen.eager
    if not (seen.compiled and uncompiled):
        return False
    only_compiled = _lines(seen.compiled.output) - _lines(uncompiled.output)
    shown = _lines("\n".join(quoted))
    return any(
        ours == theirs or (len(ours) >= TELLING_LENGTH and ours in theirs)
        for ours in only_compiled
        for theirs in shown
    )


def _lines(text: str) -> set[str]:
    return set(NOISE.sub("", text).replace(" ", "").split())


def contradicted_line(quoted: list[str], runs: Sequence[Run], *, is_of_an_error: bool) -> str | None:
    """Return a line of the issue that has the form of one of ours, but a value that no run here comes near.

    A value that varies between our runs, such as a random one, contradicts nothing. `is_of_an_error` says
    that the script measures how far compiled is from eager.
    """
    tolerance = TOLERANCE_OF_AN_ERROR if is_of_an_error else TOLERANCE
    texts = [f"{run.output}\n{run.error.message if run.error else ''}" for run in runs]
    printed = [list(map(_form_and_values, text.split("\n"))) for text in texts]
    for line in quoted:
        form, theirs = _form_and_values(line)
        alike = [[values for each, values in lines if values and each == form] for lines in printed]
        # Each item has the values of one printed line, in each of the runs.
        ours = list(zip(*alike, strict=False))
        if theirs and ours and all(_contradicts(theirs, by_run, tolerance) for by_run in ours):
            return line
    return None


def _form_and_values(line: str) -> tuple[list[str], list[str]]:
    """Return the texts around a line's values, and the values. A longer list of values has the same form."""
    parts = VALUE.split(NOISE.sub(" ", line))
    return [text.replace(" ", "") for text in parts[::2] if text.strip()], parts[1::2]


def _contradicts(theirs: list[str], by_run: Sequence[list[str]], tolerance: float) -> bool:
    if len(theirs) not in map(len, by_run):
        return True
    return any(
        all(_agree(ours[0], each, tolerance) for each in ours) and not _agree(ours[0], value, tolerance)
        for value, *ours in zip(theirs, *by_run, strict=False)
    )


def _agree(one: str, other: str, tolerance: float) -> bool:
    if one == other or {one, other} & {"True", "False"}:
        return one == other
    return math.isclose(float(one), float(other), rel_tol=tolerance, abs_tol=NEGLIGIBLE)
