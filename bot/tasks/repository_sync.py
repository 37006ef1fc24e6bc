"""Keeping each repository's name, visibility and installation in step with GitHub.

A name can pass to another repository, so this also checks that a fetched issue is the stored one.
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
from bot.store.issues import request_publishing_where
from bot.store.maintenance import erase_issues, purge_deleted_text
from bot.store.repositories import (
    add_repository,
    has_watch_list,
    known_repository,
    merge_repositories,
    release_name,
    rename,
    repository_named,
)
from bot.store.sweeps.schedule import forget_watched_tests
from bot.store.tables import NAMELESS, IssueRow, RepositoryRow
from bot.store.work import update_if
from bot.tasks.dispatch import CONFIRM, Context, GitHubContext, TaskCall
from bot.tasks.github_calls import (
    NotYetError,
    open_remote,
    refresh_config,
    repository_missing_error,
    within_rate_limit,
)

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


class IssueGoneError(Exception):
    def __init__(self, reason: str, moved_to: str | None = None) -> None:
        super().__init__(reason)
        self.moved_to = moved_to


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
    """Find the repository on GitHub by name, or else by id. The event `hint` may give its new name."""
    installation_id = hint.installation.id if hint else row.installation_id
    at_name = None if row.is_nameless else _found_at(context, row.name, installation_id)
    if at_name and _is_same(context, row, at_name):
        return RepositoryLookup(at_name)
    by_id = _found_by_id(context, row, installation_id, hint)
    return RepositoryLookup(by_id, name_is_taken=at_name is not None)


def _found_by_id(
    context: GitHubContext, row: RepositoryRow, installation_id: int, hint: RepositoryEvent | None
) -> FoundRepository | None:
    if (github_id := row.github_id) is None:
        return None
    found = _found_at(context, hint.repository.full_name, installation_id) if hint else None
    if found and found.repository.id == github_id:
        return found
    listed = _unless_refused(lambda: context.github.repository_by_id(installation_id, github_id))
    return FoundRepository(listed, installation_id, has_app=True) if listed else None


def _found_at(context: GitHubContext, name: str, usual_installation: int) -> FoundRepository | None:
    """Return the repository at this name, or None if GitHub refuses. GitHub redirects a free former name."""
    installed_as = _unless_refused(lambda: context.github.installation_of(name))
    installation_id = installed_as or usual_installation

    def describe() -> Repository:
        with context.github.repository(installation_id, name) as remote:
            return remote.describe()

    repository = _unless_refused(describe)
    if repository is None:
        return None
    return FoundRepository(repository, installation_id, has_app=installed_as is not None)


def _is_same(context: GitHubContext, row: RepositoryRow, found: FoundRepository) -> bool:
    if row.github_id:
        return row.github_id == found.repository.id
    # The row has no GitHub id yet, so compare the ids of its issues.
    oldest = select(IssueRow).filter_by(repository_id=row.id, missing_since=None).order_by(IssueRow.id)
    with context.database() as session:
        known = oldest.where(IssueRow.github_id.is_not(None), IssueRow.state != "gone")
        issues = session.scalars(known.limit(ISSUES_COMPARED)).all()
    return not any(_shows_another_repository(context, issue, found) for issue in issues)


def _shows_another_repository(context: GitHubContext, issue: IssueRow, found: FoundRepository) -> bool:
    """Return whether this stored issue shows that `found` is a different repository from its own."""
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
    """Return the SQL condition that a repository has triaged or deferred issues, `watch` or a bad config."""
    ours = IssueRow.taken_up_at.is_not(None) | IssueRow.deferred
    has_issues = exists().where(IssueRow.repository_id == RepositoryRow.id, ours)
    return has_issues | has_watch_list() | RepositoryRow.config_mistake.is_not(None)


def confirm_task(context: Context, repository_id: int | None = None) -> None:
    """Update a repository from GitHub. Without an id, send this task for each repository in use.

    Each repository is a task of its own, so that webhook events can be handled in between.
    """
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
    """Update the repository's name, visibility and configuration from GitHub, and return its new row.

    Just after an event has hidden the repository, GitHub's answer that it is public may be stale, and is
    ignored. Pass `reopened` if a later event has made it visible again.
    """
    asked_at = now()
    with within_rate_limit(context, row.installation_id):
        lookup = locate(context, row, hint)
    found = lookup.found
    if found:
        _identify_holder(context, row, found)
    with context.database.begin() as session:
        current = update_if(session, RepositoryRow, row.id, private=RepositoryRow.private)  # for the lock
        if current is None:
            raise NotYetError(0)  # another task has merged it
        may_be_stale = not reopened and _was_just_hidden(current, context.settings)
        _record(session, current, lookup, may_be_stale)
    is_served = bool(found and found.has_app) and context.settings.serves(current.name)
    if is_served:
        with open_remote(context, current) as remote:
            refresh_config(context, current, remote)
    with context.database.begin() as session:
        is_public = is_served and not current.private and not may_be_stale
        if current.confirmed_at and not is_public:
            withdraw_mentions(session, current)
        update_if(session, RepositoryRow, row.id, confirmed_at=asked_at if is_public else None)
    return current


def _was_just_hidden(row: RepositoryRow, settings: ServerSettings) -> bool:
    return row.hidden_at is not None and row.hidden_at > after(-LAG_TICKS * settings.retry_seconds)


def _identify_holder(context: GitHubContext, row: RepositoryRow, found: FoundRepository) -> None:
    """If a row without a GitHub id has the name, identify it first, as it may be this same repository."""
    with context.database() as session:
        holder = repository_named(session, found.repository.full_name)
    if holder and holder.id != row.id and holder.github_id is None:
        confirm(context, holder)


def _record(session: Session, row: RepositoryRow, lookup: RepositoryLookup, may_be_stale: bool) -> None:
    found = lookup.found
    if found:
        _take_name(session, row, found)
        row.private = found.repository.private or (row.private and may_be_stale)
        row.installation_id = found.installation_id
    elif lookup.name_is_taken:
        release_name(session, row)
    if found and found.has_app:
        if row.missing_since:
            request_publishing_where(session, IssueRow.repository_id == row.id, IssueRow.state == "failed")
        row.missing_since = None
    elif row.missing_since is None:
        log.warning("%s: it is deleted, or has the App no longer", row.name)
        row.missing_since = now()


def _take_name(session: Session, row: RepositoryRow, found: FoundRepository) -> None:
    shown = found.repository
    duplicate = known_repository(session, shown) if shown.id else None
    if duplicate and duplicate.id != row.id:
        merge_repositories(session, row, duplicate)
    holder = repository_named(session, shown.full_name)
    if holder and holder.id != row.id:
        release_name(session, holder)
        withdraw_mentions(session, holder)
    row.github_id = shown.id
    rename(session, row, shown.full_name)


def repository_of(context: Context, event: RepositoryEvent) -> RepositoryRow:
    """Return the row of the event's repository, which is added if it is new.

    If the row and the event disagree, update the row from GitHub, because the event may be late.
    """
    shown = event.repository
    with context.database() as session:
        known = known_repository(session, shown)
    row = known or _add_new_repository(context, event)
    has_moved = (row.name, row.installation_id) != (shown.full_name, event.installation.id)
    if has_moved or row.missing_since or (row.private and not shown.private):
        row = confirm(context, row, event)
    if shown.private and not row.private:  # only GitHub's answer undoes this
        with context.database.begin() as session:
            row = update_if(session, RepositoryRow, row.id, private=True) or row
            withdraw_mentions(session, row)
    return row


def handle_repository_event(context: Context, event: RepositoryEvent) -> None:
    _identify_rows_without_id(context, event)
    with context.database() as session:
        row = known_repository(session, event.repository)
        holder = repository_named(session, event.repository.full_name)
    if row is None and holder:
        holder = confirm(context, holder)
        row = holder if holder.github_id is None and holder.missing_since else None
    if row and event.action == "deleted":
        _erase(context, row)
    elif row:
        # Storing the event has already hidden the repository if needed. Now GitHub's answer decides.
        confirm(context, row, event, reopened=event.action in ("publicized", "transferred"))
        if event.repository.private:
            repository_of(context, event)


def handle_installation_event(context: Context, event: InstallationEvent) -> None:
    concerned = RepositoryRow.installation_id == event.installation.id
    # After the App is installed again, the missing repositories still have the old installation's id.
    concerned |= RepositoryRow.missing_since.is_not(None)
    reopened = event.action in ("created", "unsuspend", "added")
    for row in _rows(context, concerned & is_in_use()):
        confirm(context, row, reopened=reopened and not row.private)


def _add_new_repository(context: Context, event: RepositoryEvent) -> RepositoryRow:
    shown, installation_id = event.repository, event.installation.id
    _identify_rows_without_id(context, event)
    for holder in _rows(context, RepositoryRow.key == shown.full_name.lower()):
        if holder.github_id != shown.id:
            confirm(context, holder)
    with context.database.begin() as session:
        if row := add_repository(session, shown, installation_id):
            return row
        holder_now = repository_named(session, shown.full_name)
        if holder_now and holder_now.github_id is None:
            return holder_now  # GitHub shows nothing there, so the two can't be told apart yet
        # Another repository has the name. Store this one without a name; `confirm` will find it by id.
        nameless = shown.model_copy(update={"full_name": f"{shown.full_name}{NAMELESS}{shown.id}"})
        if row := add_repository(session, nameless, installation_id):
            release_name(session, row)
            return row
    raise NotYetError(0)


def _identify_rows_without_id(context: Context, event: RepositoryEvent) -> None:
    """Ask GitHub for the ids that rows lack, because one may be the event's repository under an old name."""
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
    purge_deleted_text(context.database)


