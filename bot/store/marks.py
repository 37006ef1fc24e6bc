"""Named timestamps that all processes share, and the rate limits on our requests to GitHub."""

from datetime import datetime

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bot.settings import StoreSettings
from bot.store.columns import after, now
from bot.store.database import Database
from bot.store.tables import MarkRow, WriteRow
from bot.store.work import insert

PAUSED = "paused"
RECOVERED = "recover"  # when `recover` last ran, which proves that clock, broker and control worker work
CAUGHT_UP = "caught up to"
SWEPT = "swept"  # when the last sweep began, or else the clock first ticked


def read_mark(session: Session, name: str) -> datetime | None:
    return session.scalar(select(MarkRow.at).filter_by(name=name))


def set_mark(session: Session, name: str, at: datetime) -> None:
    new = insert(session, MarkRow).values(name=name, at=at)
    session.execute(new.on_conflict_do_update(index_elements=["name"], set_={"at": at}))


def clear_mark(session: Session, name: str) -> None:
    session.execute(delete(MarkRow).filter_by(name=name))


def claim_period(database: Database, name: str, seconds: float) -> bool:
    """Return True for only one caller every `seconds`, across all processes that use this name."""
    has_passed = MarkRow.at <= after(-seconds)
    with database.begin() as session:
        new = insert(session, MarkRow).values(name=name, at=now())
        claim = new.on_conflict_do_update(index_elements=["name"], set_={"at": now()}, where=has_passed)
        return session.scalar(claim.returning(MarkRow.name)) is not None


def is_paused(session: Session) -> bool:
    return read_mark(session, PAUSED) is not None


def set_rate_limit(session: Session, installation_id: int, seconds: float) -> None:
    set_mark(session, f"limit {installation_id}", after(seconds))


def rate_limit_wait(session: Session, installation_id: int) -> float:
    until = read_mark(session, f"limit {installation_id}")
    return max(0, (until - now()).total_seconds()) if until else 0


def write_pace_wait(session: Session, installation_id: int, settings: StoreSettings) -> float:
    """Return the seconds until our own limits on writes to GitHub allow another, or 0 if they do now."""
    newest_first = (
        select(WriteRow.created_at).filter_by(installation_id=installation_id).order_by(WriteRow.id.desc())
    )
    wait = 0.0
    for allowed, seconds in ((settings.writes_per_minute, 60), (settings.writes_per_hour, 3600)):
        if oldest := session.scalar(newest_first.offset(allowed - 1).limit(1)):
            wait = max(wait, seconds - (now() - oldest).total_seconds())
    return wait


def count_write(session: Session, installation_id: int, settings: StoreSettings) -> float:
    """Record one write to GitHub and return 0. If our limits forbid it, return the seconds to wait."""
    session.execute(delete(WriteRow).where(WriteRow.created_at < after(-3600)))
    wait = write_pace_wait(session, installation_id, settings)
    if not wait:
        session.add(WriteRow(installation_id=installation_id))
    return wait
