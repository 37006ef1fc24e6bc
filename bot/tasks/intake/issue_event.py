"""Taking in one event on an issue."""

import logging
from dataclasses import dataclass, field

from sqlalchemy.orm import Session

from bot.commands.steering import Steering, steer
from bot.github.events import IssueEvent
from bot.github.thread import VERDICT, key_of
from bot.store.commands import add_notice, commands_of, orders_in
from bot.store.issues import as_shown, note_issue, request_publishing
from bot.store.jobs import cancel_jobs, retract_verdicts
from bot.store.labels import note_labels
from bot.store.runners import stand_in_for
from bot.store.summaries import summarise
from bot.store.tables import DeliveryRow, IssueRow, JobRow
from bot.store.work import change, change_if_held
from bot.tasks.context import Context
from bot.tasks.intake.hearing import Hearing, hear
from bot.tasks.intake.occasion import Occasion
from bot.tasks.intake.proposing import NoJobError, Proposal, propose
from bot.tasks.intake.queueing import queue_job
from bot.tasks.sending import PUBLISH, Call, wake
from bot.tasks.visits import NotYetError

log = logging.getLogger(__name__)


@dataclass
class Decision:
    note: str = ""
    gone: bool = False
    hearing: Hearing = field(default_factory=Hearing)
    steering: Steering = field(default_factory=Steering)
    proposal: Proposal | None = None
    refused_labels: set[str] = field(default_factory=set)


def take_in(context: Context, delivery: DeliveryRow, event: IssueEvent) -> None:
    with context.database.begin() as session:
        issue = note_issue(session, event)
        occasion = Occasion(context, delivery, event, issue, commands_of(session, issue.id))
    decision = _decide(occasion)
    with context.database.begin() as session:
        current = change(
            session, IssueRow, issue.id, IssueRow.revision == issue.revision, revision=issue.revision + 1
        )
        if current is None:
            raise NotYetError(0)  # another event got in between, so decide again
        held = change_if_held(session, delivery, due_at=None, issue_id=issue.id)
        if held is None:
            raise NotYetError(0)  # the delivery is another task's now; this only rolls back
        job = _record(session, current, occasion, decision)
        calls = [wake(stand_in_for(session, job.device, context.settings))] if job and job.device else []
        if not decision.gone and _changes_the_comment(occasion, decision, job):
            request_publishing(session, issue.id)
            calls.append(Call(PUBLISH, issue.id))
        else:
            summarise(session, issue.id)
        acted = calls or decision.hearing.rows or decision.refused_labels
        held.state, held.note = "done" if acted else "ignored", decision.note
    log.info("delivery %s: %s: %s", delivery.guid, event.source, decision.note)
    for call in calls:
        context.send(call)


def _decide(occasion: Occasion) -> Decision:
    event, issue = occasion.event, occasion.issue
    if issue.state == "gone":
        return Decision(str(issue.note), gone=True)
    if event.action in ("deleted", "transferred") and not event.comment:
        return Decision(f"the issue was {event.action}", gone=True)
    hearing = hear(occasion)
    decision = Decision(
        hearing=hearing, steering=steer(orders_in([*occasion.earlier_commands, *hearing.rows]))
    )
    if event.action == "unlabeled" and event.label:
        decision.refused_labels.add(event.label.name)
    try:
        decision.proposal = propose(occasion, orders_in(hearing.rows), decision.steering)
    except NoJobError as reason:
        decision.note = str(reason)
    if decision.proposal and not issue.watched and (occasion.is_backfill or not occasion.is_opening):
        decision.refused_labels |= occasion.labels_removed_before_us()
    return decision


def _record(session: Session, issue: IssueRow, occasion: Occasion, decision: Decision) -> JobRow | None:
    if decision.gone:
        # The new attempt number fences a task that is publishing.
        issue.state, issue.note, issue.due_at, issue.attempt = "gone", decision.note, None, issue.attempt + 1
        cancel_jobs(session, issue.id, decision.note)
        return None
    if occasion.is_newest:
        for name, value in as_shown(occasion.event).items():
            setattr(issue, name, value)
    steering = decision.steering
    issue.watched |= occasion.is_opening
    issue.muted, issue.retracted = steering.muted, steering.retracted
    note_labels(session, issue.id, decision.refused_labels, "refused")
    session.add_all(decision.hearing.rows)
    for notice in decision.hearing.notices:
        add_notice(session, issue.id, notice)
    if steering.halted:
        cancel_jobs(session, issue.id, decision.note)
    if steering.retracted:
        retract_verdicts(session, issue.id)
    if decision.proposal is None:
        return None
    try:
        job = queue_job(session, issue, decision.proposal, occasion.delivery.guid)
    except NoJobError as reason:
        decision.note = str(reason)
        return None
    decision.note = f"it is job {job.id}"
    return job


def _changes_the_comment(occasion: Occasion, decision: Decision, job: JobRow | None) -> bool:
    event, issue = occasion.event, occasion.issue
    if decision.hearing.notices or (job and (job.state == "done" or issue.state != "quiet")):
        return True
    if issue.state == "quiet":
        return False
    if event.action == "deleted" and event.comment:
        return key_of(event.comment) == VERDICT or event.comment.id == issue.comment_id
    return issue.state in ("locked", "publishing") and event.action == "unlocked"
