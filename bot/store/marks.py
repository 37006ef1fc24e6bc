"""Named times that all processes share, and with them the pace of our writes to GitHub."""

from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bot.settings import StoreSettings
from bot.store.columns import after, now
from bot.store.tables import MarkRow, WriteRow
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


def hold_off(session: Session, installation_id: int, seconds: float) -> None:
    set_mark(session, f"limit {installation_id}", after(seconds))


def seconds_held_off(session: Session, installation_id: int) -> float:
    until = read_mark(session, f"limit {installation_id}")
    return max(0, (until - now()).total_seconds()) if until else 0


def seconds_until_room(session: Session, installation_id: int, settings: StoreSettings) -> float:
    """Return 0 if the pace allows a write now."""
    newest_first = (
        select(WriteRow.created_at).filter_by(installation_id=installation_id).order_by(WriteRow.id.desc())
    )
    wait = 0.0
    for allowed, seconds in ((settings.writes_per_minute, 60), (settings.writes_per_hour, 3600)):
        if oldest := session.scalar(newest_first.offset(allowed - 1).limit(1)):
            wait = max(wait, seconds - (now() - oldest).total_seconds())
    return wait


def count_write(session: Session, installation_id: int, settings: StoreSettings) -> float:
    """Counts a write and gives 0, or else gives the seconds until there is room for one."""
    session.execute(delete(WriteRow).where(WriteRow.created_at < after(-3600)))
    wait = seconds_until_room(session, installation_id, settings)
    if not wait:
        session.add(WriteRow(installation_id=installation_id))
    return wait
