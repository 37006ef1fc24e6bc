"""Commands on a pull request: hearing them, answering them, and keeping the one comment of its check."""

import logging
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.commands.command import Command, ParseMistake
from bot.github.api import GitHubError
from bot.github.events import EventComment, IssueEvent
from bot.github.thread import IssueThread, marked
from bot.policy.commands import MOST_NOTICES_A_DAY, config_notice, last_verb, pull_request_notices
from bot.store.columns import after, now
from bot.store.commands import notices_today
from bot.store.marks import is_paused
from bot.store.pull_requests import (
    add_pull_notices,
    cancel_checks,
    checked_issues,
    note_command,
    note_pull_request,
    owed_pull_notices,
    queue_checks,
)
from bot.store.tables import PullNoticeRow, PullRequestRow, RepositoryRow
from bot.store.work import acquire, update_if, update_if_held
from bot.tasks.dispatch import ANSWER, Context, TaskCall, wake
from bot.tasks.github_calls import NotYetError, put_off, refresh_config, reserve_write, try_again, visit
from bot.writing.checks import check_comment
from workers.schema.triage import Device

KEY = "check"

log = logging.getLogger(__name__)


def hear_commands(
    context: Context, repository: RepositoryRow, event: IssueEvent, said: Sequence[Command | ParseMistake]
) -> str:
    """Return what came of them, for the log."""
    assert event.comment
    # Whoever edits a comment answers for what the edit adds.
    writer = event.sender.login if event.sender and event.action == "edited" else event.comment.author
    with visit(context, repository) as remote:
        if refresh_config(context, repository, remote).shadow or writer is None:
            return "the bot is quiet here"
        by_maintainer = remote.is_maintainer(writer)
    if mistake := repository.config_mistake:
        verb, notices = None, [config_notice(writer, mistake)]
    else:
        verb = last_verb(said) if by_maintainer else None
        notices = pull_request_notices(event.comment.id, writer, said, by_maintainer=by_maintainer)
    with context.database.begin() as session:
        if not by_maintainer and notices_today(session, writer) >= MOST_NOTICES_A_DAY:
            return "its writer has had enough replies for the day"
        row_id = note_pull_request(session, repository, event.issue.number)
        devices = _carry_out(context, session, row_id, verb, event.comment.id) if verb else set()
        add_pull_notices(session, row_id, notices)
    for call in (TaskCall(ANSWER, row_id), *map(wake, devices)):
        context.send(call)
    return f"{event.source}: {verb or 'it is only answered'}"


def _carry_out(context: Context, session: Session, row_id: int, verb: str, comment_id: int) -> set[Device]:
    """Return the devices whose runners have work now."""
    was_checked = session.scalar(select(PullRequestRow.asked_in).filter_by(id=row_id))
    row = note_command(session, row_id, comment_id) if was_checked or verb == "check" else None
    if row and verb == "check":
        return queue_checks(session, row, context.settings)
    if row:
        cancel_checks(session, row)
    return set()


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
            if is_paused(session):
                raise NotYetError(0)
            reserve_write(session, row.repository.installation_id, context.settings)

    with visit(context, row.repository, pull_requests=True) as remote:
        is_shadowed = refresh_config(context, row.repository, remote).shadow
        thread = remote.thread(row.number, before_write)
        ours = thread.ours_among(thread.comments())
        for comments in ours.values():  # a second one is possible only if GitHub was slow to list the first
            for extra in comments[1:]:
                thread.delete(extra.id)
        if row.asked_in and (row.comment_id or not is_shadowed):
            _put_check(context, row, thread, ours[KEY][0] if KEY in ours else None)
        with context.database() as session:
            notices = owed_pull_notices(session, row.id)
        for notice in notices:
            if not is_shadowed and notice.key not in ours:
                _send(thread, notice)
            with context.database.begin() as session:
                update_if(session, PullNoticeRow, notice.id, owed=False)


def _put_check(
    context: Context, row: PullRequestRow, thread: IssueThread, listed: EventComment | None
) -> None:
    with context.database() as session:
        checked, owed = checked_issues(session, row, context.settings)
    body = marked(check_comment(checked, owed, row.source, is_cancelled=row.is_cancelled), KEY)
    comment_id = listed.id if listed else row.comment_id
    if not (listed and listed.body == body) and not (comment_id and thread.edit(comment_id, body)):
        comment_id = thread.post(body)
    with context.database.begin() as session:
        update_if(session, PullRequestRow, row.id, comment_id=comment_id)


def _send(thread: IssueThread, notice: PullNoticeRow) -> None:
    if notice.reacts_to:
        thread.react(notice.reacts_to, notice.content)
    else:
        thread.post(marked(notice.content, notice.key))
