"""Trials of a package's commits, each laid over an environment that is there already.

The places in a verdict where a good and a bad release face each other.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from packaging.version import Version

from workers.environments.mirror import Mirror
from workers.follow_ups.git_history import message_of, pull_request_of
from workers.schema.channels import commit_version, release_under
from workers.schema.follow_up import PATCHED, Change, Commit
from workers.schema.observation import Observation
from workers.schema.triage import Cell, Findings, History, Outcome
from workers.search.confirm import are_confirmed
from workers.search.resume import ResumedInvestigation, failures_seen
from workers.search.trials import VariantTrials
from workers.verdict.failure import Failure
from workers.verdict.same_failure import same_bug

SUBJECT_LENGTH = 200
Sources = Mapping[str, str]  # files' texts, by their paths from site-packages


@dataclass(frozen=True)
class Overlay:
    """A library's whole source takes the place of its release."""

    repro: ResumedInvestigation
    package: str
    under: Cell

    def cell(self, commit: str) -> Cell:
        release = release_under(self.under.packages[self.package])
        return self.under.with_release(self.package, commit_version(release, commit))

    def trials(self, commit: str) -> VariantTrials:
        return self.repro.trials

    def observe(self, commit: str) -> Observation:
        return self.trials(commit).observe(self.cell(commit))

    def outcome(self, commit: str) -> Outcome:
        return self.trials(commit).outcome(self.cell(commit))

    def start(self, *commits: str) -> None:
        for commit in commits:
            self.trials(commit).start(self.cell(commit))

    def are_confirmed(self, *commits: str) -> bool:
        return all(are_confirmed(self.trials(commit), self.cell(commit)) for commit in commits)


@dataclass(frozen=True)
class WheelOverlay(Overlay):
    """torch can't run from its source, so a commit stands for some of the wheel's files, changed."""

    sources: Mapping[str, Sources]  # by commit

    def cell(self, commit: str) -> Cell:
        return self.under

    def trials(self, commit: str) -> VariantTrials:
        return with_sources(self.repro.trials, self.sources[commit])


def with_sources(trials: VariantTrials, sources: Sources) -> VariantTrials:
    """Trials in fresh processes, in which these files take the place of the release's."""
    if not sources:
        return trials
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:10]
    return replace(trials, form=replace(trials.form, name=f"{PATCHED} {digest}", sources=sources))


def describe(mirror: Mirror, commit: str) -> Commit:
    subject = message_of(mirror, commit).strip().partition("\n")[0]
    return Commit(hash=commit, subject=subject[:SUBJECT_LENGTH], pull_request=pull_request_of(mirror, commit))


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
