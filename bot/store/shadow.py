"""Keeps shadow verdicts private, also where a restore has lost one and its job runs again."""

from datetime import datetime

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bot.commands.table import load_command, starts_job
from bot.store.columns import now
from bot.store.commands import commands_of
from bot.store.marks import read_mark, set_mark
from bot.store.operating_tables import ShadowHoldRow
from bot.store.tables import IssueRow, JobRow, RepositoryRow
from bot.store.work import update_if


def note_shadow_verdict(session: Session, issue_id: int) -> None:
    update_if(session, IssueRow, issue_id, shadowed=True, owes_journal=True)


def is_held_in_shadow(session: Session, issue: IssueRow) -> bool:
    """Return whether a job only repeats a lost shadow verdict, as nobody has asked for a run since."""
    until = _end_of_hold(session, issue)
    if until is None:
        return False
    later = (row for row in commands_of(session, issue.id) if row.command and row.written_at > until)
    return not any(starts_job(load_command(row.command)) for row in later)


def hold_issue(session: Session, github_id: int, until: datetime) -> None:
    held = session.get(ShadowHoldRow, github_id)
    session.merge(ShadowHoldRow(github_id=github_id, until=max(until, held.until) if held else until))


def hold_repositories_in_shadow(session: Session) -> None:
    """For a restore that no journal tells of verdicts: assume that shadow mode has lasted until now."""
    for row_id in session.scalars(
        select(RepositoryRow.id).where(RepositoryRow.config["shadow"].as_boolean())
    ):
        set_mark(session, _mark_of(row_id), now())


def hide_held_jobs(session: Session) -> None:
    """Close the pages of the held issues whose jobs were under way at the backup."""
    active = select(JobRow.issue_id).where(JobRow.state.in_(["queued", "running"]), JobRow.follows.is_(None))
    issues = session.scalars(select(IssueRow).where(IssueRow.id.in_(active))).all()
    held = [issue.id for issue in issues if is_held_in_shadow(session, issue)]
    session.execute(update(IssueRow).where(IssueRow.id.in_(held)).values(shadowed=True))


def _end_of_hold(session: Session, issue: IssueRow) -> datetime | None:
    own = session.scalar(select(ShadowHoldRow.until).filter_by(github_id=issue.github_id))
    assumed = read_mark(session, _mark_of(issue.repository_id))
    if assumed and issue.opened_at <= assumed:
        return max(assumed, own or assumed)
    return own


def _mark_of(repository_id: int) -> str:
    return f"shadow {repository_id}"
