"""The record of watched tests: which repositories have some, and what has been filed for them."""

from sqlalchemy import ColumnElement, Select, delete, select
from sqlalchemy.orm import Session

from bot.policy.watch import belongs_to, joined
from bot.settings import ServerSettings
from bot.store.jobs import verdict_job
from bot.store.repositories import has_watch_list, is_served
from bot.store.tables import ChangeRow, CheckRow, RegressionRow, RepositoryRow
from bot.writing.regression import regression_title, what_moved
from workers.schema.sweep import Regression
from workers.schema.triage import Findings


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
