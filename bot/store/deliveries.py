"""Webhook events, each stored once."""

from collections.abc import Sequence
from itertools import islice

from sqlalchemy import insert, select
from sqlalchemy.exc import IntegrityError
from sqlalchemy.orm import Session

from bot.store.columns import after
from bot.store.database import Database, engine_of
from bot.store.tables import DeliveryRow

BACKFILL = "backfill"  # an event of our own making, with the payload of an `issues` event
STORE = insert(DeliveryRow).returning(DeliveryRow.id)


def store_delivery(
    database: Database, guid: str, event: str, payload: bytes, wait_seconds: float = 0
) -> int | None:
    """Commits the event and gives its row's id, or None if this delivery came before."""
    values = {"guid": guid, "event": event, "payload": payload, "due_at": after(wait_seconds)}
    try:
        with engine_of(database).begin() as connection:
            return connection.scalar(STORE, values)
    except IntegrityError:
        return None


def stored_guids(session: Session, guids: Sequence[str]) -> set[str]:
    stored: set[str] = set()
    remaining = iter(guids)
    while batch := list(islice(remaining, 1000)):  # a statement takes only so many values
        stored.update(session.scalars(select(DeliveryRow.guid).where(DeliveryRow.guid.in_(batch))))
    return stored
