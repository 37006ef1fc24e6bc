"""Finds what people have edited or deleted on an issue, and which of our copies it was in."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from sqlalchemy import select

from bot.commands.command import Command, RunCommand, own_text, text_of_try, without_script
from bot.commands.state import apply_commands
from bot.commands.table import load_command
from bot.github.events import EventComment
from bot.reading.report import Report
from bot.store.commands import accepted_commands_in
from bot.store.tables import CommandRow, JobRow
from bot.tasks.intake.commands import commands_by_digest
from bot.tasks.intake.context import EventContext
from bot.writing.comment_context import TextState
from workers.schema.triage import Job

OUR_WORDS = {"evidence", "known_failures"}  # of a report: they come from our own lists
LONG_WORD = re.compile(r"\w{8,}")


@dataclass(frozen=True)
class CurrentText:
    report: Report  # as a job would get it now
    texts: Sequence[str]  # the author's own, and the scripts of commands
    other_reports: Sequence[Report]

    def state_of(self, report: Report, job: Job | None) -> TextState:
        """By lines, as a password may be made of common words."""
        quoted = [*_lines(report), *(text_of_try(attempt) or "" for attempt in (job.attempts if job else []))]
        lines = {line.strip() for text in quoted for line in text.splitlines()}
        if any(line not in self._all for line in lines):
            return "removed"
        return "current" if _what_runs(report) == _what_runs(self.report) else "changed"

    def lacks_a_word_of(self, report: Report) -> bool:
        """For when no edit is known of. Another release's reader may differ, but coins no names."""
        words = set(LONG_WORD.findall(report.snippet or "")) - set(
            LONG_WORD.findall(" ".join(report.repairs))
        )
        return any(word not in self._all for word in words)

    @cached_property
    def _all(self) -> str:
        reports = [self.report, *self.other_reports]
        return "\n".join([*self.texts, *(line for report in reports for line in _lines(report))])


def _what_runs(report: Report) -> tuple[object, ...]:
    return report.snippet, report.variables, report.failure, report.environment


def _lines(report: Report) -> Iterator[str]:
    return _strings(report.model_dump(mode="json", exclude=OUR_WORDS, exclude_defaults=True))


def _strings(value: object, *, with_keys: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from [key] if with_keys else []
            yield from _strings(
                item, with_keys=key in ("variables", "packages")
            )  # those keys are the author's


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


def digests_of(comments: Iterable[EventComment]) -> dict[str, str]:
    """Of people's comments, by id."""
    return {
        str(comment.id): hashlib.sha256((comment.body or "").encode()).hexdigest()[:16]
        for comment in comments
        if not comment.is_by_bot
    }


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
    current = _current_text(incoming, commands)
    states: dict[int, TextState] = {}
    for row in rows:
        report = Report.model_validate(row.report)
        if is_edited or current.lacks_a_word_of(report):
            state = current.state_of(report, Job.model_validate(row.job) if row.job else None)
            if state != row.text_state:
                states[row.id] = state
    return states, next((row for row in rows if row.is_active and states.get(row.id) == "removed"), None)


def _current_text(incoming: EventContext, rows: Sequence[CommandRow]) -> CurrentText:
    accepted_commands = accepted_commands_in(rows)
    commands: list[Command] = [accepted.command for accepted in accepted_commands]
    # Not other people's comments: that someone has quoted a password is no reason to keep it.
    own = [comment.body or "" for comment in incoming.comments if comment.author == incoming.issue.author]
    return CurrentText(
        report=apply_commands(accepted_commands).report(incoming.report),
        texts=[*incoming.text, *own, *filter(None, map(own_text, commands))],
        other_reports=[
            incoming.report,
            *(command.own for command in commands if isinstance(command, RunCommand) and command.own),
        ],
    )
