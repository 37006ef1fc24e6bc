"""Finds what people have edited or deleted on an issue, and which of our copies it was in."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from sqlalchemy import select

from bot.commands.command import own_text, without_script
from bot.commands.table import load_command
from bot.github.events import EventComment
from bot.policy.commands import commands_by_digest
from bot.policy.text import current_text, digests_of
from bot.reading.report import Report
from bot.store.commands import accepted_commands_in
from bot.store.tables import CommandRow, JobRow
from bot.tasks.intake.context import EventContext
from bot.writing.comment_context import TextState
from workers.schema.triage import Job


@dataclass(frozen=True)
class EditReview:
    is_done: bool = False  # every comment was compared with its digest
    stripped_commands: list[CommandRow] = field(
        default_factory=list
    )  # without their scripts, and not yet stored so
    stale_typos: list[CommandRow] = field(default_factory=list)  # which our replies quote
    text_states: dict[int, TextState] = field(default_factory=dict)  # by job, where it is a new one
    interrupted: JobRow | None = None  # it waits or runs on text that is gone

    @property
    def removes_text(self) -> bool:
        return bool(self.stripped_commands or self.stale_typos or "removed" in self.text_states.values())


def review_edits(incoming: EventContext, new_commands: Sequence[CommandRow]) -> EditReview:
    issue, commands = incoming.issue, [*incoming.earlier_commands, *new_commands]
    may_differ = incoming.is_edit or incoming.is_rereading or any(map(_quotes, new_commands))
    if not (may_differ and (issue.taken_up_at or any(map(_quotes, commands)))):
        return EditReview()
    known, current = issue.comment_digests, digests_of(incoming.comments)
    edited = {int(key) for key, digest in (known or {}).items() if current.get(key) != digest}
    if incoming.edited_comment:
        edited.add(incoming.edited_comment.id)
    # A new command's event may be late, and its comment edited since.
    suspects = [row for row in commands if row.comment_id in edited or row in new_commands]
    if known is None:
        suspects += [row for row in commands if str(row.comment_id) not in current and row not in suspects]
    stale = _no_longer_written([row for row in suspects if _quotes(row)], incoming.comments)
    stripped = [row for row in stale if row.command]
    for row in stripped:
        row.command = without_script(load_command(row.command)).model_dump(mode="json")
    states, interrupted = _review_jobs(
        incoming, commands, is_edited=bool(edited or stripped or incoming.is_edit)
    )
    return EditReview(True, stripped, [row for row in stale if not row.command], states, interrupted)


def _quotes(row: CommandRow) -> bool:
    return row.command is None or own_text(load_command(row.command)) is not None


def _no_longer_written(rows: Sequence[CommandRow], comments: Sequence[EventComment]) -> list[CommandRow]:
    bodies = {comment.id: comment.body or "" for comment in comments}
    return [row for row in rows if row.digest not in commands_by_digest(bodies.get(row.comment_id, ""))]


def _review_jobs(
    incoming: EventContext, commands: Sequence[CommandRow], *, is_edited: bool
) -> tuple[dict[int, TextState], JobRow | None]:
    is_first_review = incoming.issue.comment_digests is None
    # A probe's regression has a job that was not read from its issue.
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
    return states, next((row for row in rows if row.is_active and states.get(row.id) == "removed"), None)
