"""Removes text that its author has edited out or deleted, from every table that holds it."""

import json

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from bot.policy.commands import mistake_key
from bot.policy.removal import bare_findings, bare_report
from bot.reading.report import Report
from bot.store.columns import now
from bot.store.duplicates import withdraw_mentions
from bot.store.jobs import cancel_jobs
from bot.store.orphans import orphan_issue
from bot.store.pull_request_tables import drop_pull_checks
from bot.store.tables import (
    ChangeRow,
    CheckRow,
    CommandRow,
    DeliveryRow,
    IssueRow,
    JobRow,
    LabelRow,
    NoticeRow,
    SummaryRow,
    TrialRow,
)
from workers.schema.triage import Findings

TEXT_REMOVED = "text that it quoted was removed from the issue"
LONG_AGO = "1970-01-01T00:00:00Z"


def strip_job(session: Session, issue: IssueRow, job_id: int) -> None:
    """Leaves its verdict, and nothing that came from the issue's text. Call it with the issue locked."""
    row = session.get_one(JobRow, job_id, populate_existing=True)
    if row.is_active:
        cancel_jobs(session, issue.id, TEXT_REMOVED)
    elif row.state == "failed":  # or `retry` would queue it
        row.state, row.note, row.unusable = "cancelled", TEXT_REMOVED, False
    else:
        row.note = row.note and TEXT_REMOVED
    row.report = bare_report(Report.model_validate(row.report)).model_dump(mode="json")
    row.findings = row.findings and bare_findings(Findings.model_validate(row.findings)).model_dump(
        mode="json"
    )
    row.job, row.text_state, issue.quotes_removed_text = None, "removed", True
    session.execute(delete(TrialRow).filter_by(job_id=job_id))
    drop_pull_checks(session, JobRow.id == job_id)
    session.execute(delete(JobRow).filter_by(issue_id=issue.id, follows=job_id))
    # A check that was busy when a newer verdict came keeps the older one's trials, so any check goes.
    session.execute(delete(CheckRow).filter_by(issue_id=issue.id))
    session.execute(delete(ChangeRow).filter_by(issue_id=issue.id, kind="withdrawn"))  # it names a workaround


def withdraw_mistake_reply(session: Session, typo: CommandRow) -> None:
    """It quotes the comment. A notice that is owed without content is one to delete from GitHub."""
    # A reply is to all the typos that were heard together, and has the first one's key.
    together = select(CommandRow.digest).filter_by(
        issue_id=typo.issue_id, comment_id=typo.comment_id, written_at=typo.written_at
    )
    keys = [mistake_key(typo.comment_id, digest) for digest in session.scalars(together)]
    replies = update(NoticeRow).filter_by(issue_id=typo.issue_id).where(NoticeRow.key.in_(keys))
    session.execute(replies.where(NoticeRow.content != "").values(content="", owed=True))


def strip_failed_deliveries(session: Session, issue_id: int, comment_id: int | None) -> None:
    """They wait for `retry`, and will then take the text from the record and from GitHub."""
    for row in session.scalars(select(DeliveryRow).filter_by(issue_id=issue_id, state="failed")).all():
        payload = json.loads(row.payload)
        payload.pop("changes", None)
        payload["issue"] |= {"title": "", "body": "", "updated_at": LONG_AGO}
        if comment_id and (payload.get("comment") or {}).get("id") == comment_id:
            payload["comment"] |= {"body": None, "updated_at": LONG_AGO}
        row.payload = json.dumps(payload).encode()


def mark_gone(session: Session, issue: IssueRow, reason: str, moved_to: str | None = None) -> None:
    """The row stays, empty, so that a late event doesn't bring the text back."""
    if moved_to:  # our comments have moved with it
        orphan_issue(session, issue)
    # The new attempt number fences a task that is publishing, and the revision one that is taking in.
    issue.attempt, issue.revision = issue.attempt + 1, issue.revision + 1
    issue.state, issue.note, issue.due_at, issue.moved_to = "gone", reason, None, moved_to
    issue.title, issue.body, issue.author, issue.comment_digests = "", "", None, None
    issue.missing_since = issue.missing_since or now()
    drop_pull_checks(session, JobRow.issue_id == issue.id)
    for table in (JobRow, CommandRow, NoticeRow, LabelRow, CheckRow, ChangeRow, SummaryRow):
        session.execute(delete(table).filter_by(issue_id=issue.id))
    failed = update(DeliveryRow).filter_by(issue_id=issue.id, state="failed")
    session.execute(failed.values(payload=b"", state="ignored", note=reason))
    if issue.taken_up_at:
        withdraw_mentions(session, issue.repository)
