"""From a stored delivery to its effect, or to the reason why it has none."""

import logging

from pydantic import ValidationError
from sqlalchemy import select

from bot.github.api import GitHubError
from bot.github.events import (
    EVENTS,
    INSTALLATION_EVENTS,
    E,
    InstallationEvent,
    IssueEvent,
    RepositoryEvent,
    parse_event,
)
from bot.policy.commands import added_on_pull_request
from bot.store.deliveries import BACKFILL
from bot.store.tables import DeliveryRow, DeliveryState
from bot.store.work import acquire, update_if_held
from bot.tasks.dispatch import INGEST, Context, TaskCall
from bot.tasks.github_calls import NotYetError, put_off, try_again
from bot.tasks.intake.issue_event import handle_issue_event
from bot.tasks.orphans import stays_erased, tend_if_orphaned, withdraw_if_quoted
from bot.tasks.pull_requests import hear_commands
from bot.tasks.repository_sync import IssueGoneError, follow_installation, follow_repository, repository_of
from workers.errors import UnusableInputError

log = logging.getLogger(__name__)


class IgnoredError(Exception):
    """The event is none of our business."""


def ingest(context: Context, delivery_id: int) -> None:
    """If this dies, the delivery comes due again when its lease ends."""
    with context.database.begin() as session:
        delivery = acquire(session, DeliveryRow, delivery_id, context.settings.task_lease_seconds)
        if delivery is None:
            return
        payload = session.execute(select(DeliveryRow.payload).filter_by(id=delivery_id)).scalar_one()
    try:
        if delivery.unfinished > context.settings.max_attempts:
            raise UnusableInputError("each attempt to read it broke")
        _handle(context, delivery, payload)
    except (IgnoredError, IssueGoneError) as reason:
        _close(context, delivery, "ignored", str(reason))
    except UnusableInputError as error:
        _close(context, delivery, "failed", str(error))
    except NotYetError as wait:
        put_off(context, delivery, wait.seconds)
        if not wait.seconds:
            context.send(TaskCall(INGEST, delivery_id))
    except GitHubError as error:
        if error.is_gone:
            _close(context, delivery, "ignored", str(error))
        elif not try_again(context, delivery, f"delivery {delivery.guid}", error):
            _close(context, delivery, "failed", str(error))


def _handle(context: Context, delivery: DeliveryRow, payload: bytes) -> None:
    if delivery.event not in (*EVENTS, BACKFILL):
        raise IgnoredError("not an event that we use")
    if delivery.event in INSTALLATION_EVENTS:
        change = _parse(InstallationEvent, payload)
        follow_installation(context, change)
        _close(context, delivery, "done", f"the installation has changed: {change.action}")
    elif (
        delivery.event == "repository"
    ):  # of any owner, as it may have been transferred from one that we serve
        event = _parse(RepositoryEvent, payload)
        follow_repository(context, event)
        _close(context, delivery, "done", f"the repository was {event.action}")
    else:
        _handle_issue_event(context, delivery, _parse(IssueEvent, payload))


def _handle_issue_event(context: Context, delivery: DeliveryRow, event: IssueEvent) -> None:
    _check_served(context, event.repository.full_name)
    said = []
    if event.issue.pull_request is not None and not (said := added_on_pull_request(event)):
        raise IgnoredError("a pull request")
    if event.is_bots_talk:
        raise IgnoredError("a bot's comment or label")
    repository = repository_of(context, event)
    if repository.is_nameless:
        raise IgnoredError("its repository is deleted, or has the App no longer")
    _check_served(context, repository.name)  # it may have been transferred since
    if said:
        _close(context, delivery, "done", hear_commands(context, repository, event, said))
        return
    tend_if_orphaned(context, repository, event)
    withdraw_if_quoted(context, repository, event)
    if stays_erased(context, repository, event):
        raise IgnoredError("the operator has erased the issue")
    handle_issue_event(context, delivery, repository, event)


def _check_served(context: Context, repository: str) -> None:
    if not context.settings.serves(repository):
        raise IgnoredError(f"{repository.partition('/')[0]} is not among the owners served")


def _parse(model: type[E], payload: bytes) -> E:
    try:
        return parse_event(model, payload)
    except ValidationError as error:
        first = error.errors()[0]
        raise UnusableInputError(
            f"{'.'.join(map(str, ('payload', *first['loc'])))}: {first['msg']}"
        ) from None


def _close(context: Context, delivery: DeliveryRow, state: DeliveryState, note: str) -> None:
    log.log(
        logging.ERROR if state == "failed" else logging.INFO,
        "delivery %s: %s: %s",
        delivery.guid,
        state,
        note,
    )
    with context.database.begin() as session:
        read = {} if state == "failed" else {"payload": b""}  # `retry` needs the other
        update_if_held(session, delivery, state=state, note=note, due_at=None, **read)
