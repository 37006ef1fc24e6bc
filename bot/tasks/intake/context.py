"""An issue's event together with what is stored about it, and the search for text that was edited out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sqlalchemy import select

from bot.commands.command import own_text, without_script
from bot.commands.table import load_command
from bot.github.events import EventComment, IssueEvent
from bot.policy.commands import commands_by_digest
from bot.policy.text import current_text, digests_of, read_thread
from bot.reading.report import Report
from bot.repository_config import RepositoryConfig
from bot.store.commands import accepted_commands_in
from bot.store.deliveries import BACKFILL
from bot.store.tables import CommandRow, DeliveryRow, IssueRow, JobRow
from bot.tasks.dispatch import Context
from bot.tasks.github_calls import open_remote, refresh_config
from bot.tasks.repository_sync import fetch_current_issue
from bot.writing.comment_context import TextState
from workers.schema.triage import Job


@dataclass
class EventContext:
    """An event and its issue's stored state. It calls GitHub lazily, because most events need no call."""

    context: Context
    delivery: DeliveryRow | None  # None where the issue is read again, with no event from GitHub
    event: IssueEvent
    issue: IssueRow
    earlier_commands: list[CommandRow]
    _maintainers: dict[str, bool] = field(default_factory=dict, init=False)

    @property
    def is_backfill(self) -> bool:
        return self.delivery is not None and self.delivery.event == BACKFILL

    @property
    def is_rereading(self) -> bool:
        return self.delivery is None

    @property
    def is_opening(self) -> bool:
        return self.is_backfill or (self.event.action == "opened" and not self.event.comment)

    @property
    def is_newest(self) -> bool:
        """Return whether the event is at least as new as the stored issue. An `opened` one must be newer."""
        shown, known = self.event.issue.updated_at, self.issue.updated_at
        if self.is_opening:
            return shown is not None and shown > known
        return shown is None or shown >= known

    @property
    def is_ambiguous(self) -> bool:
        """Return whether the event's text differs from the stored text but is dated the same second."""
        return self.event.issue.updated_at == self.issue.updated_at and self.has_new_text

    @property
    def has_new_text(self) -> bool:
        return self.text != (self.issue.title, self.issue.body)

    @property
    def edited_comment(self) -> EventComment | None:
        """Return the event's comment if it is a person's and has just been edited or deleted."""
        comment = self.event.comment
        return comment if comment and not comment.is_by_bot and self.event.action != "created" else None

    @property
    def is_edit(self) -> bool:
        return self.has_new_text or self.edited_comment is not None

    @property
    def text(self) -> tuple[str, str]:
        shown = self.event.issue
        return (shown.title, shown.body or "") if self.is_newest else (self.issue.title, self.issue.body)

    @property
    def is_open(self) -> bool:
        return self.event.issue.state == "open" if self.is_newest else self.issue.is_open

    @property
    def written(self) -> EventComment | None:
        """Return the event's comment if a person has just written or edited it."""
        comment = self.event.comment
        if comment is None or comment.user is None or self.event.action not in ("created", "edited"):
            return None
        return None if comment.is_by_bot or self.event.is_from_bot else comment

    @cached_property
    def config(self) -> RepositoryConfig:
        with open_remote(self.context, self.issue.repository) as remote:
            return refresh_config(self.context, self.issue.repository, remote)

    @cached_property
    def report(self) -> Report:
        return read_thread(
            self.text,
            self.issue.author,
            self.issue.opened_at,
            self.comments,
            is_private=self.issue.repository.private,
        )

    def is_maintainer(self, login: str) -> bool:
        if login not in self._maintainers:
            with open_remote(self.context, self.issue.repository) as remote:
                self._maintainers[login] = remote.is_maintainer(login)
        return self._maintainers[login]

    def labels_removed_before_us(self) -> set[str]:
        with open_remote(self.context, self.issue.repository) as remote:
            return remote.thread(self.issue.number).labels_that_people_removed()

    @property
    def has_read_comments(self) -> bool:
        return "comments" in vars(self)

    @cached_property
    def comments(self) -> list[EventComment]:
        """Fetch the issue's current comments from GitHub, without those of bots."""
        issue, in_event = self.issue, self.event.comment
        expected = {*map(int, issue.comment_digests or {}), *([self.written.id] if self.written else [])}
        if not (issue.has_comments or self.event.issue.comments or in_event or expected):
            return []
        if not self.is_rereading:
            # Check that the name and number still lead to this issue, or we might read another's comments.
            fetch_current_issue(self.context, issue)
        with open_remote(self.context, issue.repository) as remote:
            thread = remote.thread(issue.number)
            found = {comment.id: comment for comment in thread.comments()}
            deleted = {in_event.id} if in_event and self.event.action == "deleted" else set()
            unlisted = map(thread.comment, sorted(expected - found.keys() - deleted))
            found |= {comment.id: comment for comment in unlisted if comment}
        if in_event and in_event.id in found and _is_newer(in_event, found[in_event.id]):
            found[in_event.id] = in_event  # GitHub's answers may lag
        return [comment for comment in found.values() if not (comment.is_by_bot or comment.id in deleted)]


