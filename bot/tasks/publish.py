"""Putting a verdict on its issue: one comment, and the labels."""

import logging

from bot.github.app import GitHubError
from bot.store.issues import latest_verdict
from bot.store.tables import IssueRow, after
from bot.store.work import LONGEST_WAIT_SECONDS, backoff, change_if_held, take
from bot.tasks.context import TASK_LEASE_SECONDS, Context
from bot.writing.comment import write_comment
from bot.writing.labels import PROFILES, labels_for

# With waits that double up to an hour, this sits out most of a day of GitHub's being down.
MAX_ATTEMPTS = 30

log = logging.getLogger(__name__)


def publish(context: Context, issue_id: int) -> None:
    with context.database.begin() as session:
        issue = take(session, IssueRow, issue_id, TASK_LEASE_SECONDS)
    if issue is None:
        return
    if issue.attempt > MAX_ATTEMPTS:
        _give_up(context, issue, issue.note or "each attempt to publish broke")
        return
    try:
        _write(context, issue)
    except GitHubError as error:
        if error.final:
            _give_up(context, issue, str(error))
            return
        # Never at once: a comment that GitHub took, then denied with a 502, needs time to be listed.
        asked = min(error.wait_seconds, LONGEST_WAIT_SECONDS)
        wait = max(backoff(context.settings.retry_seconds, issue.attempt), asked)
        log.warning("%s: trying again in %.0f s: %s", issue.source, wait, error)
        _record(context, issue, due_at=after(wait), note=str(error))


def _write(context: Context, issue: IssueRow) -> None:
    with context.database() as session:
        report, findings = latest_verdict(session, issue.id)
    text = write_comment(report, findings, issue.source)
    with context.github.issue(issue.installation_id, issue.repository, issue.number) as thread:
        comment_id = thread.edit_verdict(text)
        if comment_id is None:
            # A long search may have outlasted the lease, and then another task is about to post.
            if not _record(context, issue, due_at=after(TASK_LEASE_SECONDS)):
                return
            comment_id = thread.post_verdict(text)
        thread.add_labels(labels_for(report, findings, PROFILES[context.settings.labels]))
    _record(context, issue, state="published", comment_id=comment_id, due_at=None, note=None)
    log.info("%s: published: %s", issue.source, findings.status)


def _give_up(context: Context, issue: IssueRow, reason: str) -> None:
    log.error("%s: the verdict is not published: %s", issue.source, reason)
    _record(context, issue, state="failed", due_at=None, note=reason)


def _record(context: Context, issue: IssueRow, **values: object) -> bool:
    with context.database.begin() as session:
        return change_if_held(session, issue, **values) is not None
