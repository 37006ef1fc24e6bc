"""Asks GitHub what a repository is called now, whether it is public and whether it still has the App.

Which repository an event is about, and what events about repositories and installations lead to.

Fetching an issue by its address, and making sure that it is the one on record.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

from sqlalchemy import ColumnElement, exists, select
from sqlalchemy.orm import Session

from bot.github.api import GitHubError
from bot.github.events import EventIssue, InstallationEvent, Repository, RepositoryEvent
from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.follow_ups import withdraw_mentions
from bot.store.issues import request_publishing
from bot.store.maintenance import erase_issues, flush_log
from bot.store.repositories import (
    add_repository,
    has_watch_list,
    holder_of,
    known_repository,
    merge_repositories,
    release_name,
    rename,
)
from bot.store.sweeps.schedule import forget_watched_tests
from bot.store.tables import NAMELESS, IssueRow, RepositoryRow
from bot.store.work import update_if
from bot.tasks.dispatch import CONFIRM, Context, GitHubContext, TaskCall
from bot.tasks.github_calls import NotYetError, out_of_reach, refresh_config, visit, within_limits

log = logging.getLogger(__name__)

T = TypeVar("T")

REFUSALS = (
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.GONE,
    HTTPStatus.UNAVAILABLE_FOR_LEGAL_REASONS,
)
ISSUES_COMPARED = 5
# GitHub's answers may be a minute old, so for that long an event that hides a repository outweighs them.
LAG_TICKS = 6


@dataclass(frozen=True)
class FoundRepository:
    repository: Repository
    installation_id: int
    has_app: bool  # a token reads a public repository without it too


@dataclass(frozen=True)
class RepositoryLookup:
    found: FoundRepository | None
    name_is_taken: bool = False  # by another repository


def locate(context: GitHubContext, row: RepositoryRow, hint: RepositoryEvent | None) -> RepositoryLookup:
    """`hint` is an event that may tell where it has gone. Raises GitHubError."""
    installation_id = hint.installation.id if hint else row.installation_id
    at_name = None if row.is_nameless else _found_at(context, row.name, installation_id)
    if at_name and _is_same(context, row, at_name):
        return RepositoryLookup(at_name)
    return RepositoryLookup(
        _found_by_id(context, row, installation_id, hint), name_is_taken=at_name is not None
    )


def _found_by_id(
    context: GitHubContext, row: RepositoryRow, installation_id: int, hint: RepositoryEvent | None
) -> FoundRepository | None:
    if (github_id := row.github_id) is None:
        return None
    found = _found_at(context, hint.repository.full_name, installation_id) if hint else None
    if not (found and found.repository.id == github_id):
        listed = _unless_refused(lambda: context.github.repository_by_id(installation_id, github_id))
        found = FoundRepository(listed, installation_id, has_app=True) if listed else None
    return found


def _found_at(context: GitHubContext, name: str, usual_installation: int) -> FoundRepository | None:
    """GitHub redirects a former name, until another repository takes it."""

    def describe() -> Repository:
        with context.github.repository(installation_id or usual_installation, name) as remote:
            return remote.describe()

    installation_id = _unless_refused(lambda: context.github.installation_of(name))
    repository = _unless_refused(describe)
    if repository is None:
        return None
    return FoundRepository(
        repository, installation_id or usual_installation, has_app=installation_id is not None
    )


def _is_same(context: GitHubContext, row: RepositoryRow, found: FoundRepository) -> bool:
    if row.github_id:
        return row.github_id == found.repository.id
    # Without its id, a repository is known by those of its issues.
    oldest = select(IssueRow).filter_by(repository_id=row.id, missing_since=None).order_by(IssueRow.id)
    with context.database() as session:
        known = oldest.where(IssueRow.github_id.is_not(None), IssueRow.state != "gone")
        issues = session.scalars(known.limit(ISSUES_COMPARED)).all()
    return not any(_is_foreign(context, issue, found) for issue in issues)


def _is_foreign(context: GitHubContext, issue: IssueRow, found: FoundRepository) -> bool:
    name = found.repository.full_name
    try:
        with context.github.repository(found.installation_id, name) as remote:
            shown = remote.thread(issue.number).look()
    except GitHubError as error:
        if not _is_refusal(error):
            raise
        # It may only have been transferred out of sight, but private text is not published on a guess.
        return not error.is_gone and issue.repository.private and not found.repository.private
    was_transferred = (shown.repository_name or name).lower() != name.lower()
    return shown.id != issue.github_id and not was_transferred


def _unless_refused(ask: Callable[[], T]) -> T | None:
    try:
        return ask()
    except GitHubError as error:
        if _is_refusal(error):
            return None
        raise


def _is_refusal(error: GitHubError) -> bool:
    return error.status in REFUSALS and error.asked_wait is None


def is_in_use() -> ColumnElement[bool]:
    ours = IssueRow.taken_up_at.is_not(None) | IssueRow.deferred
    has_issues = exists().where(IssueRow.repository_id == RepositoryRow.id, ours)
    return has_issues | has_watch_list() | RepositoryRow.config_mistake.is_not(None)


def confirm_task(context: Context, repository_id: int | None = None) -> None:
    """The chore. Each repository is a task of its own, so that events get their turn in between."""
    if repository_id is not None:
        try_to_confirm(context, repository_id)
        return
    with context.database() as session:
        ids = session.scalars(select(RepositoryRow.id).where(is_in_use())).all()
    for row_id in ids:
        context.send(TaskCall(CONFIRM, row_id))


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


def _identify_holder(context: GitHubContext, row: RepositoryRow, found: FoundRepository) -> None:
    """A row without an id that has the name may be this same repository's."""
    with context.database() as session:
        holder = holder_of(session, found.repository.full_name)
    if holder and holder.id != row.id and holder.github_id is None:
        confirm(context, holder)


