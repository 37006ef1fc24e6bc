"""Reading issues again in turn, for the edits and deletions whose events never came."""

import logging
from http import HTTPStatus

from sqlalchemy import func, select, update

from bot.github.api import GitHubError
from bot.store.columns import now
from bot.store.orphans import take_turns
from bot.store.repositories import is_served
from bot.store.tables import IssueRow, RepositoryRow
from bot.store.work import update_if
from bot.tasks.context import Context
from bot.tasks.dispatch import REREAD, TEND, TaskCall
from bot.tasks.github_calls import NotYetError
from bot.tasks.intake.issue_event import end_issue, resync_issue
from bot.tasks.issue_lookup import IssueGoneError, fetch_current_issue

ISSUES_AT_ONCE = 20  # two requests each, of the 5,000 an hour that GitHub allows

log = logging.getLogger(__name__)


def reread(context: Context, issue_id: int | None = None) -> None:
    """The chore. Each issue is a task of its own, so that events get their turn in between."""
    if issue_id is None:
        _send_turns(context)
        return
    with context.database() as session:
        issue = session.get(IssueRow, issue_id)
    if issue is None or issue.state == "gone":
        return
    try:
        resync_issue(context, issue, fetch_current_issue(context, issue))
    except IssueGoneError as gone:
        end_issue(context, issue, gone)
    except NotYetError:
        log.info("%s: it is read again at its next turn", issue.source)
        if issue.missing_since:  # its page is closed until then
            with context.database.begin() as session:
                update_if(session, IssueRow, issue_id, reread_at=None)
    except GitHubError as error:
        log.warning("%s: can't read it again: %s", issue.source, error)
        if error.status == HTTPStatus.NOT_FOUND:  # also the answer for one transferred out of our sight
            with context.database.begin() as session:
                update_if(
                    session, IssueRow, issue_id, missing_since=func.coalesce(IssueRow.missing_since, now())
                )


def _send_turns(context: Context) -> None:
    query = (
        select(IssueRow.id)
        .join(RepositoryRow)
        .where(is_served(context.settings), RepositoryRow.missing_since.is_(None), IssueRow.state != "gone")
        .where(IssueRow.taken_up_at.is_not(None) | IssueRow.deferred)
    )
    with context.database() as session:
        asked_for = session.scalars(query.where(IssueRow.reread_at.is_(None))).all()
        oldest = query.where(IssueRow.reread_at.is_not(None)).order_by(IssueRow.reread_at)
        ids = [*asked_for, *session.scalars(oldest.limit(ISSUES_AT_ONCE))]
    for issue_id in ids:
        with context.database.begin() as session:
            session.execute(update(IssueRow).filter_by(id=issue_id).values(reread_at=now()))
        context.send(TaskCall(REREAD, issue_id))
    with context.database.begin() as session:
        orphan_ids = take_turns(session, ISSUES_AT_ONCE)
    for orphan_id in orphan_ids:
        context.send(TaskCall(TEND, orphan_id))
