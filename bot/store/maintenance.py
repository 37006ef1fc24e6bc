"""Deleting data (erased issues, text that its author removed, old logs), and retrying failed work."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import ColumnElement, delete, exists, select, update
from sqlalchemy.orm import Session

from bot.github.events import IssueEvent, parse_event
from bot.policy.commands import mistake_key
from bot.policy.text import Quotes, bare_findings, bare_report
from bot.reading.report import Report
from bot.store.columns import DAY_SECONDS, after, now
from bot.store.database import Database, engine_of
from bot.store.follow_ups import withdraw_mentions
from bot.store.issues import find_issue, lock_issue, request_publishing, request_publishing_where
from bot.store.job_leases import requeue
from bot.store.jobs import cancel_jobs
from bot.store.marks import clear_mark, read_mark
from bot.store.orphans import add_orphan, find_orphan, orphan_issue
from bot.store.overview import is_check_given_up, is_last_failure
from bot.store.repositories import find_repository
from bot.store.runners import digest_of
from bot.store.summaries import purge_search_index
from bot.store.sweeps.schedule import forget_watched_tests
from bot.store.tables import (
    NAMELESS,
    ChangeRow,
    CheckRow,
    CommandRow,
    DeliveryRow,
    ErasedIssueRow,
    IssueRow,
    JobRow,
    LabelRow,
    NoticeRow,
    OrphanRow,
    PullCheckRow,
    PullRequestRow,
    RegressionRow,
    RepositoryRow,
    RunnerRow,
    SummaryRow,
    TrialRow,
    drop_pull_checks,
    request_pull_comments,
)
from bot.store.work import BATCH, insert
from workers.schema.triage import Findings

LOG_FIELDS = ("output", "traceback", "trace")
# The values of an erased delivery. Its guid stays, or `catch_up` would fetch the event again.
ERASED = {
    "payload": b"",
    "state": "ignored",
    "due_at": None,
    "note": "erased",
    "attempt": DeliveryRow.attempt + 1,
}
TEXT_REMOVED = "text that it quoted was removed from the issue"
LONG_AGO = "1970-01-01T00:00:00Z"  # as a payload's time, this loses against any stored one


def erase_issue(database: Database, repository: str, number: int) -> bool:
    """Delete what is stored about an issue, and ignore its later events. Return False if nothing was stored.

    An orphan row keeps digests of what our comments quote, so that the comments can still be withdrawn.
    """
    with database() as session:
        # A pending, failed or ignored delivery may have no `issue_id`, so search the payloads.
        unlinked = select(DeliveryRow.id, DeliveryRow.payload).filter_by(issue_id=None)
        source = f"{repository}#{number}".lower()
        rows = session.execute(unlinked.execution_options(yield_per=BATCH))
        parsed = ((row_id, _event_in(payload)) for row_id, payload in rows)
        deliveries = {row_id: event for row_id, event in parsed if event and event.source.lower() == source}
    with database.begin() as session:
        session.execute(update(DeliveryRow).where(DeliveryRow.id.in_(deliveries)).values(ERASED))
        named = find_issue(session, repository, number)
        # Include repositories that have lost this name, because the operator has no other name for them.
        nameless = RepositoryRow.key.startswith(repository.lower() + NAMELESS, autoescape=True)
        former = select(IssueRow.id).join(RepositoryRow).where(nameless, IssueRow.number == number)
        issue_ids = [*session.scalars(former), *([named.id] if named else [])]
        github_ids = {*session.scalars(select(IssueRow.github_id).where(IssueRow.id.in_(issue_ids)))}
        github_ids |= {event.issue.id for event in deliveries.values()}
        block_erased_ids(session, github_ids)
        if named:
            lock_issue(session, named.id)
            session.refresh(named)
            orphan_issue(session, named)
        if deliveries:
            _orphan_deliveries(session, repository, number, [*deliveries.values()])
        erase_issues(session, IssueRow.id.in_(issue_ids))
    purge_deleted_text(database)
    return bool(deliveries or issue_ids)


def _orphan_deliveries(session: Session, name: str, number: int, events: Sequence[IssueEvent]) -> None:
    """Ask for our comments to be checked for removed text, as one of these erased events may be an edit."""
    repository = find_repository(session, name)
    if repository is None:
        return
    if find_orphan(session, repository.id, number):
        add_orphan(session, repository.id, number, None, Quotes())
    elif edit := next((event for event in events if event.action in ("edited", "deleted")), None):
        add_orphan(session, repository.id, number, edit.issue.id, Quotes(is_removed=True))


def block_erased_ids(session: Session, github_ids: Iterable[int | None]) -> None:
    for github_id in filter(None, github_ids):
        session.execute(insert(session, ErasedIssueRow).values(github_id=github_id).on_conflict_do_nothing())


def erasure_mark(source_digest: str) -> str:
    """Return the name of the mark that records the erasure of an issue whose GitHub id is unknown."""
    return f"erased {source_digest}"


def is_erased(session: Session, event: IssueEvent) -> bool:
    """Return whether the operator has erased the issue. If that was by name only, store its id now."""
    mark = erasure_mark(digest_of(event.source.lower()))
    if erased_at := read_mark(session, mark):
        clear_mark(session, mark)
        # The operator can't have meant an issue that was opened later, so the number was a typo.
        if event.issue.created_at is None or event.issue.created_at <= erased_at:
            block_erased_ids(session, [event.issue.id])
    return bool(event.issue.id and session.get(ErasedIssueRow, event.issue.id))


def erase_issues(session: Session, which: ColumnElement[bool]) -> None:
    """Delete these issues and blank their deliveries. Their other rows go by ON DELETE CASCADE."""
    issue_ids = select(IssueRow.id).where(which)
    session.execute(update(DeliveryRow).where(DeliveryRow.issue_id.in_(issue_ids)).values(ERASED))
    drop_pull_checks(session, JobRow.issue_id.in_(issue_ids))
    session.execute(delete(IssueRow).where(which))


def purge_deleted_text(database: Database) -> None:
    """On SQLite, clear deleted text out of the search index and the write-ahead log, where it lingers."""
    if (engine := engine_of(database)).name == "sqlite":
        with engine.begin() as connection:
            purge_search_index(connection)
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _event_in(payload: bytes) -> IssueEvent | None:
    try:
        return parse_event(IssueEvent, payload)
    except ValueError:
        return None


def drop_old_logs(session: Session, days: float) -> bool:
    """Delete deliveries, trials, logs, and untriaged or missing issues that are older than `days`.

    It deletes one batch of each, to keep the lock brief, and returns True if more may be left.
    """
    before = after(-days * DAY_SECONDS)
    session.execute(delete(RunnerRow).where(RunnerRow.beat_at < after(-DAY_SECONDS)))
    counts = [drop(session, before) for drop in (_drop_deliveries, _drop_trials, _drop_issues, _drop_missing)]
    return BATCH in counts


def _drop_deliveries(session: Session, before: datetime) -> int:
    old = select(DeliveryRow.id).where(DeliveryRow.created_at < before, DeliveryRow.state != "pending")
    ids = session.scalars(old.limit(BATCH)).all()
    session.execute(delete(DeliveryRow).where(DeliveryRow.id.in_(ids)))
    return len(ids)


def _drop_trials(session: Session, before: datetime) -> int:
    old = select(JobRow.id).where(JobRow.has_logs, JobRow.finished_at < before)
    ids = session.scalars(old.limit(BATCH)).all()
    session.execute(delete(TrialRow).where(TrialRow.job_id.in_(ids)))
    for job_id in ids:
        findings = session.scalar(select(JobRow.findings).filter_by(id=job_id))
        bare = json.loads(json.dumps(findings), object_hook=_without_logs)
        session.execute(update(JobRow).filter_by(id=job_id).values(findings=bare, has_logs=False))
    return len(ids)


def _without_logs(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: "" if name in LOG_FIELDS and isinstance(value, str) else value for name, value in fields.items()
    }


def _drop_issues(session: Session, before: datetime) -> int:
    """Delete old issues that never had a job or a command, and return their number."""
    untouched = (IssueRow.taken_up_at.is_(None), ~exists().where(CommandRow.issue_id == IssueRow.id))
    old = select(IssueRow.id).where(*untouched, IssueRow.created_at < before, IssueRow.updated_at < before)
    ids = session.scalars(old.limit(BATCH)).all()
    session.execute(delete(IssueRow).where(IssueRow.id.in_(ids)))
    return len(ids)


def _drop_missing(session: Session, before: datetime) -> int:
    """Erase the issues that have been missing from GitHub since `before`, and return their number."""
    missing = (IssueRow.missing_since < before) | (RepositoryRow.missing_since < before)
    ids = session.scalars(select(IssueRow.id).join(RepositoryRow).where(missing).limit(BATCH)).all()
    erase_issues(session, IssueRow.id.in_(ids))
    forget_watched_tests(session, RepositoryRow.missing_since < before)
    return len(ids)


def revive(session: Session) -> dict[str, int]:
    """Queue again all work that was given up. Return the numbers of deliveries, jobs and comments."""
    failed = update(DeliveryRow).filter_by(state="failed")
    again = failed.values(state="pending", due_at=now(), failures=0, unfinished=0, note=None)
    deliveries = session.scalars(again.returning(DeliveryRow.id)).all()
    unfiled = update(RegressionRow).filter_by(state="failed")
    session.execute(unfiled.values(state="pending", due_at=now(), failures=0, unfinished=0, note=None))
    session.execute(update(OrphanRow).filter_by(state="failed").values(state="owed", due_at=now(), note=None))
    request_pull_comments(session, PullRequestRow.note.is_not(None))
    comments = request_publishing_where(session, IssueRow.state.in_(["failed", "locked"]))
    jobs = session.scalars(select(JobRow).where(is_last_failure(), ~JobRow.unusable)).all()
    for job in jobs:
        requeue(job)
        job.failures, job.finished_at = 0, None
        request_publishing(session, job.issue_id)  # its comment says that it was given up
    checks = _retry_pull_checks(session)
    return {"deliveries": len(deliveries), "jobs": len(jobs) + checks, "comments": comments}


def _retry_pull_checks(session: Session) -> int:
    """Queue again the pull requests' checks that runners failed on, unless they were cancelled since."""
    wanted = select(PullRequestRow.id).where(~PullRequestRow.is_cancelled)
    failed = update(PullCheckRow).where(
        is_check_given_up(), PullCheckRow.failures > 0, PullCheckRow.pull_request_id.in_(wanted)
    )
    again = failed.values(state="queued", failures=0, note=None)
    pull_request_ids = session.scalars(again.returning(PullCheckRow.pull_request_id)).all()
    request_pull_comments(session, PullRequestRow.id.in_(set(pull_request_ids)))
    return len(pull_request_ids)


