"""A job in a runner's hands: claimed under a lease, then done, failed or queued again."""

import logging

from sqlalchemy import ColumnElement, func, select
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store.columns import after, now
from bot.store.follow_ups import follow_up_of
from bot.store.issues import lock_issue, request_publishing
from bot.store.jobs import trials_of
from bot.store.queue import jobs_in_turn
from bot.store.tables import JobRow
from bot.store.work import backoff, update_if
from workers.schema.protocol import AttemptFailure, Claim, ClaimRequest
from workers.schema.triage import Job

BEATS_PER_LEASE = 10

log = logging.getLogger(__name__)


def claim(session: Session, applicant: ClaimRequest, token: str, settings: ServerSettings) -> Claim | None:
    # If our answer was lost, the runner asks again with the same key.
    repeated = select(JobRow).filter_by(state="running", claim_key=applicant.key, token=token)
    row = session.scalar(repeated) or _take_next(session, applicant, token, settings)
    if row is None:
        return None
    job = Job.model_validate(row.job)
    return Claim(
        job_id=row.id,
        delivery=row.delivery,
        attempt=row.attempt,
        job=job.model_copy(update={"matrix": job.matrix.model_copy(update={"device": applicant.device})}),
        known=[trial for trial in trials_of(session, row.id) if trial.device == applicant.device],
        beat_seconds=settings.lease_seconds / BEATS_PER_LEASE,
        follow_up=follow_up_of(session, row),
    )


def _take_next(
    session: Session, applicant: ClaimRequest, token: str, settings: ServerSettings
) -> JobRow | None:
    # Each time that another runner is quicker, the queue is one shorter.
    while in_turn := jobs_in_turn(session, applicant.device, settings):
        row = update_if(
            session,
            JobRow,
            in_turn[0],
            JobRow.state == "queued",
            state="running",
            attempt=JobRow.attempt + 1,
            due_at=after(settings.lease_seconds),
            started_at=func.coalesce(JobRow.started_at, now()),
            claim_key=applicant.key,
            token=token,
            runner=applicant.name,
            ran_on=applicant.device,
        )
        if row:
            log.info("%s: attempt %d goes to %r", row, row.attempt, applicant.name)
            return row
    return None


def renew(session: Session, job_id: int, attempt: int, token: str, settings: ServerSettings) -> JobRow | None:
    """The fence: gives the job, locked and with a new lease, to its current attempt alone."""
    current = (JobRow.attempt == attempt, JobRow.token == token)
    return _change_running(session, job_id, *current, due_at=after(settings.lease_seconds))


def requeue(row: JobRow, wait_seconds: float = 0) -> None:
    row.state, row.due_at, row.step, row.held_until = "queued", None, None, after(wait_seconds)


def set_back(session: Session, row: JobRow, setback: AttemptFailure, settings: ServerSettings) -> None:
    row.failures += 1
    row.note = setback.reason
    if setback.retry and row.failures < settings.max_attempts:
        log.warning("%s: attempt %d failed, and it will run again: %r", row, row.attempt, row.note)
        requeue(row, backoff(settings.retry_seconds, row.failures))
    else:
        log.error("%s: given up at attempt %d: %r", row, row.attempt, row.note)
        row.state, row.due_at, row.finished_at, row.step = "failed", None, now(), None
        row.unusable = not setback.retry
        request_publishing(session, row.issue_id)


def expire_lease(session: Session, job_id: int, settings: ServerSettings) -> None:
    # Asked again under the lock: a beat may have come since.
    if row := _change_running(session, job_id, JobRow.due_at <= now(), due_at=None):
        set_back(session, row, AttemptFailure(reason=f"{row.runner} stopped beating", retry=True), settings)


def _change_running(
    session: Session, job_id: int, *conditions: ColumnElement[bool], **values: object
) -> JobRow | None:
    issue_id = session.scalar(select(JobRow.issue_id).filter_by(id=job_id))
    if issue_id is None:
        return None
    lock_issue(session, issue_id)
    return update_if(session, JobRow, job_id, JobRow.state == "running", *conditions, **values)
