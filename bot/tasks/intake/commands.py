"""Hearing a comment's commands: which are new, whether their writer may, and what they are owed."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

from bot.commands.command import Command, ParseMistake, RunCommand
from bot.commands.parser import parse_comment
from bot.commands.state import apply_commands
from bot.commands.table import starts_job
from bot.github.events import EventComment
from bot.store.columns import now
from bot.store.commands import Notice, accepted_commands_in, mistake_key, notices_today, reaction_to
from bot.store.queue import has_used_quota
from bot.store.tables import CommandRow
from bot.tasks.intake.context import EventContext
from bot.writing.app_comment import mistake_reply, refusal_reply

STOPS = ("mute", "retract")
CHECK_IS_FOR_PULL_REQUESTS = ParseMistake(problem="`check` is for pull requests", nearest="run")
# Or a stranger could spend the writes that GitHub allows us.
MOST_NOTICES_A_DAY = 20


@dataclass(frozen=True)
class CommandAuthorizer:
    rows: list[CommandRow] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


def authorize_commands(incoming: EventContext) -> CommandAuthorizer:
    comment, event = incoming.written, incoming.event
    said = _new_commands(incoming)
    if comment is None or not said:
        return CommandAuthorizer()
    # Whoever edits a comment answers for what the edit adds.
    writer = str(event.sender.login if event.sender and event.action == "edited" else comment.author)
    by_maintainer = incoming.is_maintainer(writer)
    commands = {digest: parsed for digest, parsed in said.items() if not isinstance(parsed, ParseMistake)}
    refusals = {} if by_maintainer else _refusals(incoming, writer, commands)
    allowed = {digest: command for digest, command in commands.items() if digest not in refusals}
    rows = [
        CommandRow(
            issue_id=incoming.issue.id,
            comment_id=comment.id,
            digest=digest,
            written_at=comment.updated_at or now(),
            author=writer,
            by_maintainer=by_maintainer,
            command=allowed[digest].model_dump(mode="json") if digest in allowed else None,
        )
        for digest in said
    ]

    typos = {digest: parsed for digest, parsed in said.items() if isinstance(parsed, ParseMistake)}
    reaction = "+1" if allowed else "-1" if refusals else "confused"
    notices = [reaction_to(comment.id, reaction, writer)]
    if typos:
        key = mistake_key(comment.id, next(iter(typos)))
        notices.append(Notice(key, mistake_reply(writer, list(typos.values())), writer))
    for reason in dict.fromkeys(refusals.values()):  # the key makes it once for each person
        notices.append(Notice(f"{reason} {_digest(writer)[:16]}", refusal_reply(writer, reason), writer))
    return CommandAuthorizer(
        rows, notices if by_maintainer or allowed or _may_be_answered(incoming, writer) else []
    )


def missed_commands(incoming: EventContext) -> list[CommandRow]:
    """Maintainers' `mute` and `retract` that are in the thread but not on record, and what has lifted them.

    Their events were lost, or came before a backup's restore, a transfer or an erasure.
    """
    is_new_to_us = not incoming.issue.taken_up_at and (incoming.is_opening or _new_commands(incoming))
    if not (incoming.is_rereading or is_new_to_us):
        return []
    rows: list[CommandRow] = []
    for comment, digest, command in unheard_commands(incoming.comments, incoming.earlier_commands):
        matters = command.verb in STOPS or (rows and starts_job(command))
        is_this_events = incoming.written and incoming.written.id == comment.id
        if matters and not is_this_events and incoming.is_maintainer(str(comment.author)):
            row = CommandRow(
                issue_id=incoming.issue.id,
                comment_id=comment.id,
                digest=digest,
                written_at=comment.updated_at or now(),
                author=comment.author,
                by_maintainer=True,
                command=command.model_dump(mode="json"),
            )
            rows.append(row)
    return rows


def unheard_commands(
    comments: Iterable[EventComment], earlier: Iterable[CommandRow]
) -> list[tuple[EventComment, str, Command]]:
    heard = {(row.comment_id, row.digest) for row in earlier}
    return [
        (comment, digest, command)
        for comment in comments
        if comment.author and not comment.is_by_bot
        for digest, command in commands_by_digest(comment.body or "").items()
        if isinstance(command, Command) and (comment.id, digest) not in heard
    ]


def _new_commands(incoming: EventContext) -> dict[str, Command | ParseMistake]:
    comment = incoming.written
    if comment is None:
        return {}
    heard = {row.digest for row in incoming.earlier_commands if row.comment_id == comment.id}
    before = commands_by_digest(incoming.event.former_body or "")
    said = commands_by_digest(comment.body or "")
    return {digest: parsed for digest, parsed in said.items() if digest not in heard and digest not in before}


def commands_by_digest(body: str) -> dict[str, Command | ParseMistake]:
    said = (CHECK_IS_FOR_PULL_REQUESTS if each.verb == "check" else each for each in parse_comment(body))
    return {_digest(parsed.model_dump_json(exclude_defaults=True) + parsed.verb): parsed for parsed in said}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _refusals(incoming: EventContext, writer: str, commands: dict[str, Command]) -> dict[str, str]:
    is_author = writer.lower() == (incoming.issue.author or "").lower()
    reasons = {
        digest: _against_author(incoming) if is_author and isinstance(command, RunCommand) else "role"
        for digest, command in commands.items()
    }
    return {digest: reason for digest, reason in reasons.items() if reason}


def _against_author(incoming: EventContext) -> str | None:
    issue, command_state = incoming.issue, apply_commands(accepted_commands_in(incoming.earlier_commands))
    if command_state.muted or command_state.retracted:
        return "retracted" if command_state.retracted else "role"
    with incoming.context.database() as session:
        if has_used_quota(session, str(issue.author), incoming.context.settings):
            return "quota"
    return None if command_state.report(incoming.report).is_compile else "off-topic"


def _may_be_answered(incoming: EventContext, writer: str) -> bool:
    with incoming.context.database() as session:
        return not incoming.issue.muted and notices_today(session, writer) < MOST_NOTICES_A_DAY
