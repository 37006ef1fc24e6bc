"""Bringing an issue's comment, labels and replies up to date, and recording how that went."""

import logging

from bot.github.api import GitHubError
from bot.store.columns import now
from bot.store.issues import request_publishing
from bot.store.jobs import latest_job
from bot.store.marks import is_paused
from bot.store.tables import IssueRow, IssueState
from bot.store.work import acquire, update_if_held
from bot.tasks.confirming import try_to_confirm
from bot.tasks.context import Context
from bot.tasks.following import follow_up
from bot.tasks.intake.issue_event import end_issue
from bot.tasks.looking import IssueGoneError, look_at
from bot.tasks.publication import LOCKED, LostLeaseError, Publication
from bot.tasks.sending import PUBLISH, Call
from bot.tasks.visits import NotYetError, put_off, try_again, visit

log = logging.getLogger(__name__)


def publish(context: Context, issue_id: int) -> None:
    with context.database.begin() as session:
        issue = (
            None
            if is_paused(session)
            else acquire(session, IssueRow, issue_id, context.settings.task_lease_seconds)
        )
        if issue is None:
            return
        job = latest_job(session, issue_id)
    name = f"{job}: {issue.source}" if job else issue.source
    try:
        state, note = _attempt(context, issue)
    except LostLeaseError:
        _ask_again(context, issue)
        return
    except IssueGoneError as gone:
        end_issue(context, issue, gone)
        return
    except NotYetError as wait:
        put_off(context, issue, wait.seconds)
        return
    except GitHubError as error:
        if not error.is_locked and try_again(context, issue, name, error):
            return
        state, note = ("locked", LOCKED) if error.is_locked else ("failed", str(error))
    if state == "publishing":
        put_off(context, issue, context.settings.retry_seconds, failures=0, note=None)
        return
    level = logging.ERROR if state == "failed" else logging.WARNING if note else logging.INFO
    log.log(level, "%s: %s", name, f"not published: {note}" if note else state)
    if state in ("published", "shadow"):
        follow_up(context, issue.id)
    _settle(context, issue, state, note)
    if state == "published" and not (issue.repository.private or issue.repository.confirmed_at):
        try_to_confirm(context, issue.repository_id)  # so that other repositories' comments may name it


def _attempt(context: Context, issue: IssueRow) -> tuple[IssueState, str | None]:
    if issue.unfinished > context.settings.max_attempts:
        return "failed", "each attempt to publish broke"
    if not context.settings.serves(issue.repository.name):
        return "failed", "its owner is no longer among those served"
    shown = look_at(context, issue)
    with visit(context, issue.repository) as remote:
        return Publication(context, issue, remote).run(shown)


def _settle(context: Context, issue: IssueRow, state: IssueState, note: str | None) -> None:
    ended = {"note": note, "failures": 0, "unfinished": 0}
    nothing_new = IssueRow.requests == issue.requests
    cleared = {} if state in ("failed", "locked") else {"quotes_removed_text": False}
    with context.database.begin() as session:
        if update_if_held(session, issue, nothing_new, state=state, due_at=None, **ended, **cleared):
            return
        update_if_held(session, issue, due_at=now(), **ended)
    _ask_again(context, issue)


def _ask_again(context: Context, issue: IssueRow) -> None:
    """The record changed while we wrote, or a write of ours may have landed on a later task's."""
    with context.database.begin() as session:
        request_publishing(session, issue.id)
    context.send(Call(PUBLISH, issue.id))
