"""Webhook events, each stored once."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.store.columns import after
from bot.store.database import Database, lock_promptly
from bot.store.tables import DeliveryRow
from bot.store.work import insert

BACKFILL = "backfill"  # an event of our own making, with the payload of an `issues` event


class Delivery(NamedTuple):
    guid: str
    event: str
    payload: bytes


def store_deliveries(
    database: Database, deliveries: Sequence[Delivery], wait_seconds: float = 0
) -> dict[str, int]:
    """Commits them, and gives the row of each that had not come before, by its guid."""
    # Sorted, so that two processes that got the same events can't deadlock.
    rows = [{**each._asdict(), "due_at": after(wait_seconds)} for each in sorted(deliveries)]
    with database.begin() as session:
        lock_promptly(session)
        new = (
            insert(session, DeliveryRow).on_conflict_do_nothing().returning(DeliveryRow.guid, DeliveryRow.id)
        )
        return dict(session.connection().execute(new, rows).all())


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
