"""Leasing and updating rows of work, with conditional UPDATEs that are safe in a race."""

from typing import TypeVar

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import Session

from bot.store.columns import after, now
from bot.store.tables import ControlWork, Numbered, Row, Work

N = TypeVar("N", bound=Numbered)
W = TypeVar("W", bound=Work)
C = TypeVar("C", bound=ControlWork)

LONGEST_WAIT_SECONDS = 3600  # GitHub's rate limits are by the hour
BATCH = 200  # the rest of a backlog comes at the next tick


def insert(session: Session, table: type[Row]) -> postgresql.Insert | sqlite.Insert:
    """Return an INSERT in the session's dialect, which has the `on_conflict_...` methods."""
    return sqlite.insert(table) if session.get_bind().dialect.name == "sqlite" else postgresql.insert(table)


def due_ids(session: Session, table: type[Work], *conditions: ColumnElement[bool]) -> list[int]:
    due = select(table.id).where(table.due_at <= now(), *conditions)
    return list(session.scalars(due.order_by(table.due_at).limit(BATCH)))


def update_if(
    session: Session, table: type[N], row_id: int, *conditions: ColumnElement[bool], **values: object
) -> N | None:
    """Update the row if the conditions hold, and return it, now locked. Otherwise return None."""
    statement = update(table).where(table.id == row_id, *conditions).values(values).returning(table)
    return session.scalar(statement.execution_options(synchronize_session=False, populate_existing=True))


def acquire(
    session: Session, table: type[C], row_id: int, lease_seconds: float, *conditions: ColumnElement[bool]
) -> C | None:
    """Lease a due row and return it. Return None if it is not due, as when another task was quicker."""
    return update_if(
        session,
        table,
        row_id,
        table.due_at <= now(),
        *conditions,
        attempt=table.attempt + 1,
        unfinished=table.unfinished + 1,
        due_at=after(lease_seconds),
    )


def update_if_held(
    session: Session, taken: W, *conditions: ColumnElement[bool], **values: object
) -> W | None:
    """Like `update_if`, but update the row only if nobody has leased it since `taken` was read."""
    table = type(taken)
    return update_if(session, table, taken.id, table.attempt == taken.attempt, *conditions, **values)


def backoff(first_seconds: float, failures: int) -> float:
    return min(first_seconds * 2.0 ** min(failures - 1, 32), LONGEST_WAIT_SECONDS)
