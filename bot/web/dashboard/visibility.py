"""Asking GitHub, when someone looks, about the repositories whose pages lack its recent word."""

import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait

from sqlalchemy import select
from sqlalchemy.exc import DBAPIError

from bot.store.columns import after, now
from bot.store.database import cause_of
from bot.store.repositories import is_public, is_quiet, is_served
from bot.store.tables import RepositoryRow
from bot.tasks.context import GitHubContext
from bot.tasks.repository_sync import LAG_TICKS, is_in_use, try_to_confirm

PATIENCE_SECONDS = 3  # after this the page is made without them

log = logging.getLogger(__name__)


class VisibilityChecker:
    """The control tasks do this in advance, but not behind a long queue or just after a start."""

    def __init__(self, context: GitHubContext) -> None:
        self.listening_since = now()
        self._context = context
        self._asker = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._asked: dict[int, tuple[float, Future[None]]] = {}

    def confirm_stale(self, patience_seconds: float) -> None:
        asked = [self._ask(row_id) for row_id in self._stale_ids()]
        if asked:
            deadline = max(started for started, _ in asked) + patience_seconds
            wait([answer for _, answer in asked], timeout=max(0, deadline - time.monotonic()))

    def _stale_ids(self) -> list[int]:
        settings = self._context.settings
        is_fresh = is_public(settings) & (RepositoryRow.confirmed_at >= self.listening_since)
        just_hidden = RepositoryRow.hidden_at > after(-LAG_TICKS * settings.retry_seconds)
        query = select(RepositoryRow.id).filter_by(private=False, missing_since=None)
        query = query.where(
            is_served(settings), ~is_quiet(), ~is_fresh, just_hidden.is_not(True), is_in_use()
        )
        with self._context.database() as session:
            return list(session.scalars(query))

    def _ask(self, row_id: int) -> tuple[float, Future[None]]:
        """At most once a tick, however many look."""
        with self._lock:
            last = self._asked.get(row_id)
            if last is None or (
                last[1].done() and time.monotonic() - last[0] > self._context.settings.retry_seconds
            ):
                self._asked[row_id] = time.monotonic(), self._asker.submit(self._confirm, row_id)
            return self._asked[row_id]

    def _confirm(self, row_id: int) -> None:
        try:
            try_to_confirm(self._context, row_id)
        except DBAPIError as error:
            log.error("repository %d is not confirmed, as the database failed: %s", row_id, cause_of(error))
