"""Issues as events show them, and which of their labels are ours."""

from collections.abc import Iterable

from sqlalchemy import ColumnElement, delete, func, select
from sqlalchemy.orm import Session

from bot.github.events import IssueEvent
from bot.store.columns import now
from bot.store.repositories import find_repository
from bot.store.summaries import summarise
from bot.store.tables import IssueRow, LabelRow, LabelState, RepositoryRow
from bot.store.work import insert, update_if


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
    return (
        IssueRow.state.in_(["gone", "shadow", "held"])
        | IssueRow.shadowed
        | IssueRow.missing_since.is_not(None)
    )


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
    update_if(
        session,
        IssueRow,
        issue_id,
        IssueRow.state != "gone",
        state="publishing",
        requests=IssueRow.requests + 1,
        due_at=func.coalesce(IssueRow.due_at, now()),
    )
    summarise(session, issue_id)


def label_states(session: Session, issue_id: int) -> dict[str, LabelState]:
    """By name in lower case, as GitHub tells no case apart."""
    return {row.key: row.state for row in session.scalars(select(LabelRow).filter_by(issue_id=issue_id))}


def note_labels(session: Session, issue_id: int, names: Iterable[str], state: LabelState) -> None:
    """Nothing undoes a refusal."""
    for name in names:
        new = insert(session, LabelRow).values(issue_id=issue_id, key=name.lower(), state=state)
        session.execute(
            new.on_conflict_do_update(
                index_elements=["issue_id", "key"], set_={"state": state}, where=LabelRow.state != "refused"
            )
        )


def forget_label(session: Session, issue_id: int, key: str) -> None:
    session.execute(delete(LabelRow).filter_by(issue_id=issue_id, key=key).where(LabelRow.state != "refused"))
