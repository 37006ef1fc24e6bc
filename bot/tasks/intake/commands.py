"""Finding the new slash commands on an issue, checking their writers' rights, and choosing the replies."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from bot.commands.command import Command, ParseMistake
from bot.commands.state import apply_commands
from bot.commands.table import starts_job
from bot.github.events import EventComment
from bot.policy.commands import (
    MOST_NOTICES_A_DAY,
    Notice,
    added_commands,
    allowed_among,
    commands_by_digest,
    notices_for,
    refusal_of_author,
    refusals_of,
)
from bot.store.columns import now
from bot.store.commands import accepted_commands_in, notices_today
from bot.store.leases import has_used_quota
from bot.store.tables import CommandRow
from bot.tasks.intake.context import EventContext

STOPS = ("mute", "retract")
PREFIX = re.compile(r"/\s*triage", re.IGNORECASE)  # no comment holds a command without it


@dataclass(frozen=True)
class AuthorizedCommands:
    rows: list[CommandRow] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)


def authorize_commands(incoming: EventContext) -> AuthorizedCommands:
    comment, added = incoming.written, _new_commands(incoming)
    if comment is None or not added:
        return AuthorizedCommands()
    writer = str(incoming.event.writer)
    by_maintainer = incoming.is_maintainer(writer)
    refusals = {}
    if not by_maintainer:
        refusals = refusals_of(
            added, writer, incoming.issue.author, lambda: _reason_to_refuse_author(incoming)
        )
    allowed = allowed_among(added, refusals)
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
        for digest in added
    ]
    if not (by_maintainer or allowed or _may_be_answered(incoming, writer)):
        return AuthorizedCommands(rows)
    return AuthorizedCommands(rows, notices_for(comment.id, writer, added, refusals))


def missed_commands(incoming: EventContext) -> list[CommandRow]:
    """Return new rows for maintainers' unrecorded `mute` and `retract`, and later commands that lift them.

    Their events were lost, or their rows were lost in a restore, a transfer or an erasure. It looks only when
    the issue is reread, or is untriaged and has just been opened or given a command.
    """
    is_new_to_us = not incoming.issue.taken_up_at and (incoming.is_opening or _new_commands(incoming))
    if not (incoming.is_rereading or is_new_to_us):
        return []
    rows: list[CommandRow] = []
    unrecorded = unrecorded_commands(incoming.comments, incoming.earlier_commands, incoming.is_maintainer)
    for comment, digest, command in unrecorded:
        matters = command.verb in STOPS or (rows and starts_job(command))
        is_event_comment = incoming.written and incoming.written.id == comment.id
        if matters and not is_event_comment and incoming.is_maintainer(str(comment.author)):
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


def unrecorded_commands(
    comments: Iterable[EventComment], earlier: Sequence[CommandRow], is_maintainer: Callable[[str], bool]
) -> list[tuple[EventComment, str, Command]]:
    """Return the commands of present or former maintainers that are in `comments` but not in `earlier`.

    Only their comments are parsed, or a stranger's long ones would hold up the control worker each time.
    """
    recorded = {(row.comment_id, row.digest) for row in earlier}
    maintainers = {row.author for row in earlier if row.by_maintainer}
    by_strangers = {(row.comment_id, row.author, row.written_at) for row in earlier if not row.by_maintainer}

    def is_by_maintainer(comment: EventComment) -> bool:
        if comment.author is None or comment.is_by_bot or not PREFIX.search(comment.unmasked or ""):
            return False
        if (comment.id, comment.author, comment.updated_at) in by_strangers:
            return False
        return comment.author in maintainers or is_maintainer(comment.author)

    return [
        (comment, digest, command)
        for comment in filter(is_by_maintainer, comments)
        for digest, command in commands_by_digest(comment.body or "").items()
        if isinstance(command, Command) and (comment.id, digest) not in recorded
    ]


def _new_commands(incoming: EventContext) -> dict[str, Command | ParseMistake]:
    comment = incoming.written
    if comment is None:
        return {}
    recorded = {row.digest for row in incoming.earlier_commands if row.comment_id == comment.id}
    added = added_commands(comment.body, incoming.event.former_body)
    return {digest: parsed for digest, parsed in added.items() if digest not in recorded}


def _reason_to_refuse_author(incoming: EventContext) -> str | None:
    command_state = apply_commands(accepted_commands_in(incoming.earlier_commands))
    with incoming.context.database() as session:
        is_over_quota = has_used_quota(session, str(incoming.issue.author), incoming.context.settings)
    return refusal_of_author(command_state, lambda: incoming.report, is_over_quota=is_over_quota)


def _may_be_answered(incoming: EventContext, writer: str) -> bool:
    with incoming.context.database() as session:
        return not incoming.issue.muted and notices_today(session, writer) < MOST_NOTICES_A_DAY
