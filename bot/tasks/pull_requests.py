"""`/triage check` on a pull request: hearing it, and keeping the one comment that answers it."""

import logging

from sqlalchemy import select

from bot.commands.command import Command
from bot.commands.parser import parse_comment
from bot.github.api import GitHubError
from bot.github.events import IssueEvent
from bot.github.thread import marked
from bot.store.columns import after, now
from bot.store.marks import is_paused
from bot.store.pull_request_tables import PullRequestRow
from bot.store.pull_requests import cancel_checks, checked_issues, note_command, queue_checks
from bot.store.tables import RepositoryRow
from bot.store.work import acquire, update_if, update_if_held
from bot.tasks.context import Context
from bot.tasks.dispatch import ANSWER, TaskCall, wake
from bot.tasks.github_calls import NotYetError, put_off, refresh_config, reserve_write, try_again, visit
from bot.writing.checks import check_comment

KEY = "check"
VERBS = ("check", "cancel")

log = logging.getLogger(__name__)


def verb_in(event: IssueEvent) -> str | None:
    """The last command for a pull request that a person has just written, or has added by an edit."""
    if not event.comment or event.comment.is_by_bot or event.is_from_bot or event.action == "deleted":
        return None
    before = parse_comment(event.former_body or "")
    new = [each for each in parse_comment(event.comment.body or "") if each not in before]
    return next(
        (each.verb for each in reversed(new) if isinstance(each, Command) and each.verb in VERBS), None
    )


def hear_command(context: Context, repository: RepositoryRow, event: IssueEvent, verb: str) -> str:
    """Gives what came of it, for the log."""
    assert event.comment
    # Whoever edits a comment answers for what the edit adds.
    writer = event.sender.login if event.sender and event.action == "edited" else event.comment.author
    with visit(context, repository) as remote:
        config = refresh_config(context, repository, remote)
        if config.shadow or repository.config_mistake:
            return "the bot is quiet in this repository"
        if not (writer and remote.is_maintainer(writer)):
            return "only a maintainer may check a pull request"
    with context.database.begin() as session:
        is_known = session.scalar(
            select(PullRequestRow.id).filter_by(repository_id=repository.id, number=event.issue.number)
        )
        row = (
            note_command(session, repository, event.issue.number, event.comment.id)
            if is_known or verb == "check"
            else None
        )
        if row is None:
            return "there is nothing new to do"
        devices = queue_checks(session, row, context.settings) if verb == "check" else set()
        if verb == "cancel":
            cancel_checks(session, row)
    for call in (TaskCall(ANSWER, row.id), *map(wake, devices)):
        context.send(call)
    return f"{row.source}: {verb}"


def answer(context: Context, row_id: int) -> None:
    """The task."""
    with context.database.begin() as session:
        lease = context.settings.task_lease_seconds
        row = None if is_paused(session) else acquire(session, PullRequestRow, row_id, lease)
    if row is None:
        return
    note = None
    try:
        if row.unfinished > context.settings.max_attempts:
            note = "each attempt to answer broke"
        else:
            _write(context, row)
    except NotYetError as wait:
        put_off(context, row, wait.seconds)
        return
    except GitHubError as error:
        if try_again(context, row, row.source, error):
            return
        note = f"{error}; the App needs the permission to write to pull requests"
    log.log(logging.ERROR if note else logging.INFO, "%s: %s", row.source, note or "answered")
    ended = {"note": note, "failures": 0, "unfinished": 0}
    with context.database.begin() as session:
        if update_if_held(session, row, PullRequestRow.requests == row.requests, due_at=None, **ended):
            return
        update_if_held(session, row, due_at=now(), **ended)
    context.send(TaskCall(ANSWER, row.id))


def _write(context: Context, row: PullRequestRow) -> None:
    def before_write() -> None:
        with context.database.begin() as session:
            if not update_if_held(session, row, due_at=after(context.settings.task_lease_seconds)):
                raise NotYetError(0)  # it is another task's now, and putting it off changes nothing
            reserve_write(session, row.repository.installation_id, context.settings)

    with visit(context, row.repository, pull_requests=True) as remote:
        if refresh_config(context, row.repository, remote).shadow and not row.comment_id:
            return
        thread = remote.thread(row.number, before_write)
        ours = thread.ours_among(thread.comments()).get(KEY, [])
        with context.database() as session:
            checked, owed = checked_issues(session, row, context.settings)
        body = marked(check_comment(checked, owed, row.source, is_cancelled=row.is_cancelled), KEY)
        for extra in ours[1:]:  # possible only if GitHub was slow to list the first
            thread.delete(extra.id)
        comment_id = ours[0].id if ours else row.comment_id
        if not (ours and ours[0].body == body) and not (comment_id and thread.edit(comment_id, body)):
            comment_id = thread.post(body)
        with context.database.begin() as session:
            update_if(session, PullRequestRow, row.id, comment_id=comment_id)
        if owed:
            thread.react(row.asked_in, "+1")