def _is_newer(one: EventComment, other: EventComment) -> bool:
    return bool(one.updated_at and other.updated_at and one.updated_at > other.updated_at)


@dataclass(frozen=True)
class EditReview:
    """The stored commands and jobs whose text people have since edited or deleted."""

    is_done: bool = False  # every comment was compared with its digest
    stripped_commands: list[CommandRow] = field(default_factory=list)  # their own text was removed
    stale_typos: list[CommandRow] = field(default_factory=list)  # which our replies quote
    text_states: dict[int, TextState] = field(default_factory=dict)  # the changed states, by job id
    interrupted: JobRow | None = None  # a queued or running job whose text was removed

    @property
    def removes_text(self) -> bool:
        return bool(self.stripped_commands or self.stale_typos or "removed" in self.text_states.values())


def review_edits(incoming: EventContext, new_commands: Sequence[CommandRow]) -> EditReview:
    """Compare the stored commands and jobs with the issue's current text, if that may have changed.

    It strips removed scripts from the command rows in memory, and leaves storing them to the caller.
    """
    issue, commands = incoming.issue, [*incoming.earlier_commands, *new_commands]
    may_differ = incoming.is_edit or incoming.is_rereading or any(map(_quotes_comment, new_commands))
    if not (may_differ and (issue.taken_up_at or any(map(_quotes_comment, commands)))):
        return EditReview()
    known, current = issue.comment_digests, digests_of(incoming.comments)
    edited = {int(key) for key, digest in (known or {}).items() if current.get(key) != digest}
    if incoming.edited_comment:
        edited.add(incoming.edited_comment.id)
    # A new command's event may be late, and its comment edited since.
    suspects = [row for row in commands if row.comment_id in edited or row in new_commands]
    if known is None:
        suspects += [row for row in commands if str(row.comment_id) not in current and row not in suspects]
    stale = _no_longer_written([row for row in suspects if _quotes_comment(row)], incoming.comments)
    stripped = [row for row in stale if row.command]
    for row in stripped:
        row.command = without_script(load_command(row.command)).model_dump(mode="json")
    is_edited = bool(edited or stripped or incoming.is_edit)
    states, interrupted = _review_jobs(incoming, commands, is_edited=is_edited)
    typos = [row for row in stale if not row.command]
    return EditReview(True, stripped, typos, states, interrupted)


def _quotes_comment(row: CommandRow) -> bool:
    return row.command is None or own_text(load_command(row.command)) is not None


def _no_longer_written(rows: Sequence[CommandRow], comments: Sequence[EventComment]) -> list[CommandRow]:
    bodies = {comment.id: comment.body or "" for comment in comments}
    return [row for row in rows if row.digest not in commands_by_digest(bodies.get(row.comment_id, ""))]


def _review_jobs(
    incoming: EventContext, commands: Sequence[CommandRow], *, is_edited: bool
) -> tuple[dict[int, TextState], JobRow | None]:
    is_first_review = incoming.issue.comment_digests is None
    # If the bot filed the issue for a regression, its job did not come from the issue's text.
    if not (is_edited or is_first_review) or incoming.event.issue.is_by_bot:
        return {}, None
    jobs = select(JobRow).filter_by(issue_id=incoming.issue.id, follows=None)
    with incoming.context.database() as session:
        rows = session.scalars(jobs.where(JobRow.text_state != "removed")).all()
    current = current_text(
        incoming.text,
        incoming.issue.author,
        incoming.comments,
        incoming.report,
        accepted_commands_in(commands),
    )
    states: dict[int, TextState] = {}
    for row in rows:
        report = Report.model_validate(row.report)
        if is_edited or current.lacks_a_word_of(report):
            state = current.state_of(report, Job.model_validate(row.job) if row.job else None)
            if state != row.text_state:
                states[row.id] = state
    interrupted = next((row for row in rows if row.is_active and states.get(row.id) == "removed"), None)
    return states, interrupted
