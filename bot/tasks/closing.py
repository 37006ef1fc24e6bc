"""Finds the issues that are due to be closed as fixed, or to have that announced."""

from sqlalchemy import select

from bot.store.columns import now
from bot.store.issues import request_publishing
from bot.store.tables import IssueRow, RepositoryRow, SummaryRow
from bot.store.work import BATCH
from bot.tasks.context import Context
from bot.tasks.dispatch import PUBLISH, TaskCall


def find_closable(context: Context) -> None:
    """The chore. Publishing does the rest, with the issue and the configuration as they are by then."""
    asks_for_it = RepositoryRow.config["close_fixed_after_days"].as_integer().is_not(None)
    is_undecided = IssueRow.closing.is_(None) | IssueRow.closing.in_(["closing", "closed"])
    is_new = is_undecided & SummaryRow.passes_on_newest & asks_for_it
    is_due = (IssueRow.closing == "announced") & (IssueRow.closes_at <= now())
    query = select(IssueRow.id).join(RepositoryRow).join(SummaryRow, SummaryRow.issue_id == IssueRow.id)
    query = query.where(IssueRow.is_open, IssueRow.state == "published", ~IssueRow.muted, is_new | is_due)
    with context.database.begin() as session:
        issue_ids = session.scalars(query.order_by(IssueRow.requests).limit(BATCH)).all()
        for issue_id in issue_ids:
            request_publishing(session, issue_id)
    for issue_id in issue_ids:
        context.send(TaskCall(PUBLISH, issue_id))
