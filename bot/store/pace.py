"""Keeping within GitHub's limits, for each installation and across all our processes."""

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.marks import read_mark, set_mark
from bot.store.tables import WriteRow


def hold_off(session: Session, installation_id: int, seconds: float) -> None:
    set_mark(session, f"limit {installation_id}", after(seconds))


def seconds_held_off(session: Session, installation_id: int) -> float:
    until = read_mark(session, f"limit {installation_id}")
    return max(0, (until - now()).total_seconds()) if until else 0


def count_write(session: Session, installation_id: int, settings: ServerSettings) -> float:
    """Counts a write and gives 0, or else gives the seconds until there is room for one."""
    session.execute(delete(WriteRow).where(WriteRow.created_at < after(-3600)))
    newest_first = (
        select(WriteRow.created_at).filter_by(installation_id=installation_id).order_by(WriteRow.id.desc())
    )
    wait = 0.0
    for allowed, seconds in ((settings.writes_per_minute, 60), (settings.writes_per_hour, 3600)):
        if oldest := session.scalar(newest_first.offset(allowed - 1).limit(1)):
            wait = max(wait, seconds - (now() - oldest).total_seconds())
    if not wait:
        session.add(WriteRow(installation_id=installation_id))
    return wait