def strip_job(session: Session, issue: IssueRow, job_id: int) -> None:
    """Delete the issue's text from a job, and keep only its verdict. Call it with the issue locked.

    This cancels the job if it is unfinished, and deletes its trials, follow-ups and checks.
    """
    row = session.get_one(JobRow, job_id, populate_existing=True)
    if row.is_active:
        cancel_jobs(session, issue.id, TEXT_REMOVED)
    elif row.state == "failed":  # or `retry` would queue it
        row.state, row.note, row.unusable = "cancelled", TEXT_REMOVED, False
    else:
        row.note = row.note and TEXT_REMOVED
    row.report = bare_report(Report.model_validate(row.report)).model_dump(mode="json")
    if row.findings:
        row.findings = bare_findings(Findings.model_validate(row.findings)).model_dump(mode="json")
    row.job, row.text_state, issue.quotes_removed_text = None, "removed", True
    session.execute(delete(TrialRow).filter_by(job_id=job_id))
    drop_pull_checks(session, JobRow.id == job_id)
    session.execute(delete(JobRow).filter_by(issue_id=issue.id, follows=job_id))
    # Delete the issue's check whichever job it names, because it may still hold this job's trials.
    session.execute(delete(CheckRow).filter_by(issue_id=issue.id))
    session.execute(delete(ChangeRow).filter_by(issue_id=issue.id, kind="withdrawn"))  # it names a workaround


