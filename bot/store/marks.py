"""Named times that all processes share."""

from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bot.store.columns import after, now
from bot.store.tables import MarkRow
from bot.store.work import insert

PAUSED = "paused"
RECOVERED = "recover"  # and so the proof that clock, broker and control work together
CAUGHT_UP = "caught up to"
SWEPT = "swept"  # when the last sweep began, or else the clock first ticked


def read_mark(session: Session, name: str) -> datetime | None:
    return session.scalar(select(MarkRow.at).filter_by(name=name))


def set_mark(session: Session, name: str, at: datetime) -> None:
    new = insert(session, MarkRow).values(name=name, at=at)
    session.execute(new.on_conflict_do_update(index_elements=["name"], set_={"at": at}))


def clear_mark(session: Session, name: str) -> None:
    session.execute(delete(MarkRow).filter_by(name=name))


def take_turn(session: Session, name: str, seconds: float) -> bool:
    """True for one caller in each period, however many clocks tick."""
    new = insert(session, MarkRow).values(name=name, at=now())
    turn = new.on_conflict_do_update(
        index_elements=["name"], set_={"at": now()}, where=MarkRow.at <= after(-seconds)
    )
    return session.scalar(turn.returning(MarkRow.name)) is not None


def is_paused(session: Session) -> bool:
    return read_mark(session, PAUSED) is not None
