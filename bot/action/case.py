"""Brings an issue's record up to date with its commands and its edits, and decides what should run.

`read` and `post` each do this from GitHub, so that `post` need not believe any file.

Finds the commands that an issue's record doesn't have yet, and the answers that they are owed.
"""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property

from bot.action.record import IssueRecord, RecordedCommand, RecordedJob, RecordedVerdict, digest_of
from bot.action.tracker import Discussion, Tracker
from bot.action.workflow import WorkflowEvent
from bot.commands.command import Command, is_follow_up, own_text, without_script
from bot.commands.state import AcceptedCommand, apply_commands, requested_follow_ups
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

DIGEST_LENGTH = 16


@dataclass
class Hearing:
    commands: list[RecordedCommand]  # those of the record, and then the new ones
    notices: list[Notice] = field(default_factory=list)
    asked: list[Command] = field(default_factory=list)  # by a maintainer, in this event, heard before or not
    is_commanded: bool = False  # this event holds a command that was allowed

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


def hear(discussion: Discussion, event: WorkflowEvent, tracker: Tracker) -> Hearing:
    hearing = Hearing(list(discussion.stored.commands) if discussion.stored else [])
    _hear_missed(hearing, discussion, event, tracker)
    comment, writer = event.written, event.actor
    if not (comment and writer and (said := added_commands(comment.body, event.former_body))):
        return hearing
    by_maintainer = tracker.is_maintainer(writer)
    if by_maintainer:
        hearing.asked = list(allowed_among(said, {}).values())
    state = apply_commands(accepted_commands(hearing.commands, discussion))
    runs_today = sum(each.author == writer and _is_recent(each.written_at) for each in hearing.commands)

    def against_author() -> str | None:
        is_over_quota = runs_today >= tracker.settings.author_quota
        return refusal_of_author(state, lambda: discussion.report, is_over_quota=is_over_quota)

    unheard = {digest: parsed for digest, parsed in said.items() if not hearing.has(comment, digest)}
    refusals = {} if by_maintainer else refusals_of(unheard, writer, discussion.issue.author, against_author)
    allowed = allowed_among(said, refusals)
    hearing.is_commanded = bool(allowed)
    for digest, command in allowed.items():
        hearing.add(comment, digest, command, writer, by_maintainer)
    replies_today = sum(_is_recent(posts[0].created_at) for posts in discussion.ours.values())
    if by_maintainer or allowed or (not state.muted and replies_today < MOST_NOTICES_A_DAY):
        notices = notices_for(comment.id, writer, said, refusals)
        is_unchanged = discussion.body_of(comment.id) == comment.body  # a reply to a typo quotes it
        hearing.notices += [each for each in notices if is_unchanged or not each.key.startswith(MISTAKE)]
    return hearing


def _hear_missed(hearing: Hearing, discussion: Discussion, event: WorkflowEvent, tracker: Tracker) -> None:
    """Hear maintainers' commands whose own workflow run was lost, is late, or had no comment to write to."""
    for comment in discussion.comments:
        if not comment.author:
            continue
        commands = allowed_among(commands_by_digest(comment.body or ""), {})
        if event.written and event.written.id == comment.id:
            added = added_commands(event.written.body, event.former_body)
            commands = {digest: command for digest, command in commands.items() if digest not in added}
        missed = {digest: command for digest, command in commands.items() if not hearing.has(comment, digest)}
        if missed and tracker.is_maintainer(comment.author):
            for digest, command in missed.items():
                hearing.add(comment, digest, command, comment.author, True)
            hearing.notices.append(reaction_to(comment.id, "+1", comment.author))


def accepted_commands(commands: list[RecordedCommand], discussion: Discussion) -> list[AcceptedCommand]:
    """Return them in the order written. Their ids count from 1, in the order heard."""
    numbered = sorted(enumerate(commands, 1), key=lambda pair: (pair[1].written_at, pair[1].comment_id))
    return [
        AcceptedCommand(_with_its_text(each, discussion), each.author, each.by_maintainer, number)
        for number, each in numbered
    ]


