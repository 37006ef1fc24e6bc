"""From a stored delivery to its effect, or to the reason why it has none."""

import logging

from pydantic import ValidationError
from sqlalchemy import select

from bot.github.errors import GitHubError
from bot.github.events import EVENTS, IssueEvent, RepositoryEvent
from bot.store.deliveries import BACKFILL
from bot.store.duplicates import withdraw_mentions
from bot.store.issues import note_repository, rename_repository
from bot.store.tables import DeliveryRow, DeliveryState
from bot.store.work import change_if_held, take
from bot.tasks.context import Context
from bot.tasks.intake.issue_event import take_in
from bot.tasks.sending import INGEST, Call
from bot.tasks.visits import NotYetError, put_off, try_again
from workers.errors import UnusableInputError

log = logging.getLogger(__name__)


class IgnoredError(Exception):
    """The event is none of our business."""


def ingest(context: Context, delivery_id: int) -> None:
    """If this dies, the delivery comes due again when its lease ends."""
    with context.database.begin() as session:
        delivery = take(session, DeliveryRow, delivery_id, context.settings.task_lease_seconds)
        if delivery is None:
            return
        payload = session.execute(select(DeliveryRow.payload).filter_by(id=delivery_id)).scalar_one()
    try:
        if delivery.unfinished > context.settings.max_attempts:
            raise UnusableInputError("each attempt to read it broke")
        _handle(context, delivery, payload)
    except IgnoredError as reason:
        _close(context, delivery, "ignored", str(reason))
    except UnusableInputError as error:
        _close(context, delivery, "failed", str(error))
    except NotYetError as wait:
        put_off(context, delivery, wait.seconds)
        if not wait.seconds:
            context.send(Call(INGEST, delivery_id))
    except GitHubError as error:
        if error.is_gone:
            _close(context, delivery, "ignored", str(error))
        elif not try_again(context, delivery, f"delivery {delivery.guid}", error):
            _close(context, delivery, "failed", str(error))


def _handle(context: Context, delivery: DeliveryRow, payload: bytes) -> None:
    if delivery.event not in (*EVENTS, BACKFILL):
        raise IgnoredError("not an event that we use")
    try:
        event = (RepositoryEvent if delivery.event == "repository" else IssueEvent).model_validate_json(
            payload
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise UnusableInputError(
            f"{'.'.join(map(str, ('payload', *first['loc'])))}: {first['msg']}"
        ) from None
    owner = event.repository.full_name.partition("/")[0]
    if not context.settings.serves(owner):
        raise IgnoredError(f"{owner} is not among the owners served")
    if not isinstance(event, IssueEvent):
        if event.action == "publicized":
            event.repository.private = _is_private_now(context, event)
        with context.database.begin() as session:
            if event.action == "renamed":
                rename_repository(session, f"{owner}/{event.former_name}", event.repository.full_name)
            note_repository(session, event)
            if event.repository.private or event.is_repositorys_end:
                withdraw_mentions(session, event.repository.full_name)
        _close(context, delivery, "done", f"the repository was {event.action}")
    elif event.issue.pull_request is not None:
        raise IgnoredError("a pull request")
    elif event.is_bots_talk:
        raise IgnoredError("a bot's comment or label")
    else:
        take_in(context, delivery, event)


def _is_private_now(context: Context, event: RepositoryEvent) -> bool:
    """The event may be older than one that made the repository private again."""
    with context.github.repository(event.installation.id, event.repository.full_name) as remote:
        return remote.describe().private


def _close(context: Context, delivery: DeliveryRow, state: DeliveryState, note: str) -> None:
    log.log(
        logging.ERROR if state == "failed" else logging.INFO,
        "delivery %s: %s: %s",
        delivery.guid,
        state,
        note,
    )
    with context.database.begin() as session:
        change_if_held(session, delivery, state=state, note=note, due_at=None)
