"""Beginning a sweep, and knowing when one is owed and when it is over."""

from datetime import datetime, time, timedelta

from sqlalchemy import exists, select, update
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.marks import SWEPT, read_mark, set_mark
from bot.store.runners import live_runners
from bot.store.sweeps.enrolling import wanted_checks
from bot.store.tables import CheckRow, MarkRow, SweepRow
from bot.store.work import insert
from workers.schema.triage import Matrix


def running_sweep(session: Session) -> SweepRow | None:
    return session.scalar(select(SweepRow).filter_by(running=True))


def is_sweep_owed(session: Session, hour: time | None) -> bool:
    """Whether one is under way or due. A new bot's first is at the next set hour."""
    if read_mark(session, SWEPT) is None:
        session.execute(insert(session, MarkRow).values(name=SWEPT, at=now()).on_conflict_do_nothing())
    return running_sweep(session) is not None or is_night_missing(session, hour)


def is_night_missing(session: Session, hour: time | None) -> bool:
    """Whether no sweep has begun since the set hour last came, however long ago that was."""
    last = read_mark(session, SWEPT)
    return bool(hour is not None and last and last < _last_time_it_was(hour))


def begin_sweep(
    session: Session, matrix: Matrix, settings: ServerSettings, *, nightly: bool
) -> SweepRow | None:
    """None if another is running, or another clock was quicker."""
    values = {
        "nightly": nightly,
        "matrix": matrix.model_dump(),
        "deadline": after(settings.sweep_minutes * 60),
    }
    new = insert(session, SweepRow).values(values).on_conflict_do_nothing(index_elements=["running"])
    sweep: SweepRow | None = session.scalar(new.returning(SweepRow))
    if sweep is None:
        return None
    # Asked again now that we hold the place: the other clock's sweep may have come and gone.
    if nightly and not is_night_missing(session, settings.sweep_hour):
        session.delete(sweep)
        return None
    set_mark(session, SWEPT, now())
    session.execute(update(CheckRow).filter_by(state="failed").values(state="idle"))
    queue = (
        update(CheckRow).where(wanted_checks(matrix, settings)).values(state="queued", failures=0, note=None)
    )
    sweep.repros = len(session.scalars(queue.returning(CheckRow.id)).all())
    return sweep


def is_over(session: Session, sweep: SweepRow, settings: ServerSettings) -> bool:
    """It doesn't wait for a second device that has no runner."""
    devices = {sweep.matrix["device"], *(runner.device for runner in live_runners(session, settings))}
    owed = (CheckRow.state == "running") | ((CheckRow.state == "queued") & CheckRow.device.in_(devices))
    return sweep.deadline <= now() or not session.scalar(select(exists().where(owed)))


def drop_unfinished_checks(session: Session) -> None:
    """They keep their trials and their `checked_at`, and so go first next time."""
    unfinished = update(CheckRow).where(CheckRow.state.in_(["queued", "running"]))
    session.execute(unfinished.values(state="idle", due_at=None))


def _last_time_it_was(hour: time) -> datetime:
    moment = now()
    today = datetime.combine(moment.date(), hour, moment.tzinfo)
    return today if today <= moment else today - timedelta(days=1)
