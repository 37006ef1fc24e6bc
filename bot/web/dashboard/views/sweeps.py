"""Builds the views of the sweeps, and of the changes that each one found."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Row, Select, case, exists, func, select

from bot.store.tables import ChangeKind, ChangeRow, IssueRow, RegressionRow, SweepRow
from bot.web.dashboard.views.viewer import Viewer

SWEEPS_A_PAGE = 20
MOST_CHANGES = 100  # of one sweep, on one page
MOST_SERIOUS_FIRST = ("broken", "uninstallable", "regression", "back", "withdrawn", "fixed")
SEVERITY_RANK = case({kind: place for place, kind in enumerate(MOST_SERIOUS_FIRST)}, value=ChangeRow.kind)


class Change(BaseModel):
    kind: ChangeKind
    package: str
    version: str
    summary: str
    created_at: datetime
    # These describe the change's issue, if it has one.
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
    back_count: int  # how many of the changes are bugs that came back
    changes: list[Change]  # one page of them, the most serious first


class Sweeps(BaseModel):
    page: int
    has_next: bool
    sweeps: list[Sweep]  # the newest first


class SweepChanges(BaseModel):
    page: int
    has_next: bool
    sweep: Sweep  # with this page of its changes


def sweeps(viewer: Viewer, page: int) -> Sweeps:
    newest = select(SweepRow).order_by(SweepRow.id.desc()).offset((page - 1) * SWEEPS_A_PAGE)
    rows = viewer.session.scalars(newest.limit(SWEEPS_A_PAGE + 1)).all()
    return Sweeps(
        page=page, has_next=len(rows) > SWEEPS_A_PAGE, sweeps=_sweep_views(viewer, rows[:SWEEPS_A_PAGE])
    )


def sweep_changes(viewer: Viewer, row: SweepRow, page: int) -> SweepChanges:
    [sweep] = _sweep_views(viewer, [row], skipped=(page - 1) * MOST_CHANGES)
    return SweepChanges(page=page, has_next=sweep.change_count > page * MOST_CHANGES, sweep=sweep)


def _sweep_views(viewer: Viewer, rows: Sequence[SweepRow], skipped: int = 0) -> list[Sweep]:
    """Return the view of each sweep, with a page of its changes that starts after the first `skipped`."""
    place = func.row_number().over(partition_by=ChangeRow.sweep_id, order_by=(SEVERITY_RANK, ChangeRow.id))
    total = func.count(ChangeRow.id).over(partition_by=ChangeRow.sweep_id)
    back = func.count(case((ChangeRow.kind == "back", 1))).over(partition_by=ChangeRow.sweep_id)
    more = ChangeRow.sweep_id, place.label("place"), total.label("total"), back.label("back")
    ranked = _changes(viewer, ChangeRow.sweep_id.in_([row.id for row in rows])).add_columns(*more).subquery()
    # Always fetch the first change, because its row carries the counts even if this page is empty.
    is_wanted = (ranked.c.place == 1) | ranked.c.place.between(skipped + 1, skipped + MOST_CHANGES)
    found = defaultdict(list)
    for change in viewer.session.execute(select(ranked).where(is_wanted).order_by(ranked.c.place)):
        found[change.sweep_id].append(change)
    return [
        Sweep(
            **{name: getattr(row, name) for name in Sweep.model_fields if hasattr(row, name)},
            is_running=bool(row.running),
            started_at=row.created_at,
            change_count=found[row.id][0].total if found[row.id] else 0,
            back_count=found[row.id][0].back if found[row.id] else 0,
            changes=[_change(viewer, change) for change in found[row.id] if change.place > skipped],
        )
        for row in rows
    ]


def changes(viewer: Viewer, condition: ColumnElement[bool]) -> list[Change]:
    """Return the oldest MOST_CHANGES changes that meet the condition and that the viewer may see."""
    query = _changes(viewer, condition).order_by(ChangeRow.id).limit(MOST_CHANGES)
    return [_change(viewer, row) for row in viewer.session.execute(query)]


def _changes(viewer: Viewer, condition: ColumnElement[bool]) -> Select[*tuple[Any, ...]]:
    change = (ChangeRow.kind, ChangeRow.package, ChangeRow.version, ChangeRow.summary, ChangeRow.created_at)
    columns = select(*change, IssueRow.repository_id, IssueRow.number, IssueRow.title)
    return columns.outerjoin_from(ChangeRow, IssueRow).where(condition, _is_visible(viewer))


def _change(viewer: Viewer, row: Row[*tuple[Any, ...]]) -> Change:
    return Change(**row._asdict(), repository=viewer.repositories.get(row.repository_id))


def _is_visible(viewer: Viewer) -> ColumnElement[bool]:
    """Return the SQL condition for the changes that the viewer may see.

    A regression that has no issue yet is as private as the repository in which it will be filed.
    """
    of_no_issue = ChangeRow.issue_id.is_(None)
    if viewer.is_operator:
        return of_no_issue | viewer.issues
    names = [name.lower() for name in viewer.repositories.values()]
    is_hidden = func.lower(RegressionRow.repository).not_in(names) | (
        RegressionRow.repository_id.is_not(None) & RegressionRow.repository_id.not_in(viewer.repositories)
    )
    hidden_regression = (RegressionRow.change_id == ChangeRow.id, is_hidden)
    return (of_no_issue & ~exists().where(*hidden_regression)) | viewer.issues
