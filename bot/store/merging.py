"""Joining the two rows that a renamed repository could get while repositories were known by name."""

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from bot.commands.state import apply_commands
from bot.store.commands import commands_of, orders_in
from bot.store.queue import NEVER
from bot.store.summaries import summarise
from bot.store.tables import FormerNameRow, IssueRow, RepositoryRow


def merge_repositories(session: Session, kept: RepositoryRow, other: RepositoryRow) -> None:
    for issue in session.scalars(select(IssueRow).filter_by(repository_id=other.id)).all():
        twin = session.scalar(select(IssueRow).filter_by(repository_id=kept.id, number=issue.number))
        survivor = _merge_issues(session, issue, twin) if twin else issue
        survivor.repository = kept
        session.flush()
        summarise(session, survivor.id)
    session.execute(update(FormerNameRow).filter_by(repository_id=other.id).values(repository_id=kept.id))
    session.merge(FormerNameRow(key=other.key, repository_id=kept.id))
    session.delete(other)
    session.flush()


def _merge_issues(session: Session, one: IssueRow, other: IssueRow) -> IssueRow:
    """The one that was taken up later stays, with the commands of both."""
    dropped, kept = sorted([one, other], key=lambda issue: issue.taken_up_at or NEVER)
    heard = {(row.comment_id, row.digest) for row in commands_of(session, kept.id)}
    for row in commands_of(session, dropped.id):
        if (row.comment_id, row.digest) not in heard:
            row.issue_id = kept.id
    steering = apply_commands(orders_in(commands_of(session, kept.id)))
    kept.muted, kept.retracted = steering.muted, steering.retracted
    session.execute(delete(IssueRow).filter_by(id=dropped.id))
    return kept
