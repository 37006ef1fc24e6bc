"""Webhook events, each stored once."""

from sqlalchemy.exc import IntegrityError

from bot.store.database import Database
from bot.store.tables import DeliveryRow, now


def store_delivery(database: Database, guid: str, event: str, payload: bytes) -> int | None:
    """Commits the event and gives its row's id, or None if this delivery came before."""
    delivery = DeliveryRow(guid=guid, event=event, payload=payload, due_at=now())
    try:
        with database.begin() as session:
            session.add(delivery)
    except IntegrityError:
        return None
    return delivery.id
