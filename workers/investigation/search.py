"""Finds one end of the unbroken run of bad releases that holds the reported one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packaging.version import Version

from workers.schema.triage import Outcome


@dataclass(frozen=True)
class Edge:
    bad: str  # the last bad release on the way out
    good: str | None = None  # the first good one beyond it
    sharp: bool = False  # whether the two are neighbours


def find_edge(
    start: str,
    outward: Sequence[str],
    test: Callable[[str], Outcome],
    ahead: Callable[[str], None] = lambda release: None,
    patience: int | None = None,
) -> Edge:
    """`start` is bad. `outward` holds the releases on one side of it, nearest first.

    `ahead` is told of releases that will be tested, so that they can run side by side.
    With `patience`, so many releases that give no answer beyond the last bad one end the search.
    """
    seen: dict[str, Outcome] = {}
    minors = _one_of_each_minor(start, outward)
    _narrow(minors, seen, test, patience=patience)
    if "good" in seen.values():
        # A good release in a stride's gap would make this the edge of some other run.
        skipped = [release for release in minors[: _bounds(minors, seen)[1]] if release not in seen]
        for release in skipped:
            ahead(release)
        seen |= {release: test(release) for release in skipped}
        _narrow(outward, seen, test)
    return _edge(start, outward, seen)


def bisect(start: str, outward: Sequence[str], test: Callable[[str], Outcome]) -> Edge:
    """An edge between `start` and the far end, if that is good, by halving alone."""
    seen = {release: test(release) for release in outward[-1:]}
    if "bad" not in seen.values():
        _narrow(outward, seen, test, stride=len(outward))
    return _edge(start, outward, seen)


def _edge(start: str, outward: Sequence[str], seen: dict[str, Outcome]) -> Edge:
    bad, good = _bounds(outward, seen)
    last_bad = outward[bad] if bad >= 0 else start
    return Edge(last_bad) if good == len(outward) else Edge(last_bad, outward[good], sharp=good == bad + 1)


def _one_of_each_minor(start: str, outward: Sequence[str]) -> list[str]:
    newest = {Version(each).release[:2]: each for each in sorted([start, *outward], key=Version)}
    return [each for each in outward if each in newest.values() or each == outward[-1]]


def _bounds(releases: Sequence[str], seen: dict[str, Outcome]) -> tuple[int, int]:
    """The places of the nearest good release and of the last bad one before it; -1 and the length if none."""
    outcomes = [seen.get(release) for release in releases]
    good = outcomes.index("good") if "good" in outcomes else len(releases)
    return max((place for place in range(good) if outcomes[place] == "bad"), default=-1), good


def _narrow(
    releases: Sequence[str],
    seen: dict[str, Outcome],
    test: Callable[[str], Outcome],
    stride: int = 1,
    patience: int | None = None,
) -> None:
    """Stride outward, doubling, until a release is good; then halve. `other` moves neither bound."""
    while True:
        bad, good = _bounds(releases, seen)
        untested = [release for release in releases[bad + 1 : good] if release not in seen]
        if not untested or (good == len(releases) and good - bad - 1 - len(untested) == patience):
            return
        farthest = len(untested) - 1 if good == len(releases) else (len(untested) - 1) // 2
        release = untested[min(stride - 1, farthest)]
        seen[release] = test(release)
        if seen[release] == "bad":
            stride *= 2
