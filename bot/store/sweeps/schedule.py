"""When a sweep is due and when it is over, and what it checks.

The record of watched tests: which repositories have some, and what has been filed for them.
"""

from collections.abc import Sequence
from datetime import datetime, time, timedelta
from typing import Any

from sqlalchemy import ColumnElement, Row, Select, delete, exists, or_, select, true, update
from sqlalchemy.orm import Session, aliased

from bot.policy.sweeps import belongs_to, joined
from bot.repository_config import RepositoryConfig
from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.database import Database
from bot.store.jobs import verdict_job
from bot.store.marks import SWEPT, read_mark, set_mark
from bot.store.repositories import has_watch_list, is_served
from bot.store.runners import live_runners
from bot.store.tables import (
    ChangeRow,
    CheckRow,
    IssueRow,
    JobRow,
    MarkRow,
    RegressionRow,
    RepositoryRow,
    SweepRow,
)
from bot.store.work import BATCH, insert
from bot.writing.regression import regression_title, what_moved
from workers.environments.packages import requirements_of
from workers.schema.sweep import Regression
from workers.schema.triage import Cell, Device, Findings, Matrix
from workers.sweep.suites import probes


def watched_repositories(settings: ServerSettings) -> Select[int]:
    is_usable = RepositoryRow.missing_since.is_(None) & RepositoryRow.config_mistake.is_(None)
    return select(RepositoryRow.id).where(has_watch_list(), is_served(settings), is_usable)


def filed_regressions(session: Session, repository_id: int | None) -> list[tuple[RegressionRow, Regression]]:
    """Return those of a repository, or with None the probes'. Each has the latest findings of its issue."""
    rows = select(RegressionRow, ChangeRow.issue_id).outerjoin(ChangeRow)
    filed = []
    for row, issue_id in session.execute(rows.where(RegressionRow.repository_id == repository_id)).all():
        regression = Regression.model_validate(row.regression)
        if verdict := issue_id and verdict_job(session, issue_id):
            regression = regression.model_copy(update={"findings": Findings.model_validate(verdict.findings)})
        filed.append((row, regression))
    return filed


def note_regression(
    session: Session, sweep_id: int, check: CheckRow, found: Regression, tracker: str
) -> None:
    """Add its tests to the issue that has their cause, or else note that an issue is owed in `tracker`."""
    for row, filed in filed_regressions(session, check.repository_id):
        if belongs_to(found, filed):
            both = joined(Regression.model_validate(row.regression), found)
            row.regression = both.model_dump(mode="json")
            if row.change_id:
                session.get_one(ChangeRow, row.change_id).summary = regression_title(both)
            return
    package, version = what_moved(found)
    change = ChangeRow(
        sweep_id=sweep_id,
        kind="regression",
        package=package,
        version=version,
        summary=regression_title(found),
    )
    session.add(change)
    session.flush()
    # It comes due when the sweep ends, and all its tests are known.
    session.add(
        RegressionRow(
            change_id=change.id,
            repository=tracker,
            repository_id=check.repository_id,
            regression=found.model_dump(mode="json"),
        )
    )


def forget_watched_tests(session: Session, which: ColumnElement[bool]) -> None:
    """Delete all that came from the code of these repositories."""
    ids = select(RepositoryRow.id).where(which)
    theirs = RegressionRow.repository_id.in_(ids)
    session.execute(delete(ChangeRow).where(ChangeRow.id.in_(select(RegressionRow.change_id).where(theirs))))
    session.execute(delete(RegressionRow).where(theirs))
    session.execute(delete(CheckRow).where(CheckRow.repository_id.in_(ids)))


def is_of_a_test() -> ColumnElement[bool]:
    test: ColumnElement[str] = JobRow.findings["test"]["id"].as_string()
    return test.is_not(None)


