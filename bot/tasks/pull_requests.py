"""Handling slash commands on a pull request, and writing the replies and the comment with its checks."""

import logging
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.commands.command import Command, ParseMistake
from bot.github.api import GitHubError
from bot.github.events import EventComment, IssueEvent
from bot.github.thread import IssueThread, marked
from bot.policy.commands import MOST_NOTICES_A_DAY, config_notice, last_verb, pull_request_notices
from bot.store.commands import notices_today
from bot.store.pull_requests import (
    add_pull_notices,
    cancel_checks,
    checked_issues,
    get_or_add_pull_request,
    owed_pull_notices,
    queue_checks,
    record_command,
)
from bot.store.tables import PullNoticeRow, PullRequestRow, RepositoryRow
from bot.store.work import update_if
from bot.tasks.dispatch import ANSWER, Context, TaskCall, wake
from bot.tasks.github_calls import (
    NotYetError,
    acquire_unless_paused,
    delete_duplicate_comments,
    end_attempt,
    open_remote,
    postpone,
    prepare_write,
    raise_if_paused,
    refresh_config,
    schedule_retry,
    update_comment,
)
from bot.writing.checks import check_comment
from workers.schema.triage import Device

CHECK_KEY = "check"

log = logging.getLogger(__name__)


def handle_pull_commands(
    context: Context, repository: RepositoryRow, event: IssueEvent, commands: Sequence[Command | ParseMistake]
) -> str:
    """Apply a comment's commands and queue the replies. Return a line for the log that says what happened."""
    assert event.comment
    writer = event.writer
    with open_remote(context, repository) as remote:
        if refresh_config(context, repository, remote).shadow or writer is None:
            return "the bot is quiet here"
        by_maintainer = remote.is_maintainer(writer)
    if mistake := repository.config_mistake:
        verb, notices = None, [config_notice(writer, mistake)]
    else:
        verb = last_verb(commands) if by_maintainer else None
        notices = pull_request_notices(event.comment.id, writer, commands, by_maintainer=by_maintainer)
    with context.database.begin() as session:
        if not by_maintainer and notices_today(session, writer) >= MOST_NOTICES_A_DAY:
            return "its writer has had enough replies for the day"
        row_id = get_or_add_pull_request(session, repository, event.issue.number)
        devices = _apply_command(context, session, row_id, verb, event.comment.id) if verb else set()
        add_pull_notices(session, row_id, notices)
    for call in (TaskCall(ANSWER, row_id), *map(wake, devices)):
        context.send(call)
    return f"{event.source}: {verb or 'it is only answered'}"


def _apply_command(
    context: Context, session: Session, row_id: int, verb: str, comment_id: int
) -> set[Device]:
    """Queue or cancel the pull request's checks. Return the devices whose runners have new work."""
    was_checked = session.scalar(select(PullRequestRow.asked_in).filter_by(id=row_id))
    row = record_command(session, row_id, comment_id) if was_checked or verb == "check" else None
    if row and verb == "check":
        return queue_checks(session, row, context.settings)
    if row:
        cancel_checks(session, row)
    return set()


def answer(context: Context, row_id: int) -> None:
    """Bring our check comment and our replies on a pull request up to date."""
    row = acquire_unless_paused(context, PullRequestRow, row_id)
    if row is None:
        return
    note = None
    try:
        if row.unfinished > context.settings.max_attempts:
            note = "each attempt to answer broke"
        else:
            _write(context, row)
    except NotYetError as wait:
        postpone(context, row, wait.seconds)
        return
    except GitHubError as error:
        if schedule_retry(context, row, row.source, error):
            return
        note = f"{error}; the App needs the permission to write to pull requests"
    log.log(logging.ERROR if note else logging.INFO, "%s: %s", row.source, note or "answered")
    if end_attempt(context, row, note) != "done":
        context.send(TaskCall(ANSWER, row.id))


def _write(context: Context, row: PullRequestRow) -> None:
    def before_write() -> None:
        raise_if_paused(context)
        prepare_write(context, row, row.repository.installation_id)

    with open_remote(context, row.repository, pull_requests=True) as remote:
        is_shadowed = refresh_config(context, row.repository, remote).shadow
        thread = remote.thread(row.number, before_write)
        ours = thread.ours_among(thread.comments())
        delete_duplicate_comments(thread, ours)
        if row.asked_in and (row.comment_id or not is_shadowed):
            _put_check_comment(context, row, thread, ours[CHECK_KEY][0] if CHECK_KEY in ours else None)
        with context.database() as session:
            notices = owed_pull_notices(session, row.id)
        for notice in notices:
            if not is_shadowed and notice.key not in ours:
                _send(thread, notice)
            with context.database.begin() as session:
                update_if(session, PullNoticeRow, notice.id, owed=False)


def _put_check_comment(
    context: Context, row: PullRequestRow, thread: IssueThread, listed: EventComment | None
) -> None:
    with context.database() as session:
        checked, owed = checked_issues(session, row, context.settings)
    body = marked(check_comment(checked, owed, row.source, is_cancelled=row.is_cancelled), CHECK_KEY)
    comment_id = update_comment(thread, body, listed, row.comment_id) or thread.post(body)
    with context.database.begin() as session:
        update_if(session, PullRequestRow, row.id, comment_id=comment_id)


def _send(thread: IssueThread, notice: PullNoticeRow) -> None:
    if notice.reacts_to:
        thread.react(notice.reacts_to, notice.content)
    else:
        thread.post(marked(notice.content, notice.key))
