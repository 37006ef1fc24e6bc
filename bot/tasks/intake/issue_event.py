"""Deciding what one event on an issue changes, and storing that."""

import logging
from dataclasses import dataclass, field

from sqlalchemy import update
from sqlalchemy.orm import Session

from bot.commands.command import Command
from bot.commands.state import CommandState, apply_commands
from bot.commands.table import starts_job
from bot.github.events import EventIssue, Installation, IssueEvent, Repository
from bot.github.thread import VERDICT, key_of
from bot.policy.closing import is_announcement
from bot.policy.commands import reaction_to
from bot.policy.text import digests_of
from bot.store.commands import accepted_commands_in, add_notice, commands_of
from bot.store.issues import get_or_add_issue, issue_columns, request_publishing, set_label_states
from bot.store.jobs import cancel_jobs, latest_job, retract_verdicts
from bot.store.maintenance import (
    mark_gone,
    purge_deleted_text,
    strip_failed_deliveries,
    strip_job,
    withdraw_mistake_reply,
)
from bot.store.runners import device_serving
from bot.store.summaries import summarise
from bot.store.tables import CommandRow, DeliveryRow, IssueRow, JobRow, RepositoryRow
from bot.store.work import update_if, update_if_held
from bot.tasks.dispatch import PUBLISH, Context, TaskCall, wake
from bot.tasks.github_calls import LostLeaseError, NotYetError
from bot.tasks.intake.commands import AuthorizedCommands, authorize_commands, missed_commands
from bot.tasks.intake.context import EditReview, EventContext, review_edits
from bot.tasks.intake.jobs import DeferredError, JobProposal, NoJobError, propose_job, queue_job
from bot.tasks.repository_sync import IssueGoneError, fetch_current_issue, transferred

log = logging.getLogger(__name__)


@dataclass
class Decision:
    note: str = ""
    authorized: AuthorizedCommands = field(default_factory=AuthorizedCommands)
    missed: list[CommandRow] = field(default_factory=list)
    review: EditReview = field(default_factory=EditReview)
    command_state: CommandState = field(default_factory=CommandState)
    proposal: JobProposal | None = None
    is_deferred: bool = False
    refused_labels: set[str] = field(default_factory=set)


def handle_issue_event(
    context: Context, delivery: DeliveryRow, repository: RepositoryRow, event: IssueEvent
) -> None:
    """Apply an event to its issue. If the issue is deleted or moved, erase it and raise IssueGoneError."""
    with context.database.begin() as session:
        issue = get_or_add_issue(session, repository, event)
        if not update_if_held(session, delivery, issue_id=issue.id):
            raise LostLeaseError  # or the delivery has been erased
        incoming = EventContext(context, delivery, event, issue, commands_of(session, issue.id))
    if issue.state == "gone":
        raise IssueGoneError(str(issue.note))
    try:
        _check_it_exists(event)
        if incoming.is_ambiguous:
            incoming.event = event.model_copy(update={"issue": fetch_current_issue(context, issue)})
        _apply(incoming, _decide(incoming))
    except IssueGoneError as gone:
        erase_gone_issue(context, issue, gone)
        raise


def resync_issue(context: Context, issue: IssueRow, shown: EventIssue) -> None:
    """Update the stored issue from `shown`, which was just fetched from GitHub, as an event would."""
    event = IssueEvent(
        action="reread",
        issue=shown,
        repository=Repository(full_name=issue.repository.last_name),
        installation=Installation(id=issue.repository.installation_id),
    )
    with context.database() as session:
        current = session.get(IssueRow, issue.id)
        commands = commands_of(session, issue.id)
    if current and current.state != "gone":
        incoming = EventContext(context, None, event, current, commands)
        _apply(incoming, _decide(incoming))


def erase_gone_issue(context: Context, issue: IssueRow, gone: IssueGoneError) -> None:
    with context.database.begin() as session:
        if current := update_if(session, IssueRow, issue.id, IssueRow.state != "gone", due_at=None):
            mark_gone(session, current, str(gone), gone.moved_to)
    log.info("%s: its text is erased: %s", issue.source, gone)
    purge_deleted_text(context.database)


def _check_it_exists(event: IssueEvent) -> None:
    if not event.ends_issue:
        return
    if event.new_issue and event.new_issue.repository_name:
        raise transferred(f"{event.new_issue.repository_name}#{event.new_issue.number}")
    raise IssueGoneError(f"the issue was {event.action}")


def _decide(incoming: EventContext) -> Decision:
    event, issue = incoming.event, incoming.issue
    missed = missed_commands(incoming)
    incoming.earlier_commands = [*incoming.earlier_commands, *missed]
    authorized = authorize_commands(incoming)
    review = review_edits(incoming, authorized.rows)
    decision = Decision(
        authorized=authorized,
        missed=missed,
        review=review,
        command_state=apply_commands(accepted_commands_in([*incoming.earlier_commands, *authorized.rows])),
    )
    if event.action == "unlabeled" and event.label:
        decision.refused_labels.add(event.label.name)
    new_commands = accepted_commands_in([*missed, *authorized.rows])
    try:
        decision.proposal = propose_job(incoming, new_commands, decision.command_state, review)
    except NoJobError as reason:
        decision.note, decision.is_deferred = str(reason), isinstance(reason, DeferredError)
    if decision.proposal and not issue.watched and (incoming.is_backfill or not incoming.is_opening):
        decision.refused_labels |= incoming.labels_removed_before_us()
    return decision


