"""The messages of a sweep, which reruns stored scripts and watched tests on new versions.

The bot sends a runner a `Round` of `Check`s, and gets a `CheckResult` for each.
"""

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

OWN_REPOSITORY = "this repository"  # `Transition.package` when a commit of the repository caused the change


def has_a_repro(findings: Findings) -> bool:
    """Return whether a sweep can rerun the failure: it is reproduced, or a test that also fails in eager."""
    is_a_failing_test = findings.status == "not-a-compile-bug" and bool(findings.test and findings.reproducer)
    return findings.status == "reproduced" or is_a_failing_test


class WatchState(Message):
    """What one sweep remembers about a set of watched tests for the next sweep."""

    commit: str | None = None
    tried: list[Cell] = []  # the environments that were already tried at that commit
    good: Cell | None = None  # the newest environment in which a probe has passed
    problems: dict[str, str] = {}  # for each test that can't run, or fails with no issue filed, the reason


class KnownFailures(Message):
    """The test failures that one filed issue covers."""

    failures: dict[str, ReportedFailure]  # by test
    turns: list[Transition] = []  # the versions that fixed them or broke them again


class Watch(Message):
    """Tests that each sweep runs on the newest versions: a repository's `watch` list, or our own probe."""

    tests: list[str]
    project: Project | None = None  # None for a probe, which runs the job's snippet
    known: list[KnownFailures] = []  # the failures that already have an issue
    state: WatchState = WatchState()


class Check(Message):
    """One item of a sweep. It has either `findings`, to rerun an issue's script, or `watch`, to run tests."""

    id: int
    job: Job
    findings: Findings | None = None
    watch: Watch | None = None
    known: list[Trial] = []  # the trials of an interrupted attempt, which need not run again


class Round(Message):
    """Checks that a runner claims together, because they share an environment or test one pull request."""

    key: str  # identifies the lease in the runner's later requests
    sweep_id: int = 0
    pull_request: PullRequest | None = None
    checks: list[Check]
    broken: list[tuple[str, str]] = []  # each (package, version) to skip, because it is known to be broken
    beat_seconds: float


class VersionResult(Message):
    """A script's outcome on a new version, and the outcome that it had before."""

    package: str
    version: str
    before: Outcome
    outcome: Outcome


class BrokenVersion(Message):
    """A version that can't be installed or is itself broken, so that no script can be judged on it."""

    package: str
    version: str
    kind: Literal["broken", "uninstallable"]


class WithdrawnWorkaround(Message):
    """A workaround that stopped working in this version of a package."""

    package: str
    version: str
    workaround: Workaround


class CommitBoundary(Message):
    """Two commits of a repository, between which its tests began to fail."""

    good: Hash
    bad: Commit
    unanswered: int = 0  # the number of commits between them on which the test can't run


class Regression(Message):
    """Watched tests that began to fail for one cause. `job` and `findings` are those of the first test."""

    job: Job
    findings: Findings
    failures: dict[str, ReportedFailure]  # by test
    commit: CommitBoundary | None = None  # set if a commit of the repository caused it, and not a new release

    @property
    def is_steady(self) -> bool:
        """Return whether the failure can be rerun, and happened in every repeat."""
        return has_a_repro(self.findings) and not self.findings.failure_rate

    @property
    def known(self) -> KnownFailures:
        return KnownFailures(failures=self.failures, turns=self.findings.turns)


class CheckResult(Message):
    sightings: list[VersionResult] = []  # the outcome on each new version that was tried
    faults: list[BrokenVersion] = []
    findings: Findings | None = None  # the updated findings, or None if nothing was added
    turns: list[Transition] = []  # the fixes and relapses that this check found
    withdrawals: list[WithdrawnWorkaround] = []
    watch: WatchState | None = None
    regressions: list[Regression] = []
    # For a check of a pull request, this is the only field that is set.
    answer: PullRequestAnswer | None = None
