"""Updates an issue's record from its new commands and edits, and decides what should run.

The steps `read` and `post` both work this out from GitHub, so `post` doesn't have to trust any file.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property

from bot.action.record import IssueRecord, RecordedCommand, RecordedJob, RecordedVerdict, digest_of
from bot.action.tracker import Discussion, Tracker
from bot.action.workflow import WorkflowEvent
from bot.commands.command import Command, is_follow_up, own_text, without_script
from bot.commands.state import AcceptedCommand, CommandState, apply_commands, requested_follow_ups
from bot.commands.table import load_command, starts_job
from bot.github.events import EventComment
from bot.policy.commands import (
    MISTAKE,
    MOST_NOTICES_A_DAY,
    Notice,
    added_commands,
    allowed_among,
    commands_by_digest,
    notices_for,
    plan_with_commands,
    reaction_to,
    refusal_of_author,
    refusals_of,
    runs_unasked,
)
from bot.policy.text import ISSUE, current_text, digests_of, issue_digest
from bot.reading.report import Report
from workers.schema.follow_up import FollowUpRequest
from workers.schema.triage import Findings, Job, Matrix, Project

DIGEST_LENGTH = 16  # characters of a command's digest that the record keeps
UNDER_WAY = ("waiting", "queued")


@dataclass
class CollectedCommands:
    """An issue's allowed commands, and the reactions and replies that the bot still has to post."""

    commands: list[RecordedCommand]  # the recorded commands, followed by the new ones
    notices: list[Notice] = field(default_factory=list)
    # The commands that a maintainer wrote in this event, even if another run has already recorded them.
    from_maintainer: list[Command] = field(default_factory=list)
    event_has_command: bool = False  # this event holds a command that was allowed

    def add(
        self, comment: EventComment, digest: str, command: Command, writer: str, by_maintainer: bool
    ) -> None:
        if self.has(comment, digest):
            return
        has_text = own_text(command) is not None
        recorded = RecordedCommand(
            comment_id=comment.id,
            digest=digest[:DIGEST_LENGTH],
            author=writer,
            by_maintainer=by_maintainer,
            written_at=comment.updated_at or datetime.now(UTC),
            command=(without_script(command) if has_text else command).model_dump(mode="json"),
            has_text=has_text,
        )
        self.commands.append(recorded)

    def has(self, comment: EventComment, digest: str) -> bool:
        return any(each.comment_id == comment.id and digest.startswith(each.digest) for each in self.commands)


def collect_commands(discussion: Discussion, event: WorkflowEvent, tracker: Tracker) -> CollectedCommands:
    """Add the event's allowed commands, and any that were missed earlier, to the recorded commands."""
    collected = CollectedCommands(list(discussion.stored.commands) if discussion.stored else [])
    _collect_missed(collected, discussion, event, tracker)
    comment, writer = event.written, event.actor
    if not (comment and writer and (added := added_commands(comment.body, event.former_body))):
        return collected
    by_maintainer = tracker.is_maintainer(writer)
    if by_maintainer:
        collected.from_maintainer = list(allowed_among(added, {}).values())
    state = apply_commands(accepted_commands(collected.commands, discussion))
    runs_today = sum(
        each.author == writer and _is_within_a_day(each.written_at) for each in collected.commands
    )

    def why_author_is_refused() -> str | None:
        is_over_quota = runs_today >= tracker.settings.author_quota
        return refusal_of_author(state, lambda: discussion.report, is_over_quota=is_over_quota)

    unrecorded = {digest: parsed for digest, parsed in added.items() if not collected.has(comment, digest)}
    refusals = (
        {}
        if by_maintainer
        else refusals_of(unrecorded, writer, discussion.issue.author, why_author_is_refused)
    )
    allowed = allowed_among(added, refusals)
    collected.event_has_command = bool(allowed)
    for digest, command in allowed.items():
        collected.add(comment, digest, command, writer, by_maintainer)
    replies_today = sum(_is_within_a_day(posts[0].created_at) for posts in discussion.ours.values())
    if by_maintainer or allowed or (not state.muted and replies_today < MOST_NOTICES_A_DAY):
        notices = notices_for(comment.id, writer, added, refusals)
        is_unchanged = discussion.body_of(comment.id) == comment.body  # a reply to a typo quotes it
        collected.notices += [each for each in notices if is_unchanged or not each.key.startswith(MISTAKE)]
    return collected


