"""Going to GitHub from a task: within its limits, and coming back later if it refuses."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from bot.github.api import GitHubError
from bot.github.repository import RemoteRepository
from bot.store.columns import after
from bot.store.marks import hold_off, seconds_held_off
from bot.store.tables import ControlWork, RepositoryRow
from bot.store.work import LONGEST_WAIT_SECONDS, backoff, update_if_held
from bot.tasks.context import Context, GitHubContext

# With waits that double up to an hour, this sits out most of a day of GitHub's being down.
MAX_REFUSALS = 30
# A new issue may be unknown to GitHub's replicas for a moment. After that it is out of our sight.
MAX_NOT_FOUND = 4
TICKS_AFTER_A_LIMIT = 6  # where a limit names no wait, GitHub asks for a minute

log = logging.getLogger(__name__)


class NotYetError(Exception):
    """Nothing failed, but the work must wait."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def out_of_reach() -> GitHubError:
    """As GitHub would answer, if it could be asked by id."""
    return GitHubError("the repository is deleted, or has the App no longer", HTTPStatus.NOT_FOUND)


@contextmanager
def visit(context: GitHubContext, repository: RepositoryRow) -> Iterator[RemoteRepository]:
    if repository.is_nameless:
        raise out_of_reach()
    installation_id = repository.installation_id
    with (
        within_limits(context, installation_id),
        context.github.repository(installation_id, repository.name) as remote,
    ):
        yield remote


@contextmanager
def within_limits(context: GitHubContext, installation_id: int) -> Iterator[None]:
    with context.database() as session:
        if seconds := seconds_held_off(session, installation_id):
            raise NotYetError(seconds)
    try:
        yield
    except GitHubError as error:
        if error.asked_wait is not None:  # the limit is the installation's, so all its issues wait
            wait = error.asked_wait or TICKS_AFTER_A_LIMIT * context.settings.retry_seconds
            with context.database.begin() as session:
                hold_off(session, installation_id, min(wait, LONGEST_WAIT_SECONDS))
        raise


def put_off(context: Context, row: ControlWork, seconds: float, **values: object) -> None:
    with context.database.begin() as session:
        update_if_held(session, row, due_at=after(seconds), unfinished=0, **values)


def try_again(context: Context, row: ControlWork, name: str, error: GitHubError) -> bool:
    """False if it is time to give up."""
    failures = row.failures + 1
    if error.is_permanent or failures >= (
        MAX_NOT_FOUND if error.status == HTTPStatus.NOT_FOUND else MAX_REFUSALS
    ):
        return False
    # Never at once: a comment that GitHub took, then denied with a 502, needs time to be listed.
    wait = max(
        backoff(context.settings.retry_seconds, failures), min(error.asked_wait or 0, LONGEST_WAIT_SECONDS)
    )
    log.warning("%s: trying again in %.0f s: %s", name, wait, error)
    put_off(context, row, wait, failures=failures, note=str(error))
    return True
