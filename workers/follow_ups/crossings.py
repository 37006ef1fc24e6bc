"""The places in a verdict where a good and a bad release face each other."""

from dataclasses import dataclass

from packaging.version import Version

from workers.schema.follow_up import Change
from workers.schema.triage import Cell, Findings, History
from workers.search.resume import failures_seen
from workers.verdict.failure import Failure
from workers.verdict.same_failure import same_bug


@dataclass(frozen=True)
class Crossing:
    package: str
    change: Change
    good: Cell
    bad: Cell

    @property
    def cells(self) -> tuple[Cell, Cell]:
        """The older, then the newer."""
        return (self.good, self.bad) if self.change == "broke" else (self.bad, self.good)

    @property
    def versions(self) -> tuple[str, str]:
        older, newer = self.cells
        return older.packages[self.package], newer.packages[self.package]


def crossings(findings: Findings) -> list[Crossing]:
    """Those of the package that leads the verdict come first."""
    return [
        crossing for history in [findings, *findings.others] for crossing in _crossings(history, findings)
    ]


def failure_in(cell: Cell, findings: Findings) -> Failure | None:
    """The verdict's bug as this cell showed it."""
    first = failures_seen(findings, findings.baseline) if findings.baseline else []
    bug = next(
        (failure for failure in first if failure.evidence == findings.evidence), next(iter(first), None)
    )
    return next(
        (failure for failure in failures_seen(findings, cell) if bug and same_bug(bug, failure)), None
    )


def _crossings(history: History, findings: Findings) -> list[Crossing]:
    package = history.package or ""
    cells = {cell.packages[package]: cell for cell in history.cells}
    bad = [
        Version(release)
        for release in history.releases
        if release in cells and failure_in(cells[release], findings)
    ]
    by_version = {Version(version): cell for version, cell in cells.items()}
    found = []
    if history.last_good in cells and (after := [v for v in bad if v > Version(history.last_good)]):
        found.append(Crossing(package, "broke", cells[history.last_good], by_version[min(after)]))
    if history.next_good in cells and (before := [v for v in bad if v < Version(history.next_good)]):
        found.append(Crossing(package, "fixed", cells[history.next_good], by_version[max(before)]))
    return found
