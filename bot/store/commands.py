"""Storing an issue's slash commands, and the reactions and replies that answer them."""

from collections.abc import Iterable

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from bot.commands.state import AcceptedCommand, CommandState, apply_commands
from bot.commands.table import load_command
from bot.policy.commands import Notice
from bot.store.columns import DAY_SECONDS, after
from bot.store.tables import CommandRow, NoticeRow, PullNoticeRow
from bot.store.work import insert


def commands_of(session: Session, issue_id: int) -> list[CommandRow]:
    return list(session.scalars(select(CommandRow).filter_by(issue_id=issue_id).order_by(CommandRow.id)))


def accepted_commands_in(rows: Iterable[CommandRow]) -> list[AcceptedCommand]:
    """Return the commands that were allowed, in the order in which they were written."""
    allowed = sorted((row for row in rows if row.command), key=lambda row: (row.written_at, row.comment_id))
    return [
        AcceptedCommand(load_command(row.command), row.author, row.by_maintainer, row.id) for row in allowed
    ]


def command_state_of(session: Session, issue_id: int) -> CommandState:
    return apply_commands(accepted_commands_in(commands_of(session, issue_id)))


def add_notice(session: Session, issue_id: int, notice: Notice) -> None:
    new = insert(session, NoticeRow).values(issue_id=issue_id, **vars(notice))
    session.execute(new.on_conflict_do_nothing())


def owed_notices(session: Session, issue_id: int) -> list[NoticeRow]:
    owed = select(NoticeRow).filter_by(issue_id=issue_id, owed=True)
    return list(session.scalars(owed.order_by(NoticeRow.id)))


def notices_today(session: Session, addressee: str) -> int:
    """Return how many reactions and replies this person has been given in the last 24 hours."""
    counts = (
        select(func.count()).where(table.addressee == addressee, table.created_at > after(-DAY_SECONDS))
        for table in (NoticeRow, PullNoticeRow)
    )
    return sum(session.execute(count).scalar_one() for count in counts)
