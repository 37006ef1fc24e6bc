"""Finds one end of the unbroken run of bad releases that holds the reported one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packaging.version import Version

from workers.messages import Outcome


@dataclass(frozen=True)
class Edge:
    bad: str  # the last bad release on the way out
    good: str | None = None  # the first good one beyond it
    sharp: bool = False  # whether the two are neighbours


def find_edge(start: str, outward: Sequence[str], test: Callable[[str], Outcome]) -> Edge:
    """`start` is bad. `outward` holds the releases on one side of it, nearest first."""
    seen: dict[str, Outcome] = {}
    minors = _one_of_each_minor(start, outward)
    _narrow(minors, seen, test)
    if "good" in seen.values():
        # A good release in a stride's gap would make this the edge of some other run.
        for release in minors:
            if release not in seen:
                seen[release] = test(release)
            if seen[release] == "good":
                break
        _narrow(outward, seen, test)
    bad, good = _bounds(outward, seen)
    if good == len(outward):
        return Edge(outward[bad] if bad >= 0 else start)
    return Edge(outward[bad] if bad >= 0 else start, outward[good], sharp=good == bad + 1)


def _one_of_each_minor(start: str, outward: Sequence[str]) -> list[str]:
    newest = {Version(each).release[:2]: each for each in sorted([start, *outward], key=Version)}
    return [each for each in outward if each in newest.values() or each == outward[-1]]


def _bounds(releases: Sequence[str], seen: dict[str, Outcome]) -> tuple[int, int]:
    """The places of the nearest good release and of the last bad one before it; -1 and the length if none."""
    outcomes = [seen.get(release) for release in releases]
    good = outcomes.index("good") if "good" in outcomes else len(releases)
    return max((place for place in range(good) if outcomes[place] == "bad"), default=-1), good


def _narrow(releases: Sequence[str], seen: dict[str, Outcome], test: Callable[[str], Outcome]) -> None:
    """Stride outward, doubling, until a release is good; then halve. `other` moves neither bound."""
    stride = 1
    while True:
        bad, good = _bounds(releases, seen)
        untested = [release for release in releases[bad + 1 : good] if release not in seen]
        if not untested:
            return
        farthest = len(untested) - 1 if good == len(releases) else (len(untested) - 1) // 2
        release = untested[min(stride - 1, farthest)]
        seen[release] = test(release)
        if seen[release] == "bad":
            stride *= 2
