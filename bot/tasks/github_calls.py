"""Calls GitHub from a task, within its rate limits and with retries, and reads a repository's config."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bot.github.api import GitHubError
from bot.github.repository import RemoteRepository
from bot.repository_config import PATH, ConfigError, RepositoryConfig, parse_config
from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.follow_ups import withdraw_mentions
from bot.store.issues import request_publishing
from bot.store.marks import count_write, hold_off, seconds_held_off
from bot.store.tables import ControlWork, IssueRow, RepositoryRow
from bot.store.work import LONGEST_WAIT_SECONDS, backoff, update_if_held
from bot.tasks.dispatch import Context, GitHubContext

# With waits that double up to an hour, this sits out most of a day of GitHub's being down.
MAX_REFUSALS = 30
# A new issue may be unknown to GitHub's replicas for a moment. After that it is out of our sight.
MAX_NOT_FOUND = 4
TICKS_AFTER_A_LIMIT = 6  # where a limit names no wait, GitHub asks for a minute

log = logging.getLogger(__name__)
# GitHub answers 404 for much else than a deleted file, so one that holds the bot back must stay away so long.
MISSING_TICKS = 30


class NotYetError(Exception):
    """Nothing failed, but the work must wait."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


def out_of_reach() -> GitHubError:
    """As GitHub would answer, if it could be asked by id."""
    return GitHubError("the repository is deleted, or has the App no longer", HTTPStatus.NOT_FOUND)


@contextmanager
def visit(
    context: GitHubContext, repository: RepositoryRow, *, pull_requests: bool = False
) -> Iterator[RemoteRepository]:
    if repository.is_nameless:
        raise out_of_reach()
    installation_id = repository.installation_id
    with (
        within_limits(context, installation_id),
        context.github.repository(installation_id, repository.name, pull_requests=pull_requests) as remote,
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


def reserve_write(session: Session, installation_id: int, settings: ServerSettings) -> None:
    """Raises NotYetError if one more write would go past the pace."""
    if wait := count_write(session, installation_id, settings):
        raise NotYetError(wait)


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


def refresh_config(
    context: GitHubContext, repository: RepositoryRow, remote: RemoteRepository
) -> RepositoryConfig:
    """The last good one. `repository` is brought up to date, with any mistake, in the database too."""
    content = remote.read_file(PATH)
    stored = repository.config, repository.config_mistake, repository.config_missing_since
    good, mistake, missing_since = None, None, None
    if content is not None:
        try:
            good = parse_config(content).model_dump(mode="json", exclude_defaults=True)
        except ConfigError as error:
            good, mistake = repository.config, str(error)
    elif not _may_be_deleted(context, repository, remote):
        log.warning("%s: %s is not found, and stays in force for now", repository.name, PATH)
        good, mistake, missing_since = repository.config, repository.config_mistake, stored[2] or now()
    config = RepositoryConfig.model_validate(good or {})
    if (good, mistake, missing_since) != stored:
        if mistake:
            log.warning("%s: the bot is quiet, as %s has a mistake: %r", repository.name, PATH, mistake)
        with context.database.begin() as session:
            values = {"config": good, "config_mistake": mistake, "config_missing_since": missing_since}
            session.execute(update(RepositoryRow).filter_by(id=repository.id).values(values))
            if repository.config_mistake and not mistake:
                _resume(session, repository)
            if (repository.config or {}).get("shadow") and not config.shadow:
                _update_old_comments(session, repository)
            if config.shadow or mistake:
                withdraw_mentions(session, repository)
        repository.config, repository.config_mistake = good, mistake
        repository.config_missing_since = missing_since
    return config


def _may_be_deleted(context: GitHubContext, repository: RepositoryRow, remote: RemoteRepository) -> bool:
    if not (repository.config_mistake or RepositoryConfig.model_validate(repository.config or {}).holds_back):
        return True
    since = repository.config_missing_since
    if since is None or since > after(-MISSING_TICKS * context.settings.retry_seconds):
        return False
    return repository.github_id in (None, remote.describe().id)  # which raises if all of it is out of sight


def _update_old_comments(session: Session, repository: RepositoryRow) -> None:
    """Those from before shadow mode, which may have been retracted or withdrawn since."""
    held = select(IssueRow.id).filter_by(repository_id=repository.id, state="shadow")
    for issue_id in session.scalars(held.where(IssueRow.commented_at.is_not(None))).all():
        request_publishing(session, issue_id)


def _resume(session: Session, repository: RepositoryRow) -> None:
    """What the mistake held back is decided by the fixed file."""
    for issue_id in session.scalars(
        select(IssueRow.id).filter_by(repository_id=repository.id, state="held")
    ).all():
        request_publishing(session, issue_id)
    session.execute(
        update(IssueRow).filter_by(repository_id=repository.id, deferred=True).values(reread_at=None)
    )