def standing_repros(settings: ServerSettings | None) -> Select[int]:
    """The jobs' ids. An issue that is being triaged again is about to get the new versions anyway."""
    later = aliased(JobRow)
    superseded = select(later.id).where(
        later.issue_id == JobRow.issue_id,
        later.id > JobRow.id,
        later.follows.is_(None),
        later.state.in_(["queued", "running", "done"]),
    )
    # This is `has_a_repro` of the schema, in SQL.
    is_a_failing_test = is_of_a_test() & JobRow.findings["reproducer"].as_string().is_not(None)
    has_a_repro = (JobRow.status == "reproduced") | (
        (JobRow.status == "not-a-compile-bug") & is_a_failing_test
    )
    return (
        select(JobRow.id)
        .join(IssueRow)
        .join(RepositoryRow)
        .where(has_a_repro, ~JobRow.retracted, ~superseded.exists())
        .where(is_served(settings) if settings else true())
        .where(~IssueRow.muted, ~IssueRow.retracted, IssueRow.state != "gone")
        .where(
            JobRow.text_state != "removed",
            IssueRow.missing_since.is_(None),
            RepositoryRow.missing_since.is_(None),
        )
    )


def wanted_checks(matrix: Matrix, settings: ServerSettings) -> ColumnElement[bool]:
    return or_(
        CheckRow.job_id.in_(standing_repros(settings)),
        CheckRow.repository_id.in_(watched_repositories(settings)),
        CheckRow.probe.in_(_probes(matrix, settings)),
    )


def enrol(database: Database, matrix: Matrix, settings: ServerSettings) -> None:
    """Gives each repro its row. In batches, so that no webhook waits long for the lock."""
    enrolled = select(CheckRow.job_id).where(CheckRow.job_id.is_not(None))
    with database() as session:
        job_ids = session.scalars(standing_repros(settings).where(JobRow.id.not_in(enrolled))).all()
    for start in range(0, len(job_ids), BATCH):
        with database.begin() as session:
            _enrol_verdicts(session, job_ids[start : start + BATCH])
    with database.begin() as session:
        for name, script in _probes(matrix, settings).items():
            environment = " ".join(["probes", *requirements_of(script).libraries])
            _enrol_watch(session, {"probe": name}, matrix.device, environment)
        watched = select(RepositoryRow).where(RepositoryRow.id.in_(watched_repositories(settings)))
        for row in session.scalars(watched).all():
            device = RepositoryConfig.model_validate(row.config).matrix(matrix).device
            _enrol_watch(session, {"repository_id": row.id}, device, f"repository {row.id}")


def _enrol_watch(session: Session, key: dict[str, object], device: Device, environment: str) -> None:
    values = {"device": device, "environment": environment}
    new = insert(session, CheckRow).values(checked_at=now(), **key, **values)
    session.execute(new.on_conflict_do_update(index_elements=list(key), set_=values))


def _probes(matrix: Matrix, settings: ServerSettings) -> dict[str, str]:
    """They take hours, which are spent only if there is somewhere to file what they find."""
    return probes(matrix.device) if settings.sweep_tracker else {}


def steady_baselines(session: Session, jobs: ColumnElement[bool]) -> list[tuple[Row[*tuple[Any, ...]], Cell]]:
    """Each job's id, issue and end, with the cell in which it failed."""
    parts = [JobRow.findings[key].label(key) for key in ("baseline", "failure_rate", "measurement")]
    query = select(JobRow.id, JobRow.issue_id, JobRow.finished_at, *parts).where(jobs).order_by(JobRow.id)
    # Where repeats disagree, or a cost was measured on another day, a pass proves nothing.
    return [
        (job, Cell.model_validate(job.baseline))
        for job in session.execute(query)
        if job.baseline and not (job.failure_rate or job.measurement)
    ]


def _enrol_verdicts(session: Session, job_ids: Sequence[int]) -> None:
    for job, cell in steady_baselines(session, JobRow.id.in_(job_ids)):
        values: dict[str, object] = {
            "job_id": job.id,
            "device": cell.device,
            "environment": _environment(cell),
            "checked_at": job.finished_at,
            "trials": {},
        }
        new = insert(session, CheckRow).values(issue_id=job.issue_id, **values)
        is_free = CheckRow.state.in_(["idle", "failed"])
        session.execute(new.on_conflict_do_update(index_elements=["issue_id"], set_=values, where=is_free))


def _environment(cell: Cell) -> str:
    """Alike for repros that meet a new torch in the same environment."""
    libraries = (f"{name}={version}" for name, version in sorted(cell.packages.items()) if name != "torch")
    return " ".join([cell.python, *libraries, *cell.companions])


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