def _collect_missed(
    collected: CollectedCommands, discussion: Discussion, event: WorkflowEvent, tracker: Tracker
) -> None:
    """Add maintainers' commands whose own workflow run was lost, is late, or could not save the record."""
    for comment in discussion.comments:
        if not comment.author:
            continue
        commands = allowed_among(commands_by_digest(comment.body or ""), {})
        if event.written and event.written.id == comment.id:
            added = added_commands(event.written.body, event.former_body)
            commands = {digest: command for digest, command in commands.items() if digest not in added}
        missed = {
            digest: command for digest, command in commands.items() if not collected.has(comment, digest)
        }
        if missed and tracker.is_maintainer(comment.author):
            for digest, command in missed.items():
                collected.add(comment, digest, command, comment.author, True)
            collected.notices.append(reaction_to(comment.id, "+1", comment.author))


def accepted_commands(commands: list[RecordedCommand], discussion: Discussion) -> list[AcceptedCommand]:
    """Return the commands in the order they were written. An id is the position in `commands`, from 1."""
    numbered = sorted(enumerate(commands, 1), key=lambda pair: (pair[1].written_at, pair[1].comment_id))
    return [
        AcceptedCommand(_restore_command(each, discussion), each.author, each.by_maintainer, number)
        for number, each in numbered
    ]


def _restore_command(recorded: RecordedCommand, discussion: Discussion) -> Command:
    """Return a recorded command with its script, if its comment still has that, and otherwise without."""
    if recorded.has_text:
        for digest, parsed in commands_by_digest(discussion.body_of(recorded.comment_id)).items():
            if digest.startswith(recorded.digest) and isinstance(parsed, Command):
                return parsed
    return load_command(recorded.command)


def _is_within_a_day(moment: datetime | None) -> bool:
    return moment is not None and moment > datetime.now(UTC) - timedelta(days=1)


