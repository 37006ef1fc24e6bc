"""Bisects releases, nightlies, commits or Inductor's passes, and skips those that give no answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from packaging.version import Version

from workers.schema.triage import Outcome

Side = Literal["low", "high"] | None  # which bound an index behaves like; None skips it

# From this many skips on, we assume that they form one block, and search only for its two ends.
SKIPPED_RUN = 3
# From this many on, whatever lies between two skips is never tried.
MOST_SKIPPED = 16
BAD_IS_LOW: dict[Outcome, Side] = {"bad": "low", "good": "high", "other": None}
GOOD_IS_LOW: dict[Outcome, Side] = {"good": "low", "bad": "high", "other": None}


def bisect(low: int, high: int, side_of: Callable[[int], Side]) -> tuple[int, int]:
    """Narrow the range to the two nearest indexes that behave like `low` and `high`, stepping round skips."""
    skipped: list[int] = []
    while (index := _next_index([low, *sorted(i for i in skipped if low < i < high), high])) is not None:
        match side_of(index):
            case "low":
                low = index
            case "high":
                high = index
            case None:
                skipped.append(index)
    return low, high


def _next_index(tried: list[int]) -> int | None:
    """Return the middle of the widest untried gap. `tried` holds both bounds and the skips between them."""
    gaps = [(low, high) for low, high in pairwise(tried) if high - low > 1]
    outer_gaps = [(low, high) for low, high in gaps if low == tried[0] or high == tried[-1]]
    skips = len(tried) - 2
    if skips >= MOST_SKIPPED or (skips >= SKIPPED_RUN and outer_gaps):
        gaps = outer_gaps
    return sum(max(gaps, key=lambda gap: gap[1] - gap[0])) // 2 if gaps else None


@dataclass(frozen=True)
class Boundary:
    """One end of an unbroken run of bad versions."""

    bad: str  # the outermost bad version
    good: str | None = None  # the first good one beyond it
    sharp: bool = False  # whether the two are neighbours
    nightlies: "Boundary | None" = None  # the same boundary, to the day


def find_boundary(
    start: str,
    outward: Sequence[str],
    test: Callable[[str], Outcome],
    prefetch: Callable[[str], None] = lambda version: None,
    patience: int | None = None,
) -> Boundary:
    """Find where the bad run that holds `start` ends. Search the minor releases first, then the patches.

    `outward` has the releases on one side of `start`, nearest first. `prefetch` is told early which will be
    tested, so that they can run side by side. With `patience`, the search ends after that many releases in a
    row give no answer.
    """
    minors = _one_of_each_minor(start, outward)
    seen = _gallop(minors, test, patience)
    if "good" in seen.values():
        _narrow(minors, seen, test)
        # If a release that we strode over is good, this boundary belongs to another bad run.
        passed_over = [version for version in minors[: _bounds(minors, seen)[1]] if version not in seen]
        for version in passed_over:
            prefetch(version)
        seen |= {version: test(version) for version in passed_over}
        _narrow(outward, seen, test)
    return _boundary(start, outward, seen)


def bisect_versions(start: str, outward: Sequence[str], test: Callable[[str], Outcome]) -> Boundary:
    """Find a boundary between `start`, which is bad, and the far end, unless that is bad too."""
    seen = {version: test(version) for version in outward[-1:]}
    if "bad" not in seen.values():
        _narrow(outward, seen, test)
    return _boundary(start, outward, seen)


def _gallop(
    versions: Sequence[str], test: Callable[[str], Outcome], patience: int | None
) -> dict[str, Outcome]:
    """Test versions further and further out until one is good. The stride doubles after each bad one."""
    seen: dict[str, Outcome] = {}
    stride = 1
    while "good" not in seen.values():
        beyond = versions[_bounds(versions, seen)[0] + 1 :]
        untested = [version for version in beyond if version not in seen]
        if not untested or len(beyond) - len(untested) == patience:
            break
        version = untested[min(stride, len(untested)) - 1]
        seen[version] = test(version)
        if seen[version] == "bad":
            stride *= 2
    return seen


def _narrow(versions: Sequence[str], seen: dict[str, Outcome], test: Callable[[str], Outcome]) -> None:
    def side_of(index: int) -> Side:
        version = versions[index]
        if version not in seen:
            seen[version] = test(version)
        return BAD_IS_LOW[seen[version]]

    bisect(*_bounds(versions, seen), side_of)


def _bounds(versions: Sequence[str], seen: dict[str, Outcome]) -> tuple[int, int]:
    """Return the indexes of the last bad and the nearest good version. Defaults are -1 and the length."""
    outcomes = [seen.get(version) for version in versions]
    good = outcomes.index("good") if "good" in outcomes else len(versions)
    return max((index for index in range(good) if outcomes[index] == "bad"), default=-1), good


def _boundary(start: str, outward: Sequence[str], seen: dict[str, Outcome]) -> Boundary:
    bad, good = _bounds(outward, seen)
    last_bad = outward[bad] if bad >= 0 else start
    if good == len(outward):
        return Boundary(last_bad)
    return Boundary(last_bad, outward[good], sharp=good == bad + 1)


def _one_of_each_minor(start: str, outward: Sequence[str]) -> list[str]:
    newest = {Version(version).release[:2]: version for version in sorted([start, *outward], key=Version)}
    return [version for version in outward if version in newest.values() or version == outward[-1]]
