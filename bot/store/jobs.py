"""A job's life: queued, running under a lease, then done, failed or queued again."""

import logging

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.reading.report import Report
from bot.settings import ServerSettings
from bot.store.tables import IssueRow, JobRow, TrialRow, after, now
from bot.store.work import backoff, change, due_ids
from workers.messages import Findings, Job, Trial
from workers.protocol import Claim, Setback

BEATS_PER_LEASE = 10
LONGEST_RESEND_SECONDS = 900

log = logging.getLogger(__name__)


def add_job(
    session: Session, issue_id: int, delivery_id: int | None, report: Report, plan: Job | Findings
) -> JobRow:
    row = JobRow(issue_id=issue_id, delivery_id=delivery_id, report=report.model_dump(mode="json"))
    session.add(row)
    if isinstance(plan, Job):
        row.job, row.due_at = plan.model_dump(mode="json"), now()
    else:
        finish(session, row, plan)
    session.flush()
    return row


def take_for_dispatch(session: Session, job_id: int, settings: ServerSettings) -> Job | None:
    row = change(session, JobRow, job_id, JobRow.state == "queued", JobRow.due_at <= now(), step=None)
    if row is None:
        return None
    # A lost message looks like a busy runner, so it is sent again, but ever more rarely.
    age = (now() - row.created_at).total_seconds()
    row.due_at = after(min(max(age, settings.lease_seconds), LONGEST_RESEND_SECONDS))
    return Job.model_validate(row.job)


def claim(session: Session, job_id: int, runner: str, settings: ServerSettings) -> Claim | None:
    row = change(
        session,
        JobRow,
        job_id,
        JobRow.state == "queued",
        # After a setback, an old copy of the message must not cut the wait short.
        JobRow.held_until <= now(),
        state="running",
        attempt=JobRow.attempt + 1,
        due_at=after(settings.lease_seconds),
        runner=runner,
    )
    if row is None:
        return None
    trials = select(TrialRow.trial).filter_by(job_id=job_id).order_by(TrialRow.attempt, TrialRow.position)
    return Claim(
        attempt=row.attempt,
        job=Job.model_validate(row.job),
        known=[Trial.model_validate(trial) for trial in session.scalars(trials)],
        beat_seconds=settings.lease_seconds / BEATS_PER_LEASE,
    )


def renew(session: Session, job_id: int, attempt: int, settings: ServerSettings) -> JobRow | None:
    """The fence: gives the job, locked and with a new lease, to its current attempt alone."""
    current = (JobRow.state == "running", JobRow.attempt == attempt)
    return change(session, JobRow, job_id, *current, due_at=after(settings.lease_seconds))


def add_trial(session: Session, row: JobRow, position: int, trial: Trial) -> None:
    dumped = trial.model_dump(mode="json")
    session.merge(TrialRow(job_id=row.id, attempt=row.attempt, position=position, trial=dumped))


def finish(session: Session, row: JobRow, findings: Findings) -> None:
    row.findings = findings.model_dump(mode="json")
    row.state, row.due_at, row.finished_at, row.step = "done", None, now(), None
    change(session, IssueRow, row.issue_id, state="publishing", due_at=now())


def requeue(row: JobRow, wait_seconds: float = 0) -> None:
    row.state = "queued"
    row.due_at = row.held_until = after(wait_seconds)


def set_back(session: Session, row: JobRow, setback: Setback, settings: ServerSettings) -> None:
    row.failures += 1
    row.note = setback.reason
    if setback.retry and row.failures < settings.max_attempts:
        log.warning("job %d: attempt %d failed, and it will run again: %r", row.id, row.attempt, row.note)
        requeue(row, backoff(settings.retry_seconds, row.failures))
    else:
        log.error("job %d: given up at attempt %d: %r", row.id, row.attempt, row.note)
        row.state, row.due_at, row.finished_at = "failed", None, now()
        change(session, IssueRow, row.issue_id, state="failed", note=f"job {row.id} failed")


def expire_leases(session: Session, settings: ServerSettings) -> None:
    running = JobRow.state == "running"
    for job_id in due_ids(session, JobRow, running):
        # Asked again under the lock: a beat may have come since.
        if row := change(session, JobRow, job_id, running, JobRow.due_at <= now(), due_at=None):
            set_back(session, row, Setback(reason=f"{row.runner} stopped beating", retry=True), settings)
