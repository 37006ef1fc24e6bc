"""Deciding when a sweep begins and ends and what it checks, and tracking watched tests' regressions."""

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
    ACTIVE,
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
from bot.writing.regression import blamed_version, regression_title
from workers.environments.packages import requirements_of
from workers.schema.sweep import Regression
from workers.schema.triage import Cell, Device, Findings, Matrix
from workers.sweep.suites import probes


def running_sweep(session: Session) -> SweepRow | None:
    return session.scalar(select(SweepRow).filter_by(running=True))


def is_sweep_running_or_due(session: Session, hour: time | None) -> bool:
    """Return whether a sweep is running or due.

    The first call ever stores the time, so that a new bot's first sweep is due when `hour` next comes.
    """
    if read_mark(session, SWEPT) is None:
        session.execute(insert(session, MarkRow).values(name=SWEPT, at=now()).on_conflict_do_nothing())
    return running_sweep(session) is not None or is_nightly_due(session, hour)


def is_nightly_due(session: Session, hour: time | None) -> bool:
    """Return whether no sweep has begun since the clock last passed `hour`."""
    last = read_mark(session, SWEPT)
    return bool(hour is not None and last and last < _last_time_it_was(hour))


def begin_sweep(
    session: Session, matrix: Matrix, settings: ServerSettings, *, nightly: bool
) -> SweepRow | None:
    """Start a sweep and queue its checks. Return None if one is running, or another process was quicker."""
    values = {
        "nightly": nightly,
        "matrix": matrix.model_dump(),
        "deadline": after(settings.sweep_minutes * 60),
    }
    new = insert(session, SweepRow).values(values).on_conflict_do_nothing(index_elements=["running"])
    sweep: SweepRow | None = session.scalar(new.returning(SweepRow))
    if sweep is None:
        return None
    # Check again now that no other can start: another process's sweep may have begun and ended meanwhile.
    if nightly and not is_nightly_due(session, settings.sweep_hour):
        session.delete(sweep)
        return None
    set_mark(session, SWEPT, now())
    session.execute(update(CheckRow).filter_by(state="failed").values(state="idle"))
    wanted = update(CheckRow).where(wanted_checks(matrix, settings))
    queue = wanted.values(state="queued", failures=0, note=None)
    sweep.repros = len(session.scalars(queue.returning(CheckRow.id)).all())
    return sweep


def is_over(session: Session, sweep: SweepRow, settings: ServerSettings) -> bool:
    """Return whether the sweep is past its deadline or has no checks left.

    A queued check doesn't count if its device is not the sweep's and has no live runner.
    """
    devices = {sweep.matrix["device"], *(runner.device for runner in live_runners(session, settings))}
    owed = (CheckRow.state == "running") | ((CheckRow.state == "queued") & CheckRow.device.in_(devices))
    return sweep.deadline <= now() or not session.scalar(select(exists().where(owed)))


def drop_unfinished_checks(session: Session) -> None:
    """Set queued and running checks back to idle. They keep their trials, and go first in the next sweep."""
    unfinished = update(CheckRow).where(CheckRow.state.in_(ACTIVE))
    session.execute(unfinished.values(state="idle", due_at=None))


def _last_time_it_was(hour: time) -> datetime:
    moment = now()
    today = datetime.combine(moment.date(), hour, moment.tzinfo)
    return today if today <= moment else today - timedelta(days=1)


def watched_repositories(settings: ServerSettings) -> Select[int]:
    is_usable = RepositoryRow.missing_since.is_(None) & RepositoryRow.config_mistake.is_(None)
    return select(RepositoryRow.id).where(has_watch_list(), is_served(settings), is_usable)


def is_of_a_test() -> ColumnElement[bool]:
    test: ColumnElement[str] = JobRow.findings["test"]["id"].as_string()
    return test.is_not(None)


def current_repro_jobs(settings: ServerSettings | None) -> Select[int]:
    """Select the ids of the jobs whose repros a sweep runs: current verdicts that have a failing script.

    An issue that is being triaged again is left out, because that job tries the new versions anyway.
    """
    later = aliased(JobRow)
    superseded = select(later.id).where(
        later.issue_id == JobRow.issue_id,
        later.id > JobRow.id,
        later.follows.is_(None),
        later.state.in_(["queued", "running", "done"]),
    )
    # This is `has_a_repro` of the schema, in SQL.
    is_a_failing_test = is_of_a_test() & JobRow.findings["reproducer"].as_string().is_not(None)
    fails_in_eager = (JobRow.status == "not-a-compile-bug") & is_a_failing_test
    has_a_repro = (JobRow.status == "reproduced") | fails_in_eager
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
        CheckRow.job_id.in_(current_repro_jobs(settings)),
        CheckRow.repository_id.in_(watched_repositories(settings)),
        CheckRow.probe.in_(_probes(matrix, settings)),
    )


