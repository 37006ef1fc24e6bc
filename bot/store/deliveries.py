"""Storing webhook events, each only once."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, select, update
from sqlalchemy.orm import Session

from bot.github.events import VisibilityChange, visibility_change_in
from bot.masking import storable
from bot.store.columns import after, now
from bot.store.database import Database, begin_write
from bot.store.repositories import hide
from bot.store.tables import DeliveryRow, IssueRow, RepositoryRow
from bot.store.work import insert

BACKFILL = "backfill"  # an event of our own making, with the payload of an `issues` event
TEXT_FIELDS = ("title", "body", "from")  # the keys of a payload that hold what people wrote


class Delivery(NamedTuple):
    guid: str
    event: str
    payload: bytes
    withdrawal: VisibilityChange | None = None


def prepare_delivery(guid: str, event: str, payload: dict[str, Any]) -> Delivery:
    """Build a Delivery from a webhook's payload, with credentials masked in what people wrote."""
    masked = json.loads(json.dumps(payload), object_hook=_with_storable_text)
    encoded = json.dumps(masked, separators=(",", ":")).encode()
    return Delivery(guid, event, encoded, visibility_change_in(event, masked))


def _with_storable_text(fields: dict[str, Any]) -> dict[str, Any]:
    texts = {name: storable(fields[name]) for name in TEXT_FIELDS if isinstance(fields.get(name), str)}
    return fields | texts


def store_delivery(database: Database, delivery: Delivery, wait_seconds: float = 0) -> int | None:
    """Commit the delivery and return its row's id, or None if it was already stored.

    The same transaction hides from the public pages whatever the event deletes, edits or makes private.
    """
    withdrawal = delivery.withdrawal
    with database.begin() as session:
        begin_write(session)
        new = insert(session, DeliveryRow).values(
            guid=delivery.guid,
            event=delivery.event,
            payload=delivery.payload,
            due_at=after(wait_seconds),
            edits_issue=withdrawal and withdrawal.edited_issue_id,
        )
        row_id: int | None = session.scalar(new.on_conflict_do_nothing().returning(DeliveryRow.id))
        if row_id and withdrawal:
            _withdraw(session, withdrawal)
        return row_id


def awaits_an_edit() -> ColumnElement[bool]:
    """Return the SQL condition that an issue has an unhandled edit, which may have removed text."""
    unread = select(DeliveryRow.edits_issue).where(DeliveryRow.state.in_(["pending", "failed"]))
    return IssueRow.github_id.in_(unread).is_(True)


def _withdraw(session: Session, withdrawal: VisibilityChange) -> None:
    """Hide the issue or the repositories from the public pages now, without waiting for `ingest`."""
    if withdrawal.issue_id:
        issue = update(IssueRow).filter_by(github_id=withdrawal.issue_id, missing_since=None)
        session.execute(issue.values(missing_since=now()))
    if withdrawal.installation_id:
        hide(session, RepositoryRow.installation_id == withdrawal.installation_id)
    if repositories := withdrawal.repositories:
        by_id = RepositoryRow.github_id.in_([repository.id for repository in repositories if repository.id])
        names = [repository.full_name.lower() for repository in repositories]
        by_name: ColumnElement[bool] = RepositoryRow.key.in_(names)
        if all(repository.id for repository in repositories):
            by_name &= RepositoryRow.github_id.is_(None)
        hide(session, by_id | by_name)


def stored_guids(session: Session, guids: Sequence[str]) -> set[str]:
    stored: set[str] = set()
    for start in range(0, len(guids), 1000):  # a statement takes only so many values
        batch = guids[start : start + 1000]
        stored.update(session.scalars(select(DeliveryRow.guid).where(DeliveryRow.guid.in_(batch))))
    return stored
