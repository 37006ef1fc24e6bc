"""What passes between the bot and a runner in a sweep: a Round of Checks out, and what came of each back."""

from typing import Literal

from workers.schema.follow_up import Commit, Hash, PullRequest, PullRequestAnswer
from workers.schema.triage import (
    Cell,
    Findings,
    Job,
    Message,
    Outcome,
    Project,
    ReportedFailure,
    Transition,
    Trial,
    Workaround,
)

OWN_REPOSITORY = "this repository"  # stands for the package in a turn that one of its commits brought


def has_a_repro(findings: Findings) -> bool:
    """Tell whether later work can run the failure again. A test counts even if it fails uncompiled."""
    is_a_failing_test = findings.status == "not-a-compile-bug" and bool(findings.test and findings.reproducer)
    return findings.status == "reproduced" or is_a_failing_test


class WatchState(Message):
    """What the last night of some watched tests left for the next."""

    commit: str | None = None
    tried: list[Cell] = []  # at that commit
    good: Cell | None = None  # the newest releases that a probe has passed on
    problems: dict[str, str] = {}  # by test: why it can't run, or fails without an issue


class KnownFailures(Message):
    """The failures that one filed issue stands for, and its fixes and relapses so far."""

    failures: dict[str, ReportedFailure]  # by test
    turns: list[Transition] = []


class Watch(Message):
    """Tests to run on what is newest: a repository's `watch` list, or one of our probes."""

    tests: list[str]
    project: Project | None = None  # None for a probe, whose script is the job's
    known: list[KnownFailures] = []
    state: WatchState = WatchState()


class Check(Message):
    """An issue's repro with its findings, or else watched tests."""

    id: int
    job: Job
    findings: Findings | None = None
    watch: Watch | None = None
    known: list[Trial] = []  # from an attempt that was cut short


class Round(Message):
    """Checks of a sweep that share an environment, or checks of one pull request."""

    key: str
    sweep_id: int = 0
    pull_request: PullRequest | None = None
    checks: list[Check]
    broken: list[tuple[str, str]] = []  # packages and versions that are not to be tried
    beat_seconds: float


class VersionResult(Message):
    """A repro's outcome on a new version, beside the one before."""

    package: str
    version: str
    before: Outcome
    outcome: Outcome


class BrokenVersion(Message):
    """A version that can say nothing about any repro."""

    package: str
    version: str
    kind: Literal["broken", "uninstallable"]


class WithdrawnWorkaround(Message):
    package: str
    version: str
    workaround: Workaround


class CommitBoundary(Message):
    """Two commits of a repository, between which its tests began to fail."""

    good: Hash
    bad: Commit
    unanswered: int = 0  # the commits between them, on which the test can't run


class Regression(Message):
    """One cause for which watched tests began to fail, as if its first test had been reported and triaged."""

    job: Job
    findings: Findings
    failures: dict[str, ReportedFailure]  # by test
    commit: CommitBoundary | None = None  # if the repository moved, and not a package

    @property
    def is_steady(self) -> bool:
        return has_a_repro(self.findings) and not self.findings.failure_rate

    @property
    def known(self) -> KnownFailures:
        return KnownFailures(failures=self.failures, turns=self.findings.turns)


class CheckResult(Message):
    sightings: list[VersionResult] = []
    faults: list[BrokenVersion] = []
    findings: Findings | None = None  # None if nothing was added to them
    turns: list[Transition] = []  # the new ones
    withdrawals: list[WithdrawnWorkaround] = []
    watch: WatchState | None = None
    regressions: list[Regression] = []
    answer: PullRequestAnswer | None = None  # all that a check of a pull request gives
