"""Where an issue stands, as far as its comment and labels tell of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bot.commands.state import AcceptedCommand, CommandState
from bot.reading.report import Report
from bot.writing.labels import labels_for
from workers.schema.follow_up import FollowUpRequest, FollowUpResult
from workers.schema.triage import Findings

# What has become of the text that a job was read from. `removed`: the job quoted something that is gone.
TextState = Literal["current", "changed", "removed"]
# Of a fixed issue. `closing` is noted before the request. `kept`: someone has objected, or reopened it.
ClosingState = Literal["announced", "closing", "closed", "kept"]

ASKING_FACTS = ("needs-repro", "needs-versions")
# Their comments ask for nothing, but the answer would be a better one with more from the author.
OPEN_STATUSES = ("not-reproduced", "known-failure", "labelled")


@dataclass(frozen=True)
class Verdict:
    report: Report
    findings: Findings
    moved_to_cpu: bool = False  # for want of a CUDA runner
    text_state: TextState = "current"
    is_abridged: bool = False  # only the headline and the releases could be kept

    @property
    def awaits_author(self) -> bool:
        asked = labels_for(self.report, self.findings, {fact: fact for fact in ASKING_FACTS})
        return bool(asked) or self.findings.status in OPEN_STATUSES

    @property
    def ran_a_script(self) -> bool:
        """The trials of a known failure's template don't count."""
        return bool(self.findings.trials) and self.findings.status not in ("needs-repro", "known-failure")


@dataclass(frozen=True)
class LatestJob:
    state: str
    failures: int
    objection: str | None  # the runner's, to what the job asked for
    has_script: bool
    has_version: bool
    awaited_label: str | None = None  # the job starts once a maintainer adds this label or asks for a run

    @property
    def failed_without_script(self) -> bool:
        """It was only to check a likeness to a known failure, so the issue still lacks a script."""
        return self.state == "failed" and not self.has_script

    @property
    def answered_facts(self) -> tuple[str, ...]:
        """What is no longer asked for, whatever comes of the job. A script may do without a version."""
        if self.has_script:
            return ASKING_FACTS
        return ("needs-versions",) if self.has_version else ()


@dataclass(frozen=True)
class FollowUpState:
    """Where the follow-ups of the verdict stand."""

    sequel: FollowUpResult = field(default_factory=FollowUpResult)
    awaited: FollowUpRequest = field(default_factory=FollowUpRequest)  # asked for, and not yet answered
    given_up: FollowUpRequest = field(default_factory=FollowUpRequest)


@dataclass(frozen=True)
class CommentContext:
    source: str
    verdict: Verdict | None
    job: LatestJob | None
    accepted_commands: Sequence[AcceptedCommand]
    command_state: CommandState
    has_commented: bool
    following: FollowUpState
    public_name: str | None  # the source again, unless the repository is private

    @property
    def is_running(self) -> bool:
        return self.job is not None and self.job.state in ("queued", "running")

    @property
    def shown_verdict(self) -> Verdict | None:
        """A plea for a script is not repeated to someone who has given one."""
        verdict, job = self.verdict, self.job
        asked = verdict and verdict.findings.status == "needs-repro"
        return None if asked and job and job.state != "done" and job.has_script else verdict

    @property
    def asks_for_help(self) -> bool:
        return bool(self.accepted_commands) and self.accepted_commands[-1].command.verb == "help"

    @property
    def has_anything_to_say(self) -> bool:
        return bool(self.job or self.accepted_commands)

    @property
    def deserves_new_comment(self) -> bool:
        """A new comment notifies everyone, and an edit nobody. So the first one waits for the verdict."""
        if self.asks_for_help:
            return True
        if self.command_state.muted or (self.command_state.retracted and self.has_commented):
            return False
        is_current = self.verdict is not None and self.verdict.text_state == "current"
        return is_current or not self.is_running

    def labels(self, names: Mapping[str, str]) -> list[str]:
        if self.verdict is None:
            return []
        if self.job and self.job.state != "done":
            names = {fact: name for fact, name in names.items() if fact not in self.job.answered_facts}
        return list(dict.fromkeys(labels_for(self.verdict.report, self.verdict.findings, names)))
