"""From a stored delivery to a job, or to the reason why there is none."""

import logging

from pydantic import ValidationError

from bot.github.events import Event, IssueEvent
from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.store.issues import find_issue
from bot.store.jobs import add_job
from bot.store.tables import DeliveryRow, DeliveryState, IssueRow
from bot.store.work import change_if_held, take
from bot.tasks.context import TASK_LEASE_SECONDS, Context
from bot.tasks.sending import DISPATCH, PUBLISH, Call
from workers.errors import UnusableInputError
from workers.messages import Findings

log = logging.getLogger(__name__)


class IgnoredError(Exception):
    """The event is none of our business."""


def ingest(context: Context, delivery_id: int) -> None:
    """If this dies, the delivery comes due again when its lease ends."""
    with context.database.begin() as session:
        delivery = take(session, DeliveryRow, delivery_id, TASK_LEASE_SECONDS)
    if delivery is None:
        return
    try:
        if delivery.attempt > context.settings.max_attempts:
            raise UnusableInputError("each attempt to read it broke")
        _take_up(context, delivery, _new_issue(delivery, context.settings.served_owners))
    except IgnoredError as reason:
        _close(context, delivery, "ignored", str(reason))
    except UnusableInputError as error:
        _close(context, delivery, "failed", str(error))


def _new_issue(delivery: DeliveryRow, owners: set[str]) -> IssueEvent:
    try:
        if delivery.event != "issues" or Event.model_validate_json(delivery.payload).action != "opened":
            raise IgnoredError("not a new issue")
        event = IssueEvent.model_validate_json(delivery.payload)
    except ValidationError as error:
        first = error.errors()[0]
        raise UnusableInputError(
            f"{'.'.join(map(str, ('payload', *first['loc'])))}: {first['msg']}"
        ) from None
    if event.repository.owner.lower() not in owners:
        raise IgnoredError(f"{event.repository.owner} is not among the owners served")
    if event.issue.pull_request is not None:
        raise IgnoredError("a pull request")
    if event.issue.user and event.issue.user.is_bot:
        raise IgnoredError("filed by a bot")
    return event


def _take_up(context: Context, delivery: DeliveryRow, event: IssueEvent) -> None:
    author = event.issue.user.login if event.issue.user else None
    report = read_issue(Issue(title=event.issue.title, body=event.issue.body or "", author=author))
    planned = plan(report, context.matrix)
    if isinstance(planned, Findings) and planned.status == "ignored":
        raise IgnoredError("not about torch.compile")
    repository, number = event.repository.full_name, event.issue.number
    with context.database.begin() as session:
        if not change_if_held(session, delivery, state="taken-up", due_at=None):
            return
        if find_issue(session, repository, number):
            raise IgnoredError("the issue was taken up before")
        issue = IssueRow(repository=repository, number=number, installation_id=event.installation.id)
        session.add(issue)
        session.flush()
        job = add_job(session, issue.id, delivery.id, report, planned)
    log.info("delivery %s: %s is job %d", delivery.guid, issue.source, job.id)
    context.send(Call(PUBLISH, issue.id) if job.state == "done" else Call(DISPATCH, job.id))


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