def _record(session: Session, row: RepositoryRow, whereabouts: RepositoryLookup, is_doubted: bool) -> None:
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


def _take_name(session: Session, row: RepositoryRow, found: FoundRepository) -> None:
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


def repository_of(context: Context, event: RepositoryEvent) -> RepositoryRow:
    """An event may be late, so GitHub is asked where it differs from the record, and only then."""
    shown = event.repository
    row = _known(context, event) or _first_met(context, event)
    has_moved = (row.name, row.installation_id) != (shown.full_name, event.installation.id)
    if has_moved or row.missing_since or (row.private and not shown.private):
        row = confirm(context, row, event)
    if shown.private and not row.private:  # only GitHub's answer undoes this
        with context.database.begin() as session:
            row = update_if(session, RepositoryRow, row.id, private=True) or row
            withdraw_mentions(session, row)
    return row


def follow_repository(context: Context, event: RepositoryEvent) -> None:
    _identify_earlier_rows(context, event)
    with context.database() as session:
        row, holder = (
            known_repository(session, event.repository),
            holder_of(session, event.repository.full_name),
        )
    if row is None and holder:
        holder = confirm(context, holder)
        row = holder if holder.github_id is None and holder.missing_since else None
    if row and event.action == "deleted":
        _erase(context, row)
    elif row:
        # The event that hid it has been heard; GitHub's answer decides, unless it may lag behind that event.
        confirm(context, row, event, reopened=event.action in ("publicized", "transferred"))
        if event.repository.private:
            repository_of(context, event)


def follow_installation(context: Context, event: InstallationEvent) -> None:
    # After a new installation, the missing ones still have the old one's id.
    concerned = (RepositoryRow.installation_id == event.installation.id) | RepositoryRow.missing_since.is_not(
        None
    )
    reopened = event.action in ("created", "unsuspend", "added")
    for row in _rows(context, concerned & is_in_use()):
        confirm(context, row, reopened=reopened and not row.private)


def _known(context: Context, event: RepositoryEvent) -> RepositoryRow | None:
    with context.database() as session:
        return known_repository(session, event.repository)


def _first_met(context: Context, event: RepositoryEvent) -> RepositoryRow:
    shown, installation_id = event.repository, event.installation.id
    _identify_earlier_rows(context, event)
    for holder in _rows(context, RepositoryRow.key == shown.full_name.lower()):
        if holder.github_id != shown.id:
            confirm(context, holder)
    with context.database.begin() as session:
        if row := add_repository(session, shown, installation_id):
            return row
        holder_now = holder_of(session, shown.full_name)
        if holder_now and holder_now.github_id is None:
            return holder_now  # GitHub shows nothing there, so the two can't be told apart yet
        # The name is another's by now, or was before. `confirm` looks for this one by its id.
        nameless = shown.model_copy(update={"full_name": f"{shown.full_name}{NAMELESS}{shown.id}"})
        if row := add_repository(session, nameless, installation_id):
            release_name(session, row)
            return row
    raise NotYetError(0)


def _identify_earlier_rows(context: Context, event: RepositoryEvent) -> None:
    """Any of those that have no id yet may be this repository, under a former name."""
    if event.repository.id or event.action == "renamed":
        unidentified = RepositoryRow.github_id.is_(None) & RepositoryRow.missing_since.is_(None)
        for row in _rows(context, unidentified & is_in_use()):
            confirm(context, row)


def _erase(context: Context, row: RepositoryRow) -> None:
    with context.database.begin() as session:
        if current := update_if(session, RepositoryRow, row.id, config_mistake=None):
            withdraw_mentions(session, current)
            release_name(session, current)
            erase_issues(session, IssueRow.repository_id == row.id)
            forget_watched_tests(session, RepositoryRow.id == row.id)
    flush_log(context.database)


def _rows(context: Context, which: ColumnElement[bool]) -> list[RepositoryRow]:
    with context.database() as session:
        return list(session.scalars(select(RepositoryRow).where(which)))


class IssueGoneError(Exception):
    def __init__(self, reason: str, moved_to: str | None = None) -> None:
        super().__init__(reason)
        self.moved_to = moved_to


def transferred(place: str) -> IssueGoneError:
    return IssueGoneError(f"the issue was transferred to {place}", place)


def fetch_current_issue(context: Context, issue: IssueRow) -> EventIssue:
    """Raises IssueGoneError, GitHubError, or NotYetError once the record has the repository's new name."""
    try:
        with visit(context, issue.repository) as remote:
            shown = remote.thread(issue.number).look()
    except GitHubError as error:
        if error.is_gone or error.status == HTTPStatus.NOT_FOUND:
            _check_address(context, issue)
        if error.is_gone:
            raise IssueGoneError(str(error)) from None
        raise
    place = f"{shown.repository_name or issue.repository.name}#{shown.number}"
    is_elsewhere = place.lower() != issue.source.lower()
    is_another = None not in (shown.id, issue.github_id) and shown.id != issue.github_id
    if is_elsewhere or is_another:
        repository = _check_address(context, issue)
        if repository.missing_since:
            raise out_of_reach()
        if is_elsewhere:
            raise transferred(place)
    return shown


def _check_address(context: Context, issue: IssueRow) -> RepositoryRow:
    """The answer may have come from another repository, which has taken the name."""
    repository = confirm(context, issue.repository)
    if repository.is_nameless:
        raise out_of_reach()
    if repository.key != issue.repository.key:
        raise NotYetError(0)
    return repository
