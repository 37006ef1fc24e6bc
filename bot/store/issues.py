"""Issues, as events show them."""

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from bot.github.events import IssueEvent
from bot.store.columns import now
from bot.store.repositories import find_repository
from bot.store.summaries import summarise
from bot.store.tables import IssueRow, RepositoryRow
from bot.store.work import change, insert


def find_issue(session: Session, repository: str, number: int) -> IssueRow | None:
    row = find_repository(session, repository)
    return session.scalar(select(IssueRow).filter_by(repository_id=row.id, number=number)) if row else None


def note_issue(session: Session, repository: RepositoryRow, event: IssueEvent) -> IssueRow:
    """The issue's row, made from the event if there is none. A repository never uses a number twice."""
    place = {"repository_id": repository.id, "number": event.issue.number}
    new = insert(session, IssueRow).values(
        opened_at=event.issue.created_at or now(), **place, **as_shown(event)
    )
    session.execute(new.on_conflict_do_nothing())
    return session.scalars(select(IssueRow).filter_by(**place)).one()


def is_withheld() -> ColumnElement[bool]:
    """Whether an issue is kept from the public, though its repository may not be."""
    return IssueRow.state.in_(["gone", "shadow", "held"]) | IssueRow.missing_since.is_not(None)


def as_shown(event: IssueEvent) -> dict[str, object]:
    shown = event.issue
    return {
        "github_id": shown.id,
        "title": shown.title,
        "body": shown.body or "",
        "author": shown.author,
        "is_open": shown.state == "open",
        "has_comments": bool(shown.comments or event.comment),
        "updated_at": shown.updated_at or now(),
    }


def lock_issue(session: Session, issue_id: int) -> None:
    """Whoever changes both an issue and its job locks the issue first, or PostgreSQL could deadlock."""
    session.execute(select(IssueRow.id).filter_by(id=issue_id).with_for_update(key_share=True))


def request_publishing(session: Session, issue_id: int) -> None:
    """A task under way keeps its lease, and a wait for GitHub its end."""
    change(
        session,
        IssueRow,
        issue_id,
        IssueRow.state != "gone",
        state="publishing",
        requests=IssueRow.requests + 1,
        due_at=func.coalesce(IssueRow.due_at, now()),
    )
    summarise(session, issue_id)