def _rows(context: Context, which: ColumnElement[bool]) -> list[RepositoryRow]:
    with context.database() as session:
        return list(session.scalars(select(RepositoryRow).where(which)))


def transferred(place: str) -> IssueGoneError:
    return IssueGoneError(f"the issue was transferred to {place}", place)


def fetch_current_issue(context: Context, issue: IssueRow) -> EventIssue:
    """Fetch the issue from GitHub. Raise IssueGoneError if it was deleted or transferred.

    If its repository was renamed, store the new name and raise NotYetError, so that the task starts again.
    """
    try:
        with open_remote(context, issue.repository) as remote:
            shown = remote.thread(issue.number).look()
    except GitHubError as error:
        if error.is_gone or error.status == HTTPStatus.NOT_FOUND:
            _confirm_name(context, issue)
        if error.is_gone:
            raise IssueGoneError(str(error)) from None
        raise
    place = f"{shown.repository_name or issue.repository.name}#{shown.number}"
    is_elsewhere = place.lower() != issue.source.lower()
    is_another = None not in (shown.id, issue.github_id) and shown.id != issue.github_id
    if is_elsewhere or is_another:
        repository = _confirm_name(context, issue)
        if repository.missing_since:
            raise repository_missing_error()
        if is_elsewhere:
            raise transferred(place)
    return shown


def _confirm_name(context: Context, issue: IssueRow) -> RepositoryRow:
    """Return the refreshed repository, or raise if it no longer has the name that we asked GitHub for."""
    repository = confirm(context, issue.repository)
    if repository.is_nameless:
        raise repository_missing_error()
    if repository.key != issue.repository.key:
        raise NotYetError(0)
    return repository
