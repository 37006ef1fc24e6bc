"""Finds where a line of commits changes its behaviour, round those that give no answer."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

Side = Literal["old", "new"]  # whose behaviour a commit has: the older release's or the newer one's
SideOf = Callable[[str], Side | None]

# With so many silent commits between the bounds, they are taken for one run, and its ends are looked for.
SILENT_RUN = 3
# Past this, the rest of the run is taken to be silent too.
MOST_SILENT = 16
STRIDES = (0, 1, 4, 16, 64, 256, 1024)


def reach_back(line: Sequence[str], fork: int, side_of: SideOf, *, past_new: bool) -> tuple[int, int] | None:
    """The places of a new commit and of an old one behind it. `line` runs from the newest commit back.

    The older release branched off at `fork`. If it got a change of its own there, the fork is new already.
    """
    new = 0
    for place in dict.fromkeys(min(fork + stride, len(line) - 1) for stride in STRIDES):
        side = side_of(line[place])
        if side == "old":
            return new, place
        if side == "new" and not past_new:
            break
        new = place if side else new
    return None


def narrow(line: Sequence[str], new: int, old: int, side_of: SideOf) -> tuple[int, int]:
    """The same two places, as near to each other as they can be brought."""
    silent: list[int] = []
    while (
        place := _next_place([new, *sorted(each for each in silent if new < each < old), old])
    ) is not None:
        match side_of(line[place]):
            case "new":
                new = place
            case "old":
                old = place
            case None:
                silent.append(place)
    return new, old


def _next_place(tried: list[int]) -> int | None:
    gaps = [(near, far) for near, far in pairwise(tried) if far - near > 1]
    at_the_ends = [(near, far) for near, far in gaps if near == tried[0] or far == tried[-1]]
    silent = len(tried) - 2
    if silent >= MOST_SILENT or (silent >= SILENT_RUN and at_the_ends):
        gaps = at_the_ends
    return sum(max(gaps, key=lambda gap: gap[1] - gap[0])) // 2 if gaps else None
