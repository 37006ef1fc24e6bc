"""Giving work that was given up another chance, once the operator has mended its cause."""

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bot.store.columns import now
from bot.store.issues import request_publishing
from bot.store.leases import requeue
from bot.store.overview import failed_jobs
from bot.store.tables import DeliveryRow, IssueRow, RegressionRow


def revive(session: Session) -> dict[str, int]:
    """How many of each kind are owed again."""
    failed = update(DeliveryRow).filter_by(state="failed")
    again = failed.values(state="pending", due_at=now(), failures=0, unfinished=0, note=None)
    deliveries = session.scalars(again.returning(DeliveryRow.id)).all()
    unfiled = update(RegressionRow).filter_by(state="failed")
    session.execute(unfiled.values(state="pending", due_at=now(), failures=0, unfinished=0, note=None))
    issue_ids = session.scalars(select(IssueRow.id).where(IssueRow.state.in_(["failed", "locked"]))).all()
    for issue_id in issue_ids:
        request_publishing(session, issue_id)
    jobs = [job for job in failed_jobs(session) if not job.unusable and _is_wanted(session, job.issue_id)]
    for job in jobs:
        requeue(job)
        job.failures, job.finished_at = 0, None
        request_publishing(session, job.issue_id)  # its comment says that it was given up
    return {"deliveries": len(deliveries), "jobs": len(jobs), "comments": len(issue_ids)}


def _is_wanted(session: Session, issue_id: int) -> bool:
    issue = session.get_one(IssueRow, issue_id)
    return not (issue.muted or issue.retracted or issue.state == "gone")
