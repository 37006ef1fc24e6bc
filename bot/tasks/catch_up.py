"""Fetching the deliveries that never reached us. GitHub doesn't send one again, but keeps it three days."""

import logging
from datetime import timedelta

from bot.github.api import GitHubError
from bot.github.app import LoggedDelivery
from bot.github.events import EVENTS
from bot.store.columns import DAY_SECONDS, after
from bot.store.deliveries import prepare_delivery, store_delivery, stored_guids
from bot.store.marks import CAUGHT_UP, read_mark, set_mark
from bot.tasks.context import Context
from bot.tasks.dispatch import CATCH_UP, INGEST, TaskCall

KEPT_SECONDS = 3 * DAY_SECONDS
OVERLAP = timedelta(minutes=15)  # GitHub's log lags
MOST_AT_ONCE = 100  # other tasks wait meanwhile

log = logging.getLogger(__name__)


def catch_up(context: Context) -> None:
    with context.database() as session:
        since = (read_mark(session, CAUGHT_UP) or after(-KEPT_SECONDS)) - OVERLAP
    try:
        listed = context.github.deliveries.since(since)
        with context.database() as session:
            stored = stored_guids(session, [sent.guid for sent in listed])
        missed = [sent for sent in listed if sent.event in EVENTS and sent.guid not in stored]
        for sent in missed[:MOST_AT_ONCE]:
            _fetch(context, sent)
    except GitHubError as error:
        log.warning("can't look for missed deliveries: %s", error)
        return
    left = missed[MOST_AT_ONCE:]
    if listed:
        with context.database.begin() as session:
            set_mark(session, CAUGHT_UP, (left[0] if left else listed[-1]).delivered_at)
    if left:
        context.send(TaskCall(CATCH_UP))


def _fetch(context: Context, sent: LoggedDelivery) -> None:
    payload = context.github.deliveries.payload(sent)
    if delivery_id := store_delivery(context.database, prepare_delivery(sent.guid, sent.event, payload)):
        log.info("delivery %s: it was missed, and is fetched from GitHub's log", sent.guid)
        context.send(TaskCall(INGEST, delivery_id))
