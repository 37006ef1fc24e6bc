"""Holds the state of an issue that decides what its comment says and which labels it gets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bot.commands.state import AcceptedCommand, CommandState
from bot.reading.report import Report
from bot.writing.labels import labels_for
from workers.schema.follow_up import FollowUpRequest, FollowUpResult
from workers.schema.triage import Findings

# Whether the issue was edited after a job read it. `removed` means that text which the job quoted is gone.
TextState = Literal["current", "changed", "removed"]
# How far the bot has got with closing a fixed issue. `closing` is stored just before the request to GitHub.
# `kept` means that someone objected, or reopened the issue.
ClosingState = Literal["announced", "closing", "closed", "kept"]

ASKING_FACTS = ("needs-repro", "needs-versions")
# These verdicts get no 'needs ...' label, but more detail from the author could still improve them.
OPEN_STATUSES = ("not-reproduced", "known-failure", "labelled")


@dataclass(frozen=True)
class Verdict:
    """A finished triage: the report that was read from the issue, and what running it found."""

    report: Report
    findings: Findings
    moved_to_cpu: bool = False  # CUDA was asked for, but there was no CUDA runner
    text_state: TextState = "current"
    is_abridged: bool = False  # only the headline and the releases could be kept

    @property
    def awaits_author(self) -> bool:
        """Return whether more detail from the issue's author could improve this verdict."""
        asked = labels_for(self.report, self.findings, {fact: fact for fact in ASKING_FACTS})
        return bool(asked) or self.findings.status in OPEN_STATUSES

    @property
    def ran_a_script(self) -> bool:
        """Return whether the issue's own script ran. A known failure's template doesn't count."""
        return bool(self.findings.trials) and self.findings.status not in ("needs-repro", "known-failure")


@dataclass(frozen=True)
class LatestJob:
    """The state of the issue's most recent triage job."""

    state: str
    failures: int
    objection: str | None  # why the runner refused the job
    has_script: bool
    has_version: bool
    awaited_label: str | None = None  # the job starts once a maintainer adds this label or asks for a run

    @property
    def failed_without_script(self) -> bool:
        """Return whether the job failed, and had only a known failure's template to run."""
        return self.state == "failed" and not self.has_script

    @property
    def answered_facts(self) -> tuple[str, ...]:
        """Return the keys of the 'needs ...' labels that no longer apply, however this job ends."""
        if self.has_script:  # a script can be run without a version
            return ASKING_FACTS
        return ("needs-versions",) if self.has_version else ()


@dataclass(frozen=True)
class FollowUpState:
    """The follow-ups of a verdict: what they found, which are pending, and which were given up."""

    result: FollowUpResult = field(default_factory=FollowUpResult)
    awaited: FollowUpRequest = field(default_factory=FollowUpRequest)  # asked for, and not yet answered
    given_up: FollowUpRequest = field(default_factory=FollowUpRequest)


@dataclass(frozen=True)
class CommentContext:
    """Everything that is needed to write an issue's comment and choose its labels."""

    source: str
    verdict: Verdict | None
    job: LatestJob | None
    accepted_commands: Sequence[AcceptedCommand]
    command_state: CommandState
    has_commented: bool
    following: FollowUpState
    public_name: str | None  # the same as `source`, or None if the repository is private

    @property
    def is_running(self) -> bool:
        return self.job is not None and self.job.state in ("queued", "running")

    @property
    def shown_verdict(self) -> Verdict | None:
        """Return the verdict to show. Hide 'needs a script' if a newer job has a script and isn't done."""
        verdict, job = self.verdict, self.job
        needs_script = verdict and verdict.findings.status == "needs-repro"
        return None if needs_script and job and job.state != "done" and job.has_script else verdict

    @property
    def asks_for_help(self) -> bool:
        return bool(self.accepted_commands) and self.accepted_commands[-1].command.verb == "help"

    @property
    def has_anything_to_say(self) -> bool:
        return bool(self.job or self.accepted_commands)

    @property
    def deserves_new_comment(self) -> bool:
        """Return whether to post a comment if the issue has none.

        A new comment notifies everyone, so it waits until a verdict is current or no job is running. `/triage
        help` gets one at once, and a muted issue gets none otherwise.
        """
        if self.asks_for_help:
            return True
        if self.command_state.muted or (self.command_state.retracted and self.has_commented):
            return False
        is_current = self.verdict is not None and self.verdict.text_state == "current"
        return is_current or not self.is_running

    def labels(self, names: Mapping[str, str]) -> list[str]:
        """Return the labels that the issue should have. `names` maps each label's key to its name."""
        if self.verdict is None:
            return []
        if self.job and self.job.state != "done":
            names = {fact: name for fact, name in names.items() if fact not in self.job.answered_facts}
        return list(dict.fromkeys(labels_for(self.verdict.report, self.verdict.findings, names)))