class IssueCase:
    """One issue during one workflow event: its updated record, and the decisions about what to run for it."""

    def __init__(self, discussion: Discussion, event: WorkflowEvent, tracker: Tracker) -> None:
        self.discussion, self.event, self.tracker = discussion, event, tracker
        self.record = discussion.stored.model_copy(deep=True) if discussion.stored else IssueRecord()
        recorded_count = len(self.record.commands)
        self.collected = collect_commands(discussion, event, tracker)
        self.record.commands = self.collected.commands
        self.accepted = accepted_commands(self.record.commands, discussion)
        self.command_state = apply_commands(self.accepted)
        self.new_commands = [each.command for each in self.accepted if (each.id or 0) > recorded_count]
        is_read_only = tracker.config.shadow or discussion.issue.locked
        if is_read_only and not self.collected.event_has_command:
            # We can't save the record, so an old command would look new and start a run at every event.
            self.new_commands = []
        self.has_lost_text = False  # the comment quotes something that has just been removed
        self._check_for_edits()
        if any(command.verb == "retract" for command in self.new_commands):
            self.record.verdict = None
        job = self.record.job
        if job and self.is_under_way and (self.command_state.halted or not self.planned[0].is_compile):
            job.state = "cancelled"

    @cached_property
    def planned(self) -> tuple[Report, Job | Findings]:
        """The report after the commands, and its job, or its findings if nothing needs to run."""
        project = self.tracker.config.project(self.tracker.name)
        return plan_with_commands(self.discussion.report, self.command_state, self.tracker.matrix, project)

    @cached_property
    def key(self) -> str:
        """A digest of the planned job. Edits and commands can change it, but settings can't."""
        return self._key_of(self.discussion.report)

    @property
    def awaited(self) -> FollowUpRequest:
        """The follow-ups that were asked for and have no answer. It is empty if the script is not stored."""
        verdict = self.record.verdict
        if verdict and not verdict.is_whole:
            return FollowUpRequest()
        return requested_follow_ups(self.accepted, verdict.heard if verdict else 0)

    @property
    def is_stopped(self) -> bool:
        return self.command_state.halted or self.tracker.config_mistake is not None

    @property
    def is_under_way(self) -> bool:
        """Whether the latest job is running, queued or waiting for approval."""
        return self.record.job is not None and self.record.job.state in UNDER_WAY

    def wants_triage(self) -> bool:
        """Return whether a new command, an edit, an approval or the issue's opening should start a triage."""
        job, verdict = self.record.job, self.record.verdict
        if self.command_state.halted:
            return False
        starting = [command for command in self.new_commands if starts_job(command)]
        can_follow = verdict is not None and verdict.is_whole and not self.is_under_way
        if starting and not (can_follow and all(map(is_follow_up, starting))):
            is_wanted = True
        elif job and self.is_under_way:
            is_wanted = job.key != self.key or (job.state == "waiting" and self.is_approved)
        elif self._is_approval_label():
            is_wanted = not (verdict and verdict.key == self.key and verdict.is_whole)
        else:
            is_wanted = self._starts_unasked()
        return is_wanted and self.planned[0].is_compile and not self.is_stopped

    def wants_follow_up(self) -> bool:
        is_asked = any(map(is_follow_up, [*self.new_commands, *self.collected.from_maintainer]))
        if not is_asked or self.is_under_way or self.is_stopped:
            return False
        return bool(self.record.verdict and self.awaited)

    @cached_property
    def is_approved(self) -> bool:
        """Whether the scripts that would run are ones that a maintainer wrote, or saw and allowed."""
        scripts, discussion = _scripts_digest(self.planned[1]), self.discussion
        if scripts == self.record.approved or scripts == self._digest_approved_by_event():
            return True
        author = discussion.issue.author
        if not (author and self.tracker.is_maintainer(author)):
            return False
        own = [comment for comment in discussion.comments if comment.author == author]
        return scripts == self._scripts_digest_for(discussion.read(discussion.text, own), self.accepted)

    def record_job(self, job: RecordedJob) -> None:
        """Make this the record's latest job. If its scripts are approved, record the approval too."""
        report, planned = self.planned
        job.has_script = isinstance(planned, Job) and bool(planned.snippet or planned.test)
        job.has_version = bool(report.environment.torch)
        self.record.job = job
        if isinstance(planned, Job) and self.is_approved:
            self.record.approved = _scripts_digest(planned)

    def verdict_from(self, findings: Findings) -> RecordedVerdict:
        """Return the verdict to record for these findings, with digests of the issue's current text."""
        report, planned = self.planned
        last_comment_id = max((comment.id for comment in self.discussion.comments), default=0)
        own = [each for each in self.discussion.comments if each.author == self.discussion.issue.author]
        return RecordedVerdict(
            key=self.key,
            report=report,
            job=planned if isinstance(planned, Job) else None,
            findings=findings,
            is_approved=isinstance(planned, Job) and self.is_approved,
            author_digests=digests_of(own) | {ISSUE: issue_digest(*self.discussion.text)},
            last_comment_id=last_comment_id,
            text_digest=self.discussion.digest_up_to(last_comment_id),
        )

    def _check_for_edits(self) -> None:
        """Mark the verdict if the issue's text has changed, and strip it if it quotes text that was removed.

        Reports are compared only after an edit, because a newer compile-triage may parse the same text
        differently.
        """
        verdict, discussion = self.record.verdict, self.discussion
        if verdict is None or verdict.text_state == "removed":
            return
        digest = discussion.digest_up_to(verdict.last_comment_id)
        if digest == verdict.text_digest:
            return
        verdict.text_digest = digest
        if verdict.is_abridged:  # an abridged comment quotes nothing from the issue
            verdict.text_state = "current" if verdict.key == self.key else "changed"
            return
        current = current_text(
            discussion.text, discussion.issue.author, discussion.comments, discussion.report, self.accepted
        )
        verdict.text_state = current.state_of(verdict.report, verdict.job)
        if verdict.text_state == "removed":
            self.record.verdict, self.has_lost_text = verdict.bare(), True
            if self.record.job:
                self.record.job.objection = None  # the objection may quote the removed script

    def _starts_unasked(self) -> bool:
        """Return whether opening, reopening, an edit or a comment starts a triage without a command."""
        issue, job, verdict = self.discussion.issue, self.record.job, self.record.verdict
        if issue.is_by_bot or issue.state != "open" or (verdict and not verdict.shown.awaits_author):
            return False
        is_opening = self.event.action in ("opened", "reopened") and not self.event.comment
        if job:
            is_retry = is_opening and job.state == "failed"
            return is_retry or ((is_opening or self._is_update_by_author()) and job.key != self.key)
        if not ((is_opening or self._event_changes_job()) and self.planned[0].is_compile):
            return False
        return runs_unasked(self.tracker.config.unasked, issue.author, self.tracker.is_maintainer)

    def _is_update_by_author(self) -> bool:
        if comment := self.event.comment:
            return comment.author == self.discussion.issue.author
        return self.event.action == "edited"

    def _event_changes_job(self) -> bool:
        """Return whether this edit or comment changes the planned job.

        An unanswered issue may be older than the workflow, so mere discussion must not start its triage.
        """
        event, (title, body), comments = self.event, self.discussion.text, self.discussion.comments
        if changed := event.comment:
            comments = [comment for comment in comments if comment.id != changed.id]
            if event.action != "created":
                before = changed.model_copy(update={"body": event.former_body or changed.body})
                comments = sorted([*comments, before], key=lambda comment: comment.id)
        elif event.action != "edited":
            return False
        elif event.former_title is None and event.former_body is None:  # the body was empty
            body = ""
        else:
            title = title if event.former_title is None else event.former_title
            body = body if event.former_body is None else event.former_body
        return self._key_of(self.discussion.read((title, body), comments)) != self.key

    def _is_approval_label(self) -> bool:
        event = self.event
        if not (event.action == "labeled" and event.label and event.actor):
            return False
        # Check the role too, because an issue form lets any reporter add its labels.
        is_approval = event.label.name.lower() == self.tracker.settings.approval_label.lower()
        return is_approval and self.tracker.is_maintainer(event.actor)

    def _digest_approved_by_event(self) -> str | None:
        """Return the digest of the scripts that a maintainer approves in this event, or None.

        It uses the text as it was at the event, because the author may have swapped the script since.
        """
        seen = self.event.issue
        if not (seen and (any(map(starts_job, self.collected.from_maintainer)) or self._is_approval_label())):
            return None
        moment = (self.event.comment or seen).updated_at
        comments = [
            comment
            for comment in self.discussion.comments
            if moment and comment.updated_at and comment.updated_at <= moment
        ]
        ids = {comment.id for comment in comments}
        commands = [
            each
            for each in self.accepted
            if each.by_maintainer or self.record.commands[(each.id or 0) - 1].comment_id in ids
        ]
        return self._scripts_digest_for(
            self.discussion.read((seen.title, seen.body or ""), comments), commands
        )

    def _plan_without_settings(self, read: Report, state: CommandState) -> tuple[Report, Job | Findings]:
        """Plan the job with no repository settings, so that a changed setting changes no digest."""
        return plan_with_commands(read, state, Matrix(), Project(repository=self.tracker.name))

    def _scripts_digest_for(self, read: Report, commands: list[AcceptedCommand]) -> str:
        return _scripts_digest(self._plan_without_settings(read, apply_commands(commands))[1])

    def _key_of(self, read: Report) -> str:
        report, planned = self._plan_without_settings(read, self.command_state)
        # Without a script the comment lists what the report lacks, so the report is part of the key.
        has_script = isinstance(planned, Job) and (planned.snippet or planned.test)
        parts = [planned] if has_script or not report.is_compile else [planned, report]
        return digest_of(*(each.model_dump_json(exclude_defaults=True) for each in parts))


def _scripts_digest(planned: Job | Findings) -> str:
    """Return a digest of a job's code, without the scripts of `/triage try`, which only maintainers add."""
    if isinstance(planned, Findings):
        return ""
    code = planned.test.id if planned.test else planned.snippet
    return digest_of(code, planned.variables, planned.uncomment, planned.known_failures)