def create_checks(database: Database, matrix: Matrix, settings: ServerSettings) -> None:
    """Create or update the check of each reliable repro, probe and watch list, without queueing any."""
    has_check = select(CheckRow.job_id).where(CheckRow.job_id.is_not(None))
    with database() as session:
        job_ids = session.scalars(current_repro_jobs(settings).where(JobRow.id.not_in(has_check))).all()
    for start in range(0, len(job_ids), BATCH):
        with database.begin() as session:
            _create_issue_checks(session, job_ids[start : start + BATCH])
    with database.begin() as session:
        for name, script in _probes(matrix, settings).items():
            environment = " ".join(["probes", *requirements_of(script).libraries])
            _create_watch_check(session, {"probe": name}, matrix.device, environment)
        watched = select(RepositoryRow).where(RepositoryRow.id.in_(watched_repositories(settings)))
        for row in session.scalars(watched).all():
            device = RepositoryConfig.model_validate(row.config).matrix(matrix).device
            _create_watch_check(session, {"repository_id": row.id}, device, f"repository {row.id}")


def _create_watch_check(session: Session, key: dict[str, object], device: Device, environment: str) -> None:
    values = {"device": device, "environment": environment}
    new = insert(session, CheckRow).values(checked_at=now(), **key, **values)
    session.execute(new.on_conflict_do_update(index_elements=list(key), set_=values))


def _probes(matrix: Matrix, settings: ServerSettings) -> dict[str, str]:
    """Return our probe scripts by name. They take hours, so return none if no tracker is set for results."""
    return probes(matrix.device) if settings.sweep_tracker else {}


def reliable_baselines(
    session: Session, jobs: ColumnElement[bool]
) -> list[tuple[Row[*tuple[Any, ...]], Cell]]:
    """Return each of these jobs as a row (id, issue_id, finished_at), with the cell that it fails in.

    Flaky failures and measured costs are left out, because one pass proves nothing for them.
    """
    parts = [JobRow.findings[key].label(key) for key in ("baseline", "failure_rate", "measurement")]
    query = select(JobRow.id, JobRow.issue_id, JobRow.finished_at, *parts).where(jobs).order_by(JobRow.id)
    # Leave out flaky failures and measured costs, for which one pass proves nothing.
    return [
        (job, Cell.model_validate(job.baseline))
        for job in session.execute(query)
        if job.baseline and not (job.failure_rate or job.measurement)
    ]


def _create_issue_checks(session: Session, job_ids: Sequence[int]) -> None:
    for job, cell in reliable_baselines(session, JobRow.id.in_(job_ids)):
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
    """Return a key that is equal for cells that differ only in torch, and so can share an environment."""
    libraries = (f"{name}={version}" for name, version in sorted(cell.packages.items()) if name != "torch")
    return " ".join([cell.python, *libraries, *cell.companions])


def filed_regressions(session: Session, repository_id: int | None) -> list[tuple[RegressionRow, Regression]]:
    """Return a repository's regressions, or for None the probes', each with its issue's latest findings."""
    rows = select(RegressionRow, ChangeRow.issue_id).outerjoin(ChangeRow)
    filed = []
    for row, issue_id in session.execute(rows.where(RegressionRow.repository_id == repository_id)).all():
        regression = Regression.model_validate(row.regression)
        if verdict := issue_id and verdict_job(session, issue_id):
            regression = regression.model_copy(update={"findings": Findings.model_validate(verdict.findings)})
        filed.append((row, regression))
    return filed


def record_regression(
    session: Session, sweep_id: int, check: CheckRow, found: Regression, tracker: str
) -> None:
    """Merge a regression into a known one with the same cause, or else queue an issue for it in `tracker`."""
    for row, filed in filed_regressions(session, check.repository_id):
        if belongs_to(found, filed):
            both = joined(Regression.model_validate(row.regression), found)
            row.regression = both.model_dump(mode="json")
            if row.change_id:
                session.get_one(ChangeRow, row.change_id).summary = regression_title(both)
            return
    package, version = blamed_version(found)
    change = ChangeRow(
        sweep_id=sweep_id,
        kind="regression",
        package=package,
        version=version,
        summary=regression_title(found),
    )
    session.add(change)
    session.flush()
    # It has no `due_at` until the sweep ends, because only then are all its tests known.
    session.add(
        RegressionRow(
            change_id=change.id,
            repository=tracker,
            repository_id=check.repository_id,
            regression=found.model_dump(mode="json"),
        )
    )


def forget_watched_tests(session: Session, which: ColumnElement[bool]) -> None:
    """Delete the checks, regressions and changes that came from these repositories' watched tests."""
    ids = select(RepositoryRow.id).where(which)
    filed = RegressionRow.repository_id.in_(ids)
    session.execute(delete(ChangeRow).where(ChangeRow.id.in_(select(RegressionRow.change_id).where(filed))))
    session.execute(delete(RegressionRow).where(filed))
    session.execute(delete(CheckRow).where(CheckRow.repository_id.in_(ids)))