def _with_its_text(recorded: RecordedCommand, discussion: Discussion) -> Command:
    if recorded.has_text:
        for digest, parsed in commands_by_digest(discussion.body_of(recorded.comment_id)).items():
            if digest.startswith(recorded.digest) and isinstance(parsed, Command):
                return parsed
    return load_command(recorded.command)


def _is_recent(moment: datetime | None) -> bool:
    return moment is not None and moment > datetime.now(UTC) - timedelta(days=1)


UNDER_WAY = ("waiting", "queued")


class IssueCase:
    def __init__(self, discussion: Discussion, event: WorkflowEvent, tracker: Tracker) -> None:
        self.discussion, self.event, self.tracker = discussion, event, tracker
        self.record = discussion.stored.model_copy(deep=True) if discussion.stored else IssueRecord()
        known = len(self.record.commands)
        self.hearing = hear(discussion, event, tracker)
        self.record.commands = self.hearing.commands
        self.accepted = accepted_commands(self.record.commands, discussion)
        self.command_state = apply_commands(self.accepted)
        self.new_commands = [each.command for each in self.accepted if (each.id or 0) > known]
        if tracker.config.shadow or discussion.issue.locked:
            # Nothing is recorded here, so an old command would start a run at every event.
            self.new_commands = self.new_commands if self.hearing.is_commanded else []
        self.has_lost_text = False  # the comment quotes something that has just been removed
        self._review_text()
        if any(command.verb == "retract" for command in self.new_commands):
            self.record.verdict = None
        if (job := self.record.job) and job.state in UNDER_WAY and not self._may_go_on():
            job.state = "cancelled"

    @cached_property
    def planned(self) -> tuple[Report, Job | Findings]:
        project = self.tracker.config.project(self.tracker.name)
        return plan_with_commands(self.discussion.report, self.command_state, self.tracker.matrix, project)

    @cached_property
    def key(self) -> str:
        """Changes when the issue or its commands call for another job. Settings don't change it."""
        return self._key_of(self.discussion.report)

    @property
    def awaited(self) -> FollowUpRequest:
        """The follow-ups that have been asked for, and have no answer yet."""
        verdict = self.record.verdict
        if verdict and not verdict.is_whole:
            return FollowUpRequest()
        return requested_follow_ups(self.accepted, verdict.heard if verdict else 0)

    @property
    def is_stopped(self) -> bool:
        return self.command_state.halted or self.tracker.config_mistake is not None

    def wants_triage(self) -> bool:
        job, verdict = self.record.job, self.record.verdict
        if self.command_state.halted:
            return False
        is_under_way = job is not None and job.state in UNDER_WAY
        starting = [command for command in self.new_commands if starts_job(command)]
        can_follow = verdict is not None and verdict.is_whole and not is_under_way
        if starting and not (can_follow and all(map(is_follow_up, starting))):
            is_wanted = True
        elif job and is_under_way:
            is_wanted = job.key != self.key or (job.state == "waiting" and self.is_approved)
        elif self._is_approval_label():
            is_wanted = not (verdict and verdict.key == self.key and verdict.is_whole)
        else:
            is_wanted = self._starts_unasked()
        return is_wanted and self.planned[0].is_compile and not self.is_stopped

    def wants_follow_up(self) -> bool:
        is_asked = any(map(is_follow_up, [*self.new_commands, *self.hearing.asked]))
        is_idle = not (self.record.job and self.record.job.state in UNDER_WAY)
        return is_asked and is_idle and bool(self.record.verdict and self.awaited) and not self.is_stopped

    @cached_property
    def is_approved(self) -> bool:
        """Whether the scripts that would run are ones that a maintainer wrote, or saw and allowed."""
        scripts, discussion = _scripts_of(self.planned[1]), self.discussion
        if scripts == self.record.approved or scripts == self._scripts_just_approved():
            return True
        author = discussion.issue.author
        if not (author and self.tracker.is_maintainer(author)):
            return False
        own = [comment for comment in discussion.comments if comment.author == author]
        return scripts == self._scripts_in(discussion.read(discussion.text, own), self.accepted)

    def note_job(self, job: RecordedJob) -> None:
        report, planned = self.planned
        job.has_script = isinstance(planned, Job) and bool(planned.snippet or planned.test)
        job.has_version = bool(report.environment.torch)
        self.record.job = job
        if isinstance(planned, Job) and self.is_approved:
            self.record.approved = _scripts_of(planned)

    def verdict_from(self, findings: Findings) -> RecordedVerdict:
        """Return the verdict of the planned job, on the text as it is now."""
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

    def _may_go_on(self) -> bool:
        return not self.command_state.halted and self.planned[0].is_compile

    def _review_text(self) -> None:
        """Compare only after an edit, as another release's reader may word the same report otherwise."""
        verdict, discussion = self.record.verdict, self.discussion
        if verdict is None or verdict.text_state == "removed":
            return
        digest = discussion.digest_up_to(verdict.last_comment_id)
        if digest == verdict.text_digest:
            return
        verdict.text_digest = digest
        if verdict.is_abridged:  # it quotes nothing
            verdict.text_state = "current" if verdict.key == self.key else "changed"
            return
        current = current_text(
            discussion.text, discussion.issue.author, discussion.comments, discussion.report, self.accepted
        )
        verdict.text_state = current.state_of(verdict.report, verdict.job)
        if verdict.text_state == "removed":
            self.record.verdict, self.has_lost_text = verdict.bare(), True
            if self.record.job:
                self.record.job.objection = None  # it may quote the script

    def _starts_unasked(self) -> bool:
        issue, job, verdict = self.discussion.issue, self.record.job, self.record.verdict
        if issue.is_by_bot or issue.state != "open" or (verdict and not verdict.shown.awaits_author):
            return False
        is_opening = self.event.action in ("opened", "reopened") and not self.event.comment
        if job:
            is_retry = is_opening and job.state == "failed"
            return is_retry or ((is_opening or self._is_authors_news()) and job.key != self.key)
        if not ((is_opening or self._changes_the_job()) and self.planned[0].is_compile):
            return False
        return runs_unasked(self.tracker.config.unasked, issue.author, self.tracker.is_maintainer)

    def _is_authors_news(self) -> bool:
        if comment := self.event.comment:
            return comment.author == self.discussion.issue.author
        return self.event.action == "edited"

    def _changes_the_job(self) -> bool:
        """An issue without our comment may be older than the workflow, so only a new job starts it."""
        event, (title, body), comments = self.event, self.discussion.text, self.discussion.comments
        if told := event.comment:
            comments = [comment for comment in comments if comment.id != told.id]
            if event.action != "created":
                before = told.model_copy(update={"body": event.former_body or told.body})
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
        # An issue form adds its labels in the name of whoever fills it in.
        is_ours = event.label.name.lower() == self.tracker.settings.approval_label.lower()
        return is_ours and self.tracker.is_maintainer(event.actor)

    def _scripts_just_approved(self) -> str | None:
        """Return the digest of the scripts as they were at the event, as they may have been swapped since."""
        seen = self.event.issue
        if not (seen and (any(map(starts_job, self.hearing.asked)) or self._is_approval_label())):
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
        return self._scripts_in(self.discussion.read((seen.title, seen.body or ""), comments), commands)

    @property
    def _bare_project(self) -> Project:
        """It has none of the settings, as they must change no digest."""
        return Project(repository=self.tracker.name)

    def _scripts_in(self, read: Report, commands: list[AcceptedCommand]) -> str:
        return _scripts_of(
            plan_with_commands(read, apply_commands(commands), Matrix(), self._bare_project)[1]
        )

    def _key_of(self, read: Report) -> str:
        report, planned = plan_with_commands(read, self.command_state, Matrix(), self._bare_project)
        # Without a script, the comment tells what the report lacks, and so changes with it.
        has_script = isinstance(planned, Job) and (planned.snippet or planned.test)
        told = [planned] if has_script or not report.is_compile else [planned, report]
        return digest_of(*(each.model_dump_json(exclude_defaults=True) for each in told))


def _scripts_of(planned: Job | Findings) -> str:
    """Return a digest of the code that a job runs. Only maintainers can add the scripts of `try`."""
    if isinstance(planned, Findings):
        return ""
    code = planned.test.id if planned.test else planned.snippet
    return digest_of(code, planned.variables, planned.uncomment, planned.known_failures)
