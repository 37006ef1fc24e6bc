"""The `ingest` task, which handles one stored webhook event or records why it was ignored."""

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
from bot.tasks.github_calls import NotYetError, postpone, schedule_retry
from bot.tasks.intake.issue_event import handle_issue_event
from bot.tasks.orphans import stays_erased, update_if_orphaned, withdraw_if_quoted
from bot.tasks.pull_requests import handle_pull_commands
from bot.tasks.repository_sync import (
    IssueGoneError,
    handle_installation_event,
    handle_repository_event,
    repository_of,
)
from workers.errors import UnusableInputError

log = logging.getLogger(__name__)


class IgnoredError(Exception):
    """The event needs no action. The message says why."""


def ingest(context: Context, delivery_id: int) -> None:
    """Handle one stored delivery. If the task dies, the delivery comes due again when its lease ends."""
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
        _finish(context, delivery, "ignored", str(reason))
    except UnusableInputError as error:
        _finish(context, delivery, "failed", str(error))
    except NotYetError as wait:
        postpone(context, delivery, wait.seconds)
        if not wait.seconds:
            context.send(TaskCall(INGEST, delivery_id))
    except GitHubError as error:
        if error.is_gone:
            _finish(context, delivery, "ignored", str(error))
        elif not schedule_retry(context, delivery, f"delivery {delivery.guid}", error):
            _finish(context, delivery, "failed", str(error))


def _handle(context: Context, delivery: DeliveryRow, payload: bytes) -> None:
    if delivery.event not in (*EVENTS, BACKFILL):
        raise IgnoredError("not an event that we use")
    if delivery.event in INSTALLATION_EVENTS:
        change = _parse(InstallationEvent, payload)
        handle_installation_event(context, change)
        _finish(context, delivery, "done", f"the installation has changed: {change.action}")
    elif delivery.event == "repository":
        # Don't check the owner: the repository may have been transferred from one that we serve.
        event = _parse(RepositoryEvent, payload)
        handle_repository_event(context, event)
        _finish(context, delivery, "done", f"the repository was {event.action}")
    else:
        _handle_issue_event(context, delivery, _parse(IssueEvent, payload))


def _handle_issue_event(context: Context, delivery: DeliveryRow, event: IssueEvent) -> None:
    _check_served(context, event.repository.full_name)
    is_pull_request = event.issue.pull_request is not None
    commands = added_on_pull_request(event) if is_pull_request else []
    if is_pull_request and not commands:
        raise IgnoredError("a pull request")
    if event.is_bot_activity:
        raise IgnoredError("a bot's comment or label")
    repository = repository_of(context, event)
    if repository.is_nameless:
        raise IgnoredError("its repository is deleted, or has the App no longer")
    _check_served(context, repository.name)  # it may have been transferred since
    if commands:
        _finish(context, delivery, "done", handle_pull_commands(context, repository, event, commands))
        return
    update_if_orphaned(context, repository, event)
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
        field = ".".join(map(str, ("payload", *first["loc"])))
        raise UnusableInputError(f"{field}: {first['msg']}") from None


def _finish(context: Context, delivery: DeliveryRow, state: DeliveryState, note: str) -> None:
    level = logging.ERROR if state == "failed" else logging.INFO
    log.log(level, "delivery %s: %s: %s", delivery.guid, state, note)
    with context.database.begin() as session:
        cleared = {} if state == "failed" else {"payload": b""}  # `retry` needs a failed one's payload
        update_if_held(session, delivery, state=state, note=note, due_at=None, **cleared)
