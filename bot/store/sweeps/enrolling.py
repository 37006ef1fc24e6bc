"""Which repros a sweep looks after: each standing verdict of `reproduced`, and the probes."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, Select, select
from sqlalchemy.orm import Session, aliased

from bot.settings import ServerSettings
from bot.store.columns import now
from bot.store.database import Database
from bot.store.repositories import is_served
from bot.store.tables import CheckRow, IssueRow, JobRow, RepositoryRow
from bot.store.work import BATCH, insert
from workers.environments.packages import requirements_of
from workers.schema.triage import Cell, Matrix
from workers.sweep.probes import probes


def standing_repros(settings: ServerSettings) -> Select[int]:
    """The jobs' ids. An issue that is being triaged again is about to get the new versions anyway."""
    later = aliased(JobRow)
    superseded = select(later.id).where(
        later.issue_id == JobRow.issue_id,
        later.id > JobRow.id,
        later.follows.is_(None),
        later.state.in_(["queued", "running", "done"]),
    )
    return (
        select(JobRow.id)
        .join(IssueRow)
        .join(RepositoryRow)
        .where(JobRow.status == "reproduced", ~JobRow.retracted, ~superseded.exists(), is_served(settings))
        .where(~IssueRow.muted, ~IssueRow.retracted, IssueRow.state != "gone")
        .where(
            JobRow.text_state != "removed",
            IssueRow.missing_since.is_(None),
            RepositoryRow.missing_since.is_(None),
        )
    )


def wanted_checks(matrix: Matrix, settings: ServerSettings) -> ColumnElement[bool]:
    return CheckRow.job_id.in_(standing_repros(settings)) | CheckRow.probe.in_(_probes(matrix, settings))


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
            values = {
                "device": matrix.device,
                "environment": " ".join(["probes", *requirements_of(script).libraries]),
            }
            new = insert(session, CheckRow).values(probe=name, checked_at=now(), **values)
            session.execute(new.on_conflict_do_update(index_elements=["probe"], set_=values))


def _probes(matrix: Matrix, settings: ServerSettings) -> dict[str, str]:
    """They take hours, which are spent only if there is somewhere to file what they find."""
    return probes(matrix.device) if settings.sweep_tracker else {}


def _enrol_verdicts(session: Session, job_ids: Sequence[int]) -> None:
    parts = (JobRow.findings["baseline"], JobRow.findings["failure_rate"])
    query = select(JobRow.id, JobRow.issue_id, JobRow.finished_at, *parts).where(JobRow.id.in_(job_ids))
    query = query.order_by(JobRow.id)
    for job_id, issue_id, finished_at, baseline, failure_rate in session.execute(query).all():
        if failure_rate or not baseline:  # where repeats disagree, a pass on a new version proves nothing
            continue
        cell = Cell.model_validate(baseline)
        values: dict[str, object] = {
            "job_id": job_id,
            "device": cell.device,
            "environment": _environment(cell),
            "checked_at": finished_at,
            "trials": {},
        }
        new = insert(session, CheckRow).values(issue_id=issue_id, **values)
        is_free = CheckRow.state.in_(["idle", "failed"])
        session.execute(new.on_conflict_do_update(index_elements=["issue_id"], set_=values, where=is_free))


def _environment(cell: Cell) -> str:
    """Alike for repros that meet a new torch in the same environment."""
    libraries = (f"{name}={version}" for name, version in sorted(cell.packages.items()) if name != "torch")
    return " ".join([cell.python, *libraries, *cell.companions])
