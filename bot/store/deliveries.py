"""Webhook events, each stored once."""

import json
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bot.github.events import VisibilityChange, visibility_change_in
from bot.masking import storable
from bot.store.columns import after, now
from bot.store.database import Database, lock_promptly
from bot.store.repositories import hide
from bot.store.tables import DeliveryRow, IssueRow, RepositoryRow
from bot.store.work import insert

BACKFILL = "backfill"  # an event of our own making, with the payload of an `issues` event
PEOPLES_TEXT = ("title", "body", "from")


class Delivery(NamedTuple):
    guid: str
    event: str
    payload: bytes
    withdrawal: VisibilityChange | None = None


def prepare_delivery(guid: str, event: str, payload: dict[str, Any]) -> Delivery:
    """With people's text made fit to store."""
    masked = json.loads(json.dumps(payload), object_hook=_with_storable_text)
    return Delivery(
        guid, event, json.dumps(masked, separators=(",", ":")).encode(), visibility_change_in(event, masked)
    )


def _with_storable_text(fields: dict[str, Any]) -> dict[str, Any]:
    return fields | {
        name: storable(fields[name]) for name in PEOPLES_TEXT if isinstance(fields.get(name), str)
    }


def store_deliveries(
    database: Database, deliveries: Sequence[Delivery], wait_seconds: float = 0
) -> dict[str, int]:
    """Commits them, and gives the row of each that had not come before, by its guid."""
    # Sorted, so that two processes that got the same events can't deadlock.
    rows = [
        {"guid": each.guid, "event": each.event, "payload": each.payload, "due_at": after(wait_seconds)}
        for each in sorted(deliveries, key=lambda each: each.guid)
    ]
    with database.begin() as session:
        lock_promptly(session)
        new = (
            insert(session, DeliveryRow).on_conflict_do_nothing().returning(DeliveryRow.guid, DeliveryRow.id)
        )
        ids: dict[str, int] = dict(session.connection().execute(new, rows).all())
        for each in deliveries:
            if each.withdrawal and each.guid in ids:
                _withdraw(session, each.withdrawal)
        return ids


def _withdraw(session: Session, withdrawal: VisibilityChange) -> None:
    """Takes it off the public pages now, however long the event then waits in the queue."""
    if withdrawal.issue_id:
        issue = update(IssueRow).filter_by(github_id=withdrawal.issue_id, missing_since=None)
        session.execute(issue.values(missing_since=now()))
    if withdrawal.installation_id:
        hide(session, RepositoryRow.installation_id == withdrawal.installation_id)
    if repositories := withdrawal.repositories:
        by_id = RepositoryRow.github_id.in_([each.id for each in repositories if each.id])
        by_name = RepositoryRow.key.in_([each.full_name.lower() for each in repositories])
        has_ids = all(each.id for each in repositories)
        hide(session, by_id | (by_name & RepositoryRow.github_id.is_(None) if has_ids else by_name))


class Inbox:
    """Commits together the deliveries that arrive together.

    Left to SQLite, waiting writers sleep and poll, and in a burst an unlucky one loses for seconds.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._waiting: deque[tuple[Delivery, Future[int | None]]] = deque()
        self._writer = ThreadPoolExecutor(1)

    def store(self, delivery: Delivery) -> int | None:
        """Returns once it is committed: with its row's id, or None if it came before."""
        stored: Future[int | None] = Future()
        self._waiting.append((delivery, stored))
        self._writer.submit(self._commit_waiting)
        return stored.result()

    def _commit_waiting(self) -> None:
        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not batch:
            return
        try:
            ids = store_deliveries(self._database, [delivery for delivery, _ in batch])
        except Exception as error:
            for _, stored in batch:
                stored.set_exception(error)
        else:
            for delivery, stored in batch:
                stored.set_result(ids.pop(delivery.guid, None))


def stored_guids(session: Session, guids: Sequence[str]) -> set[str]:
    stored: set[str] = set()
    remaining = iter(guids)
    while batch := list(islice(remaining, 1000)):  # a statement takes only so many values
        stored.update(session.scalars(select(DeliveryRow.guid).where(DeliveryRow.guid.in_(batch))))
    return stored
