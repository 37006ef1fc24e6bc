"""What passes between the bot and a runner in a sweep: a Round of Checks out, and what came of each back."""

from typing import Literal

from workers.schema.follow_up import PullRequest, PullRequestAnswer
from workers.schema.triage import Cell, Findings, Job, Message, Outcome, Transition, Trial, Workaround


class ProbeState(Message):
    """What is known of a probe."""

    good: Cell | None = None  # the newest releases that it has passed on
    start: Cell | None = None  # where it last failed to give a first pass
    hindrance: str | None = None  # why it has never passed
    seen: dict[str, list[str]] = {}  # by package: the newest version of each track that was tried
    reported: list[Trial] = []  # one of each regression; from then on its own issue follows it


class Check(Message):
    """An issue's repro with its findings, or else a probe with its watch."""

    id: int
    job: Job
    findings: Findings | None = None
    watch: ProbeState = ProbeState()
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


class Regression(Message):
    """A probe's, as if someone had reported it and it had been triaged."""

    job: Job
    findings: Findings


class CheckResult(Message):
    sightings: list[VersionResult] = []
    faults: list[BrokenVersion] = []
    findings: Findings | None = None  # None if nothing was added to them
    turns: list[Transition] = []  # the new ones
    withdrawals: list[WithdrawnWorkaround] = []
    watch: ProbeState | None = None
    regressions: list[Regression] = []
    answer: PullRequestAnswer | None = None  # all that a check of a pull request gives
