"""The sweeps, and what each found."""

from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import ColumnElement, exists, func, select

from bot.store.tables import ChangeKind, ChangeRow, IssueRow, RegressionRow, SweepRow
from bot.web.dashboard.views.viewer import Viewer

SWEEPS_A_PAGE = 20
MOST_CHANGES = 100  # of one sweep


class Change(BaseModel):
    kind: ChangeKind
    package: str
    version: str
    summary: str
    created_at: datetime
    # Of its issue, if it has one.
    repository: str | None
    number: int | None
    title: str | None


class Sweep(BaseModel):
    id: int
    nightly: bool
    is_running: bool
    started_at: datetime
    finished_at: datetime | None
    repros: int
    checked: int
    trials: int
    versions: list[str]
    change_count: int
    changes: list[Change]  # the first of them


class Sweeps(BaseModel):
    page: int
    has_next: bool
    sweeps: list[Sweep]  # the newest first


def sweeps(viewer: Viewer, page: int) -> Sweeps:
    newest = select(SweepRow).order_by(SweepRow.id.desc()).offset((page - 1) * SWEEPS_A_PAGE)
    rows = viewer.session.scalars(newest.limit(SWEEPS_A_PAGE + 1)).all()
    counting = (
        select(ChangeRow.sweep_id, func.count())
        .outerjoin(IssueRow)
        .where(ChangeRow.sweep_id.in_([row.id for row in rows]), _is_seen(viewer))
    )
    counts = dict(viewer.session.execute(counting.group_by(ChangeRow.sweep_id)).all())
    listed = [
        Sweep(
            **{name: getattr(row, name) for name in Sweep.model_fields if hasattr(row, name)},
            is_running=bool(row.running),
            started_at=row.created_at,
            change_count=counts.get(row.id, 0),
            changes=changes(viewer, ChangeRow.sweep_id == row.id) if row.id in counts else [],
        )
        for row in rows[:SWEEPS_A_PAGE]
    ]
    return Sweeps(page=page, has_next=len(rows) > SWEEPS_A_PAGE, sweeps=listed)


def changes(viewer: Viewer, condition: ColumnElement[bool]) -> list[Change]:
    change = (ChangeRow.kind, ChangeRow.package, ChangeRow.version, ChangeRow.summary, ChangeRow.created_at)
    query = (
        select(*change, IssueRow.repository_id, IssueRow.number, IssueRow.title)
        .outerjoin_from(ChangeRow, IssueRow)
        .where(condition, _is_seen(viewer))
        .order_by(ChangeRow.issue_id.is_not(None), ChangeRow.id)
    )
    return [
        Change(**row._asdict(), repository=viewer.repositories.get(row.repository_id))
        for row in viewer.session.execute(query.limit(MOST_CHANGES))
    ]


def _is_seen(viewer: Viewer) -> ColumnElement[bool]:
    """A regression that waits to be filed is as private as the repository that it is meant for."""
    of_no_issue = ChangeRow.issue_id.is_(None)
    if viewer.is_operator:
        return of_no_issue | viewer.issues
    names = [name.lower() for name in viewer.repositories.values()]
    elsewhere = (RegressionRow.change_id == ChangeRow.id, func.lower(RegressionRow.repository).not_in(names))
    return (of_no_issue & ~exists().where(*elsewhere)) | viewer.issues
