"""Fetching an issue by its address, and making sure that it is the one on record."""

from http import HTTPStatus

from bot.github.api import GitHubError
from bot.github.events import EventIssue
from bot.store.tables import IssueRow, RepositoryRow
from bot.tasks.context import Context
from bot.tasks.github_calls import NotYetError, out_of_reach, visit
from bot.tasks.repository_sync import confirm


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
