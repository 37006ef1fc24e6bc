"""Finds the repositories that watch tests. The App hears of no push, so each sweep reads their files anew."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from bot.github.api import GitHubError
from bot.github.events import Installation, Repository, RepositoryEvent
from bot.repository_config import PATH
from bot.store.repositories import known_repository
from bot.tasks.context import Context
from bot.tasks.github_calls import NotYetError, refresh_config, visit, within_limits
from bot.tasks.repository_events import repository_of

log = logging.getLogger(__name__)


def read_watch_lists(context: Context) -> None:
    with _or_as_last_read("the App's installations"):
        for installation_id in context.github.installations():
            with _or_as_last_read(f"installation {installation_id}"):
                _read_installation(context, installation_id)


def _read_installation(context: Context, installation_id: int) -> None:
    with within_limits(context, installation_id):
        repositories = context.github.repositories(installation_id)
    for shown in repositories:
        if context.settings.serves(shown.full_name):
            with _or_as_last_read(shown.full_name):
                _read_repository(context, installation_id, shown)


def _read_repository(context: Context, installation_id: int, shown: Repository) -> None:
    with context.database() as session:
        known = known_repository(session, shown)
    # A repository that has no business with the bot gets no row.
    if not (known and (known.config or {}).get("watch")):
        with (
            within_limits(context, installation_id),
            context.github.repository(installation_id, shown.full_name) as remote,
        ):
            if b"watch" not in (remote.read_file(PATH) or b""):
                return
    event = RepositoryEvent(action="watched", repository=shown, installation=Installation(id=installation_id))
    row = repository_of(context, event)
    with visit(context, row) as remote:
        refresh_config(context, row, remote)


@contextmanager
def _or_as_last_read(what: str) -> Iterator[None]:
    try:
        yield
    except GitHubError as error:
        log.warning("%s: the `watch` lists stay as they were last read: %s", what, error)
    except NotYetError:
        log.warning("%s: the `watch` lists stay as they were last read, as GitHub's rate limit holds", what)
