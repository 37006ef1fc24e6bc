"""Finding a repository on GitHub, which may have been renamed, moved or replaced under its name."""

from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import TypeVar

from sqlalchemy import select

from bot.github.api import GitHubError
from bot.github.events import Repository, RepositoryEvent
from bot.store.tables import IssueRow, RepositoryRow
from bot.tasks.context import GitHubContext

T = TypeVar("T")

REFUSALS = (
    HTTPStatus.FORBIDDEN,
    HTTPStatus.NOT_FOUND,
    HTTPStatus.GONE,
    HTTPStatus.UNAVAILABLE_FOR_LEGAL_REASONS,
)
ISSUES_COMPARED = 5


@dataclass(frozen=True)
class Found:
    repository: Repository
    installation_id: int
    has_app: bool  # a token reads a public repository without it too


@dataclass(frozen=True)
class Whereabouts:
    found: Found | None
    name_is_taken: bool = False  # by another repository


def locate(context: GitHubContext, row: RepositoryRow, hint: RepositoryEvent | None) -> Whereabouts:
    """`hint` is an event that may tell where it has gone. Raises GitHubError."""
    installation_id = hint.installation.id if hint else row.installation_id
    at_name = None if row.is_nameless else _found_at(context, row.name, installation_id)
    if at_name and _is_same(context, row, at_name):
        return Whereabouts(at_name)
    return Whereabouts(_found_by_id(context, row, installation_id, hint), name_is_taken=at_name is not None)


def _found_by_id(
    context: GitHubContext, row: RepositoryRow, installation_id: int, hint: RepositoryEvent | None
) -> Found | None:
    if (github_id := row.github_id) is None:
        return None
    found = _found_at(context, hint.repository.full_name, installation_id) if hint else None
    if not (found and found.repository.id == github_id):
        listed = _unless_refused(lambda: context.github.repository_by_id(installation_id, github_id))
        found = Found(listed, installation_id, has_app=True) if listed else None
    return found


def _found_at(context: GitHubContext, name: str, usual_installation: int) -> Found | None:
    """GitHub redirects a former name, until another repository takes it."""

    def describe() -> Repository:
        with context.github.repository(installation_id or usual_installation, name) as remote:
            return remote.describe()

    installation_id = _unless_refused(lambda: context.github.installation_of(name))
    repository = _unless_refused(describe)
    if repository is None:
        return None
    return Found(repository, installation_id or usual_installation, has_app=installation_id is not None)


def _is_same(context: GitHubContext, row: RepositoryRow, found: Found) -> bool:
    if row.github_id:
        return row.github_id == found.repository.id
    # Without its id, a repository is known by those of its issues.
    oldest = select(IssueRow).filter_by(repository_id=row.id, missing_since=None).order_by(IssueRow.id)
    with context.database() as session:
        known = oldest.where(IssueRow.github_id.is_not(None), IssueRow.state != "gone")
        issues = session.scalars(known.limit(ISSUES_COMPARED)).all()
    return not any(_is_foreign(context, issue, found) for issue in issues)


def _is_foreign(context: GitHubContext, issue: IssueRow, found: Found) -> bool:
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