def _apply(incoming: EventContext, decision: Decision) -> None:
    context, issue, delivery = incoming.context, incoming.issue, incoming.delivery
    with context.database.begin() as session:
        unchanged = IssueRow.revision == issue.revision
        current = update_if(session, IssueRow, issue.id, unchanged, revision=issue.revision + 1)
        if current is None:
            raise NotYetError(0)  # another event got in between, so decide again
        job = _record(session, current, incoming, decision)
        calls = [wake(device_serving(session, job.device, context.settings))] if job and job.device else []
        if _changes_the_comment(session, incoming, current, decision, job):
            request_publishing(session, issue.id)
            calls.append(TaskCall(PUBLISH, issue.id))
        else:
            summarise(session, issue.id)
        acted = calls or decision.authorized.rows or decision.refused_labels
        state = "done" if acted else "ignored"
        ended = {"state": state, "note": decision.note, "due_at": None, "payload": b""}
        if delivery and not update_if_held(session, delivery, **ended):
            raise LostLeaseError
    if delivery or acted:
        cause = f"delivery {delivery.guid}" if delivery else "read again"
        log.info("%s: %s: %s", cause, issue.source, decision.note)
    if decision.review.removes_text:
        purge_deleted_text(context.database)
    for call in calls:
        context.send(call)


def _record(session: Session, issue: IssueRow, incoming: EventContext, decision: Decision) -> JobRow | None:
    _record_text(session, issue, incoming, decision.review)
    command_state = decision.command_state
    issue.watched |= incoming.is_opening
    issue.deferred = decision.is_deferred
    is_asked = incoming.is_backfill or bool(accepted_commands_in(decision.authorized.rows))
    issue.wanted_while_closed = not incoming.is_open and (issue.wanted_while_closed or is_asked)
    issue.muted, issue.retracted = command_state.muted, command_state.retracted
    if _objects_to_closing(incoming.event):
        issue.closing = "kept"
    set_label_states(session, issue.id, decision.refused_labels, "refused")
    session.add_all([*decision.missed, *decision.authorized.rows])
    for row in decision.missed:
        add_notice(session, issue.id, reaction_to(row.comment_id, "+1", row.author))
    _record_removals(session, issue, decision)
    if command_state.halted:
        cancel_jobs(session, issue.id, decision.note)
    missed = [accepted.command for accepted in accepted_commands_in(decision.missed)]
    # If both a `retract` and a run were missed, the stored verdicts are older than both.
    if command_state.retracted or (any(map(starts_job, missed)) and Command(verb="retract") in missed):
        retract_verdicts(session, issue.id)
    if decision.proposal is None:
        return None
    guid = incoming.delivery.guid if incoming.delivery else None
    try:
        job = queue_job(session, issue, decision.proposal, guid)
    except NoJobError as reason:
        decision.note = str(reason)
        return None
    decision.note = f"it is job {job.id}"
    return job


def _objects_to_closing(event: IssueEvent) -> bool:
    """Return whether a person has deleted our announcement, which leaves no trace in the thread."""
    if event.is_from_bot or event.action != "deleted":
        return False
    return event.comment is not None and is_announcement(event.comment)


def _record_text(session: Session, issue: IssueRow, incoming: EventContext, review: EditReview) -> None:
    if incoming.is_edit:
        edited = incoming.edited_comment
        strip_failed_deliveries(session, issue.id, edited.id if edited else None)
    if incoming.is_newest:
        for name, value in issue_columns(incoming.event).items():
            setattr(issue, name, value)
    if incoming.is_rereading:
        issue.missing_since = None
    if review.is_done:
        issue.comment_digests = digests_of(incoming.comments)
    elif incoming.has_read_comments and issue.comment_digests is not None:
        # The old digests win, so that the next review still notices an edit.
        issue.comment_digests = digests_of(incoming.comments) | issue.comment_digests


def _record_removals(session: Session, issue: IssueRow, decision: Decision) -> None:
    """Delete removed text from commands, replies and jobs, and store the event's new notices."""
    review = decision.review
    for row in review.stripped_commands:
        same = update(CommandRow).filter_by(issue_id=issue.id, comment_id=row.comment_id, digest=row.digest)
        session.execute(same.values(command=row.command))
    # Add the notices first, so that a reply to a typo that is already gone is withdrawn too.
    for notice in decision.authorized.notices:
        add_notice(session, issue.id, notice)
    for row in review.stale_typos:
        withdraw_mistake_reply(session, row)
    for job_id, state in review.text_states.items():
        if state == "removed":
            strip_job(session, issue, job_id)
        else:
            update_if(session, JobRow, job_id, text_state=state)


def _changes_the_comment(
    session: Session, incoming: EventContext, current: IssueRow, decision: Decision, job: JobRow | None
) -> bool:
    event, review = incoming.event, decision.review
    if decision.authorized.notices or decision.missed:
        return True
    if job and (job.state == "done" or current.state != "quiet"):
        return True
    if current.state == "quiet":  # an answer may have been kept back while it was closed
        last = latest_job(session, current.id) if incoming.is_open else None
        return bool(review.stale_typos or (last and last.state in ("done", "failed")))
    may_object = incoming.written or incoming.has_new_text or event.action == "reopened"
    if current.closing in ("announced", "closed") and may_object:
        return True
    if current.state == "shadow" and not current.commented_at:
        return False
    is_fixed = current.state == "held" and not current.repository.config_mistake
    if is_fixed or review.removes_text or review.text_states:
        return True
    if event.action == "deleted" and event.comment:
        return key_of(event.comment) == VERDICT or event.comment.id == current.comment_id
    return current.state in ("locked", "publishing") and event.action in ("unlocked", "reopened")
