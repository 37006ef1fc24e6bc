"""Compares what a script prints when compiled with what it prints without torch.compile."""

from __future__ import annotations

import difflib
import re
from pathlib import Path

from repro_templates.harness.request import NAME_LENGTH, Json

MOST_BYTES = 1 << 16
MOST_LINES = 500
MOST_DIFFERENCES = 10
ALWAYS_DIFFERS = re.compile(r"0x[0-9a-f]+|(?<=grad_fn=)<[^>]*>")
# Lines that show torch.compile's wrapper objects differ by design.
NAMES_THE_WRAPPER = re.compile(r"OptimizedModule|_orig_mod|_dynamo|torch\.compile|CompiledFunction|Backward")


def printed_lines(folder: Path) -> list[str]:
    with (folder / "stdout").open(errors="replace") as stdout:
        lines = ALWAYS_DIFFERS.sub("...", stdout.read(MOST_BYTES)).splitlines()
    return [" ".join(line.split()) for line in lines if line.strip()][:MOST_LINES]


def is_the_same_text(one: list[str], other: list[str]) -> bool:
    """Compare lines ignoring all whitespace, since torch wraps a tensor's lines to fit its grad_fn."""
    return "".join(one).replace(" ", "") == "".join(other).replace(" ", "")


def unexplained_lines(plain: list[str], compiled: list[str], uncompiled: list[list[str]]) -> list[Json]:
    """Return the lines that compiling loses or changes, among those on which the uncompiled runs agree.

    Lines that only the compiled run prints don't count, because tracing runs some of the script's code again.
    """
    found = []
    columns = [_aligned(plain, lines) for lines in (compiled, *uncompiled)]
    for number, (expected, got, *others) in enumerate(zip(plain, *columns), start=1):
        # The uncompiled runs agree with `got` if the wrapper is at fault, since they have it too.
        is_steady = set(others) in ({expected}, {got})
        if got != expected and is_steady and not NAMES_THE_WRAPPER.search(got or ""):
            shown = repr(got[:NAME_LENGTH]) if got else "nothing there"
            detail = f"Without torch.compile the script prints {expected[:NAME_LENGTH]!r}; with it, {shown}"
            found.append(
                {
                    "aspect": "prints",
                    "printed_line": number,
                    "detail": detail,
                    "is_the_wrappers": got in others,
                }
            )
    return found[:MOST_DIFFERENCES]


def _aligned(reference: list[str], lines: list[str]) -> list[str | None]:
    """Return, for each line of `reference`, the matching line of `lines`, or None if that is missing."""
    if len(reference) == len(lines):
        return [one if is_the_same_text([one], [other]) else other for one, other in zip(reference, lines)]
    aligned: list[str | None] = []
    unspaced = [[line.replace(" ", "") for line in text] for text in (reference, lines)]
    matcher = difflib.SequenceMatcher(None, unspaced[0], unspaced[1], autojunk=False)
    for change, start, end, first, last in matcher.get_opcodes():
        if change == "equal" or is_the_same_text(reference[start:end], lines[first:last]):
            aligned += reference[start:end]
        elif end - start == last - first:
            aligned += lines[first:last]
        else:
            aligned += [" ".join(lines[first:last]) or None] * (end - start)
    return aligned
