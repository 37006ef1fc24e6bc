"""Storing repositories. GitHub's id identifies one, because a name can change and be used again."""

from sqlalchemy import ColumnElement, and_, delete, false, or_, select, update
from sqlalchemy.orm import Session

from bot.github.events import Repository
from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.commands import command_state_of, commands_of
from bot.store.leases import NEVER
from bot.store.summaries import summarise
from bot.store.tables import NAMELESS, CheckRow, FormerNameRow, IssueRow, RegressionRow, RepositoryRow
from bot.store.work import insert

CONFIRM_TICKS = 30  # five minutes, by default
MISSED_CONFIRMATIONS = 3


def find_repository(session: Session, name: str) -> RepositoryRow | None:
    """Return the repository that has this name, or else the last one that had it."""
    former = select(RepositoryRow).join(FormerNameRow).where(FormerNameRow.key == name.lower())
    return repository_named(session, name) or session.scalar(former)


def repository_named(session: Session, name: str) -> RepositoryRow | None:
    return session.scalar(select(RepositoryRow).filter_by(key=name.lower()))


def known_repository(session: Session, shown: Repository) -> RepositoryRow | None:
    if shown.id is None:
        return find_repository(session, shown.full_name)
    return session.scalar(select(RepositoryRow).filter_by(github_id=shown.id))


def add_repository(session: Session, shown: Repository, installation_id: int) -> RepositoryRow | None:
    """Insert the repository unless it exists, and return its row. Return None if another has its name."""
    values = {"name": shown.full_name, "github_id": shown.id, "private": shown.private}
    new = insert(session, RepositoryRow).values(key=shown.full_name.lower(), installation_id=installation_id)
    session.execute(new.values(values).on_conflict_do_nothing())
    return known_repository(session, shown)


def rename(session: Session, row: RepositoryRow, name: str) -> None:
    """Give the repository a name that is free. Its old name still finds it until another takes that."""
    if not row.is_nameless and row.key != name.lower():
        former = insert(session, FormerNameRow).values(key=row.key, repository_id=row.id)
        session.execute(former.on_conflict_do_update(index_elements=["key"], set_={"repository_id": row.id}))
    session.execute(delete(FormerNameRow).filter_by(key=name.lower()))
    row.key, row.name = name.lower(), name
    session.flush()


def release_name(session: Session, row: RepositoryRow) -> None:
    """Give a deleted or displaced repository a placeholder name, and mark it as private and missing."""
    row.name = f"{row.last_name}{NAMELESS}{row.id}"
    row.key, row.private, row.missing_since = row.name.lower(), True, row.missing_since or now()
    session.execute(delete(FormerNameRow).filter_by(key=row.last_name.lower()))
    session.flush()


def names_of(session: Session, row: RepositoryRow) -> list[str]:
    return [row.last_name, *session.scalars(select(FormerNameRow.key).filter_by(repository_id=row.id))]


def hide(session: Session, which: ColumnElement[bool]) -> None:
    """Hide these repositories from the public pages until GitHub confirms again that they are public."""
    session.execute(update(RepositoryRow).where(which).values(hidden_at=now()))


def is_served(settings: ServerSettings) -> ColumnElement[bool]:
    owned = (RepositoryRow.key.startswith(f"{owner}/", autoescape=True) for owner in settings.served_owners)
    return or_(false(), *owned)


def has_watch_list() -> ColumnElement[bool]:
    first: ColumnElement[str] = RepositoryRow.config["watch"][0].as_string()
    return first.is_not(None)


def is_public(settings: ServerSettings) -> ColumnElement[bool]:
    """Return the SQL condition that the public pages may show a repository.

    Its owner must be served, GitHub must have confirmed it as public recently, and `is_quiet` must be false.
    """
    valid = MISSED_CONFIRMATIONS * CONFIRM_TICKS * settings.retry_seconds + settings.task_lease_seconds
    is_confirmed = RepositoryRow.confirmed_at.is_not(None) & (RepositoryRow.confirmed_at > after(-valid))
    not_hidden = RepositoryRow.hidden_at.is_(None) | (RepositoryRow.hidden_at < RepositoryRow.confirmed_at)
    return and_(is_confirmed, not_hidden, ~RepositoryRow.private, is_served(settings), ~is_quiet())


def is_quiet() -> ColumnElement[bool]:
    """Return the SQL condition that a repository is in shadow mode or has an invalid configuration."""
    is_in_shadow = RepositoryRow.config["shadow"].as_boolean().is_(True)
    return or_(is_in_shadow, RepositoryRow.config_mistake.is_not(None))


def merge_repositories(session: Session, kept: RepositoryRow, other: RepositoryRow) -> None:
    for issue in session.scalars(select(IssueRow).filter_by(repository_id=other.id)).all():
        duplicate = session.scalar(select(IssueRow).filter_by(repository_id=kept.id, number=issue.number))
        survivor = _merge_issues(session, issue, duplicate) if duplicate else issue
        survivor.repository = kept
        session.flush()
        summarise(session, survivor.id)
    for table in (FormerNameRow, RegressionRow):
        session.execute(update(table).filter_by(repository_id=other.id).values(repository_id=kept.id))
    session.execute(delete(CheckRow).filter_by(repository_id=other.id))
    session.merge(FormerNameRow(key=other.key, repository_id=kept.id))
    session.delete(other)
    session.flush()


def _merge_issues(session: Session, one: IssueRow, other: IssueRow) -> IssueRow:
    """Merge two rows of one issue. Keep and return the later triaged one, with the commands of both."""
    dropped, kept = sorted([one, other], key=lambda issue: issue.taken_up_at or NEVER)
    recorded = {(row.comment_id, row.digest) for row in commands_of(session, kept.id)}
    for row in commands_of(session, dropped.id):
        if (row.comment_id, row.digest) not in recorded:
            row.issue_id = kept.id
    command_state = command_state_of(session, kept.id)
    kept.muted, kept.retracted = command_state.muted, command_state.retracted
    session.execute(delete(IssueRow).filter_by(id=dropped.id))
    return kept
