"""Storing issues, asking for their comments to be published, and tracking which labels the bot added."""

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


def get_or_add_issue(session: Session, repository: RepositoryRow, event: IssueEvent) -> IssueRow:
    """Return the issue's row, and create it from the event if there is none."""
    place = {"repository_id": repository.id, "number": event.issue.number}
    new = insert(session, IssueRow).values(
        opened_at=event.issue.created_at or now(), **place, **issue_columns(event)
    )
    session.execute(new.on_conflict_do_nothing())
    return session.scalars(select(IssueRow).filter_by(**place)).one()


def is_withheld() -> ColumnElement[bool]:
    """Return the SQL condition that an issue is hidden from the public, even in a public repository."""
    return (
        IssueRow.state.in_(["gone", "shadow", "held"])
        | IssueRow.shadowed
        | IssueRow.missing_since.is_not(None)
    )


def issue_columns(event: IssueEvent) -> dict[str, object]:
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
    """Lock the issue's row. Do this before changing both an issue and its job, or PostgreSQL may deadlock."""
    session.execute(select(IssueRow.id).filter_by(id=issue_id).with_for_update(key_share=True))


def request_publishing(session: Session, issue_id: int) -> None:
    """Ask for the issue's comment and labels to be updated, and rebuild its summary now.

    If a task holds the issue or it is postponed, the request waits for that to end.
    """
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


def request_publishing_where(session: Session, *conditions: ColumnElement[bool]) -> int:
    """Call `request_publishing` for each issue that meets the conditions, and return their number."""
    issue_ids = session.scalars(select(IssueRow.id).where(*conditions)).all()
    for issue_id in issue_ids:
        request_publishing(session, issue_id)
    return len(issue_ids)


def label_states(session: Session, issue_id: int) -> dict[str, LabelState]:
    """Return the state of each tracked label by its lower-case name, because GitHub ignores case."""
    return {row.key: row.state for row in session.scalars(select(LabelRow).filter_by(issue_id=issue_id))}


def set_label_states(session: Session, issue_id: int, names: Iterable[str], state: LabelState) -> None:
    """Give these labels of the issue a new state. A label that a person has removed stays `refused`."""
    for name in names:
        new = insert(session, LabelRow).values(issue_id=issue_id, key=name.lower(), state=state)
        session.execute(
            new.on_conflict_do_update(
                index_elements=["issue_id", "key"], set_={"state": state}, where=LabelRow.state != "refused"
            )
        )


def forget_label(session: Session, issue_id: int, key: str) -> None:
    session.execute(delete(LabelRow).filter_by(issue_id=issue_id, key=key).where(LabelRow.state != "refused"))
