"""Repositories and issues, as events show them."""

from sqlalchemy import ColumnElement, false, func, or_, select, update
from sqlalchemy.orm import Session

from bot.github.events import IssueEvent, RepositoryEvent
from bot.settings import ServerSettings
from bot.store.columns import now
from bot.store.summaries import summarise
from bot.store.tables import IssueRow, RepositoryRow
from bot.store.work import change, insert


def find_repository(session: Session, name: str) -> RepositoryRow | None:
    return session.scalar(select(RepositoryRow).filter_by(key=name.lower()))


def find_issue(session: Session, repository: str, number: int) -> IssueRow | None:
    query = select(IssueRow).join(RepositoryRow).where(RepositoryRow.key == repository.lower())
    return session.scalar(query.where(IssueRow.number == number))


def is_served(settings: ServerSettings) -> ColumnElement[bool]:
    owned = (RepositoryRow.key.startswith(f"{owner}/", autoescape=True) for owner in settings.served_owners)
    return or_(false(), *owned)


def note_repository(session: Session, event: RepositoryEvent) -> None:
    name, private = event.repository.full_name, event.repository.private or event.is_repositorys_end
    values = {"name": name, "installation_id": event.installation.id}
    new = insert(session, RepositoryRow).values(key=name.lower(), private=private, **values)
    # A late event from its public days must not expose a repository that is private now.
    stays_private = private if event.action == "publicized" else RepositoryRow.private | private
    session.execute(
        new.on_conflict_do_update(index_elements=["key"], set_={**values, "private": stays_private})
    )


def rename_repository(session: Session, old: str, new: str) -> bool:
    """False if we know both names already."""
    if old.lower() != new.lower() and find_repository(session, new):
        return False
    session.execute(update(RepositoryRow).filter_by(key=old.lower()).values(key=new.lower(), name=new))
    return True


def note_issue(session: Session, event: IssueEvent) -> IssueRow:
    """The issue's row, made from the event if there is none."""
    note_repository(session, event)
    name, shown = event.repository.full_name, event.issue
    repository_id = select(RepositoryRow.id).filter_by(key=name.lower()).scalar_subquery()
    new = insert(session, IssueRow).values(
        repository_id=repository_id,
        number=shown.number,
        opened_at=shown.created_at or now(),
        **as_shown(event),
    )
    session.execute(new.on_conflict_do_nothing())
    issue = find_issue(session, name, shown.number)
    assert issue
    return issue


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
