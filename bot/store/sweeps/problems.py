"""What sweeps have to tell the operator."""

import logging

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from bot.store.columns import DAY_SECONDS, after
from bot.store.tables import ChangeKind, ChangeRow, CheckRow, IssueRow, RegressionRow, RepositoryRow
from workers.schema.sweep import WatchState
from workers.sweep.probes import fails_by_design

# After this a broken version is tried again, in case the trouble was ours.
NOTICE_DAYS = 7
NOTICES: tuple[ChangeKind, ...] = ("broken", "uninstallable")

log = logging.getLogger(__name__)


def broken_versions(session: Session) -> list[tuple[str, str]]:
    return [(row.package, row.version) for row in session.scalars(_recent_notices().filter_by(kind="broken"))]


def notify(session: Session, notice: ChangeRow) -> None:
    """Once for each version."""
    same = _recent_notices().filter_by(kind=notice.kind, package=notice.package, version=notice.version)
    if session.scalar(same.limit(1)) is None:
        session.add(notice)
        log.error("sweep %d: %s %s: %s", notice.sweep_id, notice.package, notice.version, notice.summary)


def failed_checks(session: Session) -> list[tuple[str, CheckRow]]:
    rows = session.scalars(select(CheckRow).filter_by(state="failed")).all()
    return [(_name_of(session, row), row) for row in rows]


def _name_of(session: Session, row: CheckRow) -> str:
    if row.repository_id:
        return f"{session.get_one(RepositoryRow, row.repository_id).name}, its watched tests"
    return row.probe or session.get_one(IssueRow, row.issue_id).source


def unwatched_tests(session: Session) -> list[tuple[str, str]]:
    """Return the tests that can't run, or fail without an issue, and so can show no regression. With why."""
    is_in_use = CheckRow.watch.is_not(None) & (CheckRow.checked_at > after(-NOTICE_DAYS * DAY_SECONDS))
    states = (
        select(RepositoryRow.name, CheckRow.watch).outerjoin_from(CheckRow, RepositoryRow).where(is_in_use)
    )
    return sorted(
        (f"{repository or 'probe'}: {test}, not watched", why)
        for repository, state in session.execute(states)
        for test, why in WatchState.model_validate(state).problems.items()
        if repository or not fails_by_design(test)
    )


def sweep_problems(session: Session) -> list[tuple[str, str]]:
    refused = (RegressionRow.state == "failed") | (
        (RegressionRow.state == "pending") & (RegressionRow.failures > 0)
    )
    return [
        *(
            (f"{row.package} {row.version}, {row.kind}", row.summary)
            for row in session.scalars(_recent_notices())
        ),
        *((f"{name}, not swept", str(row.note)) for name, row in failed_checks(session)),
        *unwatched_tests(session),
        *(
            (f"regression {row.id}, not filed in {row.repository}", str(row.note))
            for row in session.scalars(select(RegressionRow).where(refused))
        ),
    ]


def _recent_notices() -> Select[ChangeRow]:
    recent = ChangeRow.created_at > after(-NOTICE_DAYS * DAY_SECONDS)
    return select(ChangeRow).where(ChangeRow.kind.in_(NOTICES), recent).order_by(ChangeRow.id)
