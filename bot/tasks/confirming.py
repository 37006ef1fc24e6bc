"""Asking GitHub what a repository is called, whether it is public and whether it still has the App."""

import logging

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session

from bot.github.api import GitHubError
from bot.github.events import RepositoryEvent
from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.duplicates import withdraw_mentions
from bot.store.issues import request_publishing
from bot.store.repositories import holder_of, known_repository, merge_repositories, release_name, rename
from bot.store.tables import IssueRow, RepositoryRow
from bot.store.work import update_if
from bot.tasks.configs import refresh_config
from bot.tasks.context import Context, GitHubContext
from bot.tasks.locating import Found, Whereabouts, locate
from bot.tasks.sending import CONFIRM, Call
from bot.tasks.visits import NotYetError, visit, within_limits

# GitHub's answers may be a minute old, so for that long an event that hides a repository outweighs them.
LAG_TICKS = 6

log = logging.getLogger(__name__)


def is_in_use() -> ColumnElement[bool]:
    ours = IssueRow.taken_up_at.is_not(None) | IssueRow.deferred
    has_issues = exists().where(IssueRow.repository_id == RepositoryRow.id, ours)
    return has_issues | RepositoryRow.config_mistake.is_not(None)


def confirm_task(context: Context, repository_id: int | None = None) -> None:
    """The chore. Each repository is a task of its own, so that events get their turn in between."""
    if repository_id is not None:
        try_to_confirm(context, repository_id)
        return
    with context.database() as session:
        ids = session.scalars(select(RepositoryRow.id).where(is_in_use())).all()
    for row_id in ids:
        context.send(Call(CONFIRM, row_id))


def try_to_confirm(context: GitHubContext, repository_id: int) -> None:
    with context.database() as session:
        row = session.get(RepositoryRow, repository_id)
    if row is None:
        return
    try:
        confirm(context, row)
    except GitHubError as error:
        log.warning("%s: can't confirm that it is public: %s", row.name, error)
    except NotYetError:
        log.warning("%s: can't confirm that it is public until GitHub's rate limit ends", row.name)


def confirm(
    context: GitHubContext, row: RepositoryRow, hint: RepositoryEvent | None = None, *, reopened: bool = False
) -> RepositoryRow:
    """Gives the row as it then is. `reopened`: an event says that what hid it is over."""
    asked_at = now()
    with within_limits(context, row.installation_id):
        whereabouts = locate(context, row, hint)
    found = whereabouts.found
    if found:
        _identify_holder(context, row, found)
    with context.database.begin() as session:
        current = update_if(session, RepositoryRow, row.id, private=RepositoryRow.private)  # for the lock
        if current is None:
            raise NotYetError(0)  # another task has merged it
        is_doubted = not reopened and _was_just_hidden(current, context.settings)
        _record(session, current, whereabouts, is_doubted)
    is_served = bool(found and found.has_app) and context.settings.serves(current.name)
    if is_served:
        with visit(context, current) as remote:
            refresh_config(context, current, remote)
    with context.database.begin() as session:
        is_public = is_served and not current.private and not is_doubted
        if current.confirmed_at and not is_public:
            withdraw_mentions(session, current)
        update_if(session, RepositoryRow, row.id, confirmed_at=asked_at if is_public else None)
    return current


def _was_just_hidden(row: RepositoryRow, settings: ServerSettings) -> bool:
    return row.hidden_at is not None and row.hidden_at > after(-LAG_TICKS * settings.retry_seconds)


def _identify_holder(context: GitHubContext, row: RepositoryRow, found: Found) -> None:
    """A row without an id that has the name may be this same repository's."""
    with context.database() as session:
        holder = holder_of(session, found.repository.full_name)
    if holder and holder.id != row.id and holder.github_id is None:
        confirm(context, holder)


def _record(session: Session, row: RepositoryRow, whereabouts: Whereabouts, is_doubted: bool) -> None:
    found = whereabouts.found
    if found:
        _take_name(session, row, found)
        row.private = found.repository.private or (row.private and is_doubted)
        row.installation_id = found.installation_id
    elif whereabouts.name_is_taken:
        release_name(session, row)
    if found and found.has_app:
        if row.missing_since:
            for issue_id in session.scalars(
                select(IssueRow.id).filter_by(repository_id=row.id, state="failed")
            ).all():
                request_publishing(session, issue_id)
        row.missing_since = None
    elif row.missing_since is None:
        log.warning("%s: it is deleted, or has the App no longer", row.name)
        row.missing_since = now()


def _take_name(session: Session, row: RepositoryRow, found: Found) -> None:
    shown = found.repository
    twin = known_repository(session, shown) if shown.id else None
    if twin and twin.id != row.id:
        merge_repositories(session, row, twin)
    holder = holder_of(session, shown.full_name)
    if holder and holder.id != row.id:
        release_name(session, holder)
        withdraw_mentions(session, holder)
    row.github_id = shown.id
    rename(session, row, shown.full_name)
