"""Repositories, known by GitHub's id. A name is only an address: it changes, and is used again."""

from sqlalchemy import ColumnElement, and_, delete, false, or_, select, update
from sqlalchemy.orm import Session

from bot.commands.state import apply_commands
from bot.github.events import Repository
from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.commands import accepted_commands_in, commands_of
from bot.store.leases import NEVER
from bot.store.summaries import summarise
from bot.store.tables import NAMELESS, CheckRow, FormerNameRow, IssueRow, RegressionRow, RepositoryRow
from bot.store.work import insert

CONFIRM_TICKS = 30  # five minutes, by default
MISSED_CONFIRMATIONS = 3


def find_repository(session: Session, name: str) -> RepositoryRow | None:
    """The one that has this name, or else the last that had it."""
    former = select(RepositoryRow).join(FormerNameRow).where(FormerNameRow.key == name.lower())
    return holder_of(session, name) or session.scalar(former)


def holder_of(session: Session, name: str) -> RepositoryRow | None:
    return session.scalar(select(RepositoryRow).filter_by(key=name.lower()))


def known_repository(session: Session, shown: Repository) -> RepositoryRow | None:
    if shown.id is None:
        return find_repository(session, shown.full_name)
    return session.scalar(select(RepositoryRow).filter_by(github_id=shown.id))


def add_repository(session: Session, shown: Repository, installation_id: int) -> RepositoryRow | None:
    """Its row, which is new unless another task was quicker. None if another repository has the name."""
    values = {"name": shown.full_name, "github_id": shown.id, "private": shown.private}
    new = insert(session, RepositoryRow).values(key=shown.full_name.lower(), installation_id=installation_id)
    session.execute(new.values(values).on_conflict_do_nothing())
    return known_repository(session, shown)


def rename(session: Session, row: RepositoryRow, name: str) -> None:
    """The name must be free. The old one leads here until another repository takes it."""
    if not row.is_nameless and row.key != name.lower():
        former = insert(session, FormerNameRow).values(key=row.key, repository_id=row.id)
        session.execute(former.on_conflict_do_update(index_elements=["key"], set_={"repository_id": row.id}))
    session.execute(delete(FormerNameRow).filter_by(key=name.lower()))
    row.key, row.name = name.lower(), name
    session.flush()


def release_name(session: Session, row: RepositoryRow) -> None:
    """It was deleted, or another has its name. Under this one it is hidden, and never asked for on GitHub."""
    row.name = f"{row.last_name}{NAMELESS}{row.id}"
    row.key, row.private, row.missing_since = row.name.lower(), True, row.missing_since or now()
    session.execute(delete(FormerNameRow).filter_by(key=row.last_name.lower()))
    session.flush()


def names_of(session: Session, row: RepositoryRow) -> list[str]:
    return [row.last_name, *session.scalars(select(FormerNameRow.key).filter_by(repository_id=row.id))]


def hide(session: Session, which: ColumnElement[bool]) -> None:
    """Until GitHub, asked later than now, says that they are public."""
    session.execute(update(RepositoryRow).where(which).values(hidden_at=now()))


def is_served(settings: ServerSettings) -> ColumnElement[bool]:
    owned = (RepositoryRow.key.startswith(f"{owner}/", autoescape=True) for owner in settings.served_owners)
    return or_(false(), *owned)


def has_watch_list() -> ColumnElement[bool]:
    first: ColumnElement[str] = RepositoryRow.config["watch"][0].as_string()
    return first.is_not(None)


def is_public(settings: ServerSettings) -> ColumnElement[bool]:
    """GitHub has lately said that it is public and has the App, and the bot isn't to keep quiet there."""
    lasts = MISSED_CONFIRMATIONS * CONFIRM_TICKS * settings.retry_seconds + settings.task_lease_seconds
    is_confirmed = RepositoryRow.confirmed_at.is_not(None) & (RepositoryRow.confirmed_at > after(-lasts))
    not_hidden = RepositoryRow.hidden_at.is_(None) | (RepositoryRow.hidden_at < RepositoryRow.confirmed_at)
    return and_(is_confirmed, not_hidden, ~RepositoryRow.private, is_served(settings), ~is_quiet())


def is_quiet() -> ColumnElement[bool]:
    return or_(
        RepositoryRow.config["shadow"].as_boolean().is_(True), RepositoryRow.config_mistake.is_not(None)
    )


def merge_repositories(session: Session, kept: RepositoryRow, other: RepositoryRow) -> None:
    for issue in session.scalars(select(IssueRow).filter_by(repository_id=other.id)).all():
        twin = session.scalar(select(IssueRow).filter_by(repository_id=kept.id, number=issue.number))
        survivor = _merge_issues(session, issue, twin) if twin else issue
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
    """The one that was taken up later stays, with the commands of both."""
    dropped, kept = sorted([one, other], key=lambda issue: issue.taken_up_at or NEVER)
    heard = {(row.comment_id, row.digest) for row in commands_of(session, kept.id)}
    for row in commands_of(session, dropped.id):
        if (row.comment_id, row.digest) not in heard:
            row.issue_id = kept.id
    command_state = apply_commands(accepted_commands_in(commands_of(session, kept.id)))
    kept.muted, kept.retracted = command_state.muted, command_state.retracted
    session.execute(delete(IssueRow).filter_by(id=dropped.id))
    return kept