def withdraw_mistake_reply(session: Session, typo: CommandRow) -> None:
    """Ask for our reply to a typo to be deleted, as it quotes the typo. An empty `content` means delete."""
    # One reply answers all the typos of one version of a comment, and has the first one's key.
    together = select(CommandRow.digest).filter_by(
        issue_id=typo.issue_id, comment_id=typo.comment_id, written_at=typo.written_at
    )
    keys = [mistake_key(typo.comment_id, digest) for digest in session.scalars(together)]
    replies = update(NoticeRow).filter_by(issue_id=typo.issue_id).where(NoticeRow.key.in_(keys))
    session.execute(replies.where(NoticeRow.content != "").values(content="", owed=True))


def strip_failed_deliveries(session: Session, issue_id: int, comment_id: int | None) -> None:
    """Blank the text in the issue's failed deliveries. On a `retry` they use the current text instead."""
    for row in session.scalars(select(DeliveryRow).filter_by(issue_id=issue_id, state="failed")).all():
        payload = json.loads(row.payload)
        payload.pop("changes", None)
        payload["issue"] |= {"title": "", "body": "", "updated_at": LONG_AGO}
        if comment_id and (payload.get("comment") or {}).get("id") == comment_id:
            payload["comment"] |= {"body": None, "updated_at": LONG_AGO}
        row.payload = json.dumps(payload).encode()


def mark_gone(session: Session, issue: IssueRow, reason: str, moved_to: str | None = None) -> None:
    """Delete the data of a deleted or transferred issue. An empty row stays, to block late events."""
    if moved_to:  # our comments have moved with it
        orphan_issue(session, issue)
    # The new `attempt` stops a running `publish` task, and the new `revision` a running `ingest` task.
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
