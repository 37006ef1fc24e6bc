"""What deliveries, jobs and publications share: being due, being taken, and being put off."""

from typing import TypeVar

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from bot.store.tables import Work, after, now

W = TypeVar("W", bound=Work)

LONGEST_WAIT_SECONDS = 3600  # GitHub's rate limits are by the hour


def due_ids(session: Session, table: type[Work], *conditions: ColumnElement[bool]) -> list[int]:
    query = select(table.id).where(table.due_at <= now(), *conditions).order_by(table.due_at)
    return list(session.scalars(query))


def change(
    session: Session, table: type[W], row_id: int, *conditions: ColumnElement[bool], **values: object
) -> W | None:
    """The changed row, locked until the transaction ends; or None, if the conditions didn't hold."""
    return session.scalar(
        update(table).where(table.id == row_id, *conditions).values(values).returning(table)
    )


def take(session: Session, table: type[W], row_id: int, lease_seconds: float) -> W | None:
    """Of all who try to take a due row, one gets it."""
    return change(
        session, table, row_id, table.due_at <= now(), attempt=table.attempt + 1, due_at=after(lease_seconds)
    )


def change_if_held(session: Session, taken: W, **values: object) -> W | None:
    table = type(taken)
    return change(session, table, taken.id, table.attempt == taken.attempt, **values)


def backoff(first_seconds: float, failures: int) -> float:
    return min(first_seconds * 2.0 ** min(failures - 1, 32), LONGEST_WAIT_SECONDS)
