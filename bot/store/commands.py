"""An issue's commands, and the reactions and replies that they are owed."""

from collections.abc import Iterable

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from bot.commands.state import AcceptedCommand
from bot.commands.table import load_command
from bot.policy.commands import Notice
from bot.store.columns import DAY_SECONDS, after
from bot.store.tables import CommandRow, NoticeRow, PullNoticeRow
from bot.store.work import insert


def commands_of(session: Session, issue_id: int) -> list[CommandRow]:
    return list(session.scalars(select(CommandRow).filter_by(issue_id=issue_id).order_by(CommandRow.id)))


def accepted_commands_in(rows: Iterable[CommandRow]) -> list[AcceptedCommand]:
    """In the order in which they were written."""
    allowed = sorted((row for row in rows if row.command), key=lambda row: (row.written_at, row.comment_id))
    return [
        AcceptedCommand(load_command(row.command), row.author, row.by_maintainer, row.id) for row in allowed
    ]


def add_notice(session: Session, issue_id: int, notice: Notice) -> None:
    session.execute(
        insert(session, NoticeRow).values(issue_id=issue_id, **vars(notice)).on_conflict_do_nothing()
    )


def owed_notices(session: Session, issue_id: int) -> list[NoticeRow]:
    return list(
        session.scalars(select(NoticeRow).filter_by(issue_id=issue_id, owed=True).order_by(NoticeRow.id))
    )


def notices_today(session: Session, addressee: str) -> int:
    counts = (
        select(func.count()).where(table.addressee == addressee, table.created_at > after(-DAY_SECONDS))
        for table in (NoticeRow, PullNoticeRow)
    )
    return sum(session.execute(count).scalar_one() for count in counts)
