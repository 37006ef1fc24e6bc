"""Finds the commands that an issue's record doesn't have yet, and the answers that they are owed."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from bot.action.discussion import Discussion
from bot.action.record import RecordedCommand
from bot.action.tracker import Tracker
from bot.action.workflow import WorkflowEvent
from bot.commands.command import Command, own_text, without_script
from bot.commands.state import AcceptedCommand, apply_commands
from bot.commands.table import load_command
from bot.github.events import EventComment
from bot.policy.commands import (
    MISTAKE,
    MOST_NOTICES_A_DAY,
    Notice,
    added_commands,
    allowed_among,
    commands_by_digest,
    notices_for,
    reaction_to,
    refusal_of_author,
    refusals_of,
)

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
