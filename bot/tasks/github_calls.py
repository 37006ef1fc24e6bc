"""The steps that the tasks share to call GitHub: rate limits, leases, retries and reading the config."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Literal

from sqlalchemy import update
from sqlalchemy.orm import Session

from bot.github.api import GitHubError
from bot.github.events import EventComment
from bot.github.repository import RemoteRepository
from bot.github.thread import IssueThread
from bot.repository_config import PATH, ConfigError, RepositoryConfig, parse_config
from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.follow_ups import withdraw_mentions
from bot.store.issues import request_publishing_where
from bot.store.marks import count_write, is_paused, rate_limit_wait, set_rate_limit
from bot.store.tables import ControlWork, IssueRow, OrphanRow, PullRequestRow, RepositoryRow
from bot.store.work import LONGEST_WAIT_SECONDS, C, acquire, backoff, update_if_held
from bot.tasks.dispatch import Context, GitHubContext

log = logging.getLogger(__name__)

# The waits double up to an hour, so this many retries outlast a GitHub outage of most of a day.
MAX_REFUSALS = 30
# GitHub's replicas may answer 404 for a new issue for a moment. A lasting 404 means that we can't see it.
MAX_NOT_FOUND = 4
TICKS_AFTER_A_LIMIT = 6  # where a limit names no wait, GitHub asks for a minute
# A 404 needn't mean deleted, so a config file that restricts the bot stays in force for this many ticks.
MISSING_TICKS = 30


class NotYetError(Exception):
    """Nothing failed, but the task must stop and run again after `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds


class LostLeaseError(NotYetError):
    """Another task has taken the row, so this one must not write. Postponing the row then changes nothing."""

    def __init__(self) -> None:
        super().__init__(0)


def repository_missing_error() -> GitHubError:
    """Return the 404 to raise, without asking GitHub, for a repository that we can no longer reach."""
    return GitHubError("the repository is deleted, or has the App no longer", HTTPStatus.NOT_FOUND)


@contextmanager
def open_remote(
    context: GitHubContext, repository: RepositoryRow, *, pull_requests: bool = False
) -> Iterator[RemoteRepository]:
    if repository.is_nameless:
        raise repository_missing_error()
    installation_id = repository.installation_id
    with (
        within_rate_limit(context, installation_id),
        context.github.repository(installation_id, repository.name, pull_requests=pull_requests) as remote,
    ):
        yield remote


@contextmanager
def within_rate_limit(context: GitHubContext, installation_id: int) -> Iterator[None]:
    """Raise NotYetError while the installation is rate-limited, and record any limit that the block hits."""
    with context.database() as session:
        if seconds := rate_limit_wait(session, installation_id):
            raise NotYetError(seconds)
    try:
        yield
    except GitHubError as error:
        if error.asked_wait is not None:  # the limit is the installation's, so all its issues wait
            wait = error.asked_wait or TICKS_AFTER_A_LIMIT * context.settings.retry_seconds
            with context.database.begin() as session:
                set_rate_limit(session, installation_id, min(wait, LONGEST_WAIT_SECONDS))
        raise


def reserve_write(session: Session, installation_id: int, settings: ServerSettings) -> None:
    """Count one write to GitHub, or raise NotYetError if it would exceed our limits on writes."""
    if wait := count_write(session, installation_id, settings):
        raise NotYetError(wait)


def acquire_unless_paused(context: Context, table: type[C], row_id: int) -> C | None:
    """Lease a due row to this task. Return None if it is not due, or posting is paused."""
    with context.database.begin() as session:
        if is_paused(session):
            return None
        return acquire(session, table, row_id, context.settings.task_lease_seconds)


def raise_if_paused(context: Context) -> None:
    with context.database() as session:
        if is_paused(session):
            raise NotYetError(0)


def prepare_write(context: Context, row: ControlWork, installation_id: int) -> None:
    """Renew the row's lease and reserve one write to GitHub. Raise NotYetError if either is refused."""
    with context.database.begin() as session:
        # Long reading may have outlasted the lease, and then another task is about to write.
        if not update_if_held(session, row, due_at=after(context.settings.task_lease_seconds)):
            raise LostLeaseError
        reserve_write(session, installation_id, context.settings)


def end_attempt(
    context: Context, row: IssueRow | PullRequestRow | OrphanRow, note: str | None, **values: object
) -> Literal["done", "requested-again", "lease-lost"]:
    """End the row's lease and store `note` and `values`.

    If a new request came meanwhile, leave out `values` and make the row due again.
    """
    reset: dict[str, object] = {"note": note, "failures": 0, "unfinished": 0}
    no_new_request = type(row).requests == row.requests
    values.setdefault("due_at", None)
    with context.database.begin() as session:
        if update_if_held(session, row, no_new_request, **reset, **values):
            return "done"
        if update_if_held(session, row, due_at=now(), **reset):
            return "requested-again"
    return "lease-lost"


def postpone(context: Context, row: ControlWork, seconds: float, **values: object) -> None:
    with context.database.begin() as session:
        update_if_held(session, row, due_at=after(seconds), unfinished=0, **values)


def schedule_retry(context: Context, row: ControlWork, name: str, error: GitHubError) -> bool:
    """Postpone the row with backoff after an error from GitHub. Return False if it is time to give up."""
    failures = row.failures + 1
    limit = MAX_NOT_FOUND if error.status == HTTPStatus.NOT_FOUND else MAX_REFUSALS
    if error.is_permanent or failures >= limit:
        return False
    # Always wait: GitHub may have stored our comment despite a 502, and needs time to list it.
    asked_wait = min(error.asked_wait or 0, LONGEST_WAIT_SECONDS)
    wait = max(backoff(context.settings.retry_seconds, failures), asked_wait)
    log.warning("%s: trying again in %.0f s: %s", name, wait, error)
    postpone(context, row, wait, failures=failures, note=str(error))
    return True


def delete_duplicate_comments(thread: IssueThread, ours: dict[str, list[EventComment]]) -> None:
    """Keep only our first comment with each marker. We post twice if GitHub is slow to list the first."""
    for comments in ours.values():
        for extra in comments[1:]:
            thread.delete(extra.id)


def update_comment(
    thread: IssueThread, body: str, listed: EventComment | None, stored_id: int | None
) -> int | None:
    """Edit our comment, the `listed` one or else `stored_id`, and return its id, or None if there is none."""
    if listed and listed.body == body:
        return listed.id
    # A stored comment that GitHub doesn't list is either deleted or too new. The edit tells which.
    comment_id = listed.id if listed else stored_id
    return comment_id if comment_id and thread.edit(comment_id, body) else None


def refresh_config(
    context: GitHubContext, repository: RepositoryRow, remote: RemoteRepository
) -> RepositoryConfig:
    """Read the repository's config file from GitHub, and return the last valid configuration.

    Store that and any mistake in the file, both in the database and on `repository`. If a mistake or shadow
    mode has begun or ended, ask for the comments that this affects to be published again.
    """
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
        good, mistake = repository.config, repository.config_mistake
        missing_since = repository.config_missing_since or now()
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
                # Comments from before shadow mode may have been retracted or withdrawn since.
                has_comment = (IssueRow.state == "shadow") & IssueRow.commented_at.is_not(None)
                request_publishing_where(session, IssueRow.repository_id == repository.id, has_comment)
            if config.shadow or mistake:
                withdraw_mentions(session, repository)
        repository.config, repository.config_mistake = good, mistake
        repository.config_missing_since = missing_since
    return config


def _may_be_deleted(context: GitHubContext, repository: RepositoryRow, remote: RemoteRepository) -> bool:
    """Return whether to accept that a missing config file was deleted, and go back to the defaults."""
    if not (
        repository.config_mistake
        or RepositoryConfig.model_validate(repository.config or {}).restricts_posting
    ):
        return True
    since = repository.config_missing_since
    if since is None or since > after(-MISSING_TICKS * context.settings.retry_seconds):
        return False
    return repository.github_id in (None, remote.describe().id)  # raises if the whole repository is gone


def _resume(session: Session, repository: RepositoryRow) -> None:
    """Publish or reread the issues that were waiting for the configuration to be fixed."""
    in_repository = IssueRow.repository_id == repository.id
    request_publishing_where(session, in_repository, IssueRow.state == "held")
    session.execute(update(IssueRow).where(in_repository, IssueRow.deferred).values(reread_at=None))
