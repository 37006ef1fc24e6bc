"""Leasing issues' jobs to runners, and deciding which repositories a runner may fetch."""

import logging
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store import jobs
from bot.store.columns import after, now
from bot.store.follow_ups import follow_up_of
from bot.store.issues import lock_issue, request_publishing
from bot.store.leases import Leases, beat_seconds, claimable_jobs, delays_a_verdict, reusable
from bot.store.repositories import find_repository
from bot.store.tables import CheckRow, IssueRow, JobRow, RepositoryRow
from bot.store.work import backoff
from workers.schema.follow_up import FollowUpResult
from workers.schema.protocol import AttemptFailure, Claim, ClaimRequest
from workers.schema.triage import Device, Findings, Job, Trial

log = logging.getLogger(__name__)


def requeue(row: JobRow, wait_seconds: float = 0) -> None:
    row.state, row.due_at, row.step, row.held_until = "queued", None, None, after(wait_seconds)


class JobLeases(Leases[JobRow]):
    table = JobRow

    def next_ids(self, request: ClaimRequest) -> list[int]:
        return claimable_jobs(self.session, request.device, self.settings)[:1]

    def assignment(self, request: ClaimRequest, rows: Sequence[JobRow]) -> Claim:
        [row] = rows
        job = Job.model_validate(row.job)
        matrix = job.matrix.model_copy(update={"device": request.device})
        earlier = reusable(jobs.trials_of(self.session, row.id))
        return Claim(
            job_id=row.id,
            delivery=row.delivery,
            attempt=row.attempt,
            job=job.model_copy(update={"matrix": matrix}),
            known=[trial for trial in earlier if trial.device == request.device],
            beat_seconds=beat_seconds(self.settings),
            follow_up=follow_up_of(self.session, row),
        )

    def must_yield(self, row: JobRow) -> bool:
        return delays_a_verdict(self.session, row, self.settings)

    def add_trial(self, row: JobRow, position: int, trial: Trial) -> None:
        jobs.add_trial(self.session, row, position, trial)

    def finish(self, row: JobRow, result: Findings | FollowUpResult) -> None:
        jobs.finish(self.session, row, result)
        log.info("%s: %s", row, row.status or "followed up")

    def requeue(self, row: JobRow, *, after_failure: bool = False) -> None:
        requeue(row, backoff(self.settings.retry_seconds, row.failures) if after_failure else 0)

    def on_given_up(self, row: JobRow, failure: AttemptFailure) -> None:
        row.finished_at, row.step, row.unusable = now(), None, not failure.retry
        request_publishing(self.session, row.issue_id)

    def on_claimed(self, row: JobRow, request: ClaimRequest) -> None:
        row.started_at, row.runner, row.ran_on = row.started_at or now(), request.name, request.device
        log.info("%s: attempt %d goes to %r", row, row.attempt, request.name)

    def on_beat(self, row: JobRow, step: str | None) -> None:
        row.step = step

    def lock_parent(self, row_id: int) -> None:
        if issue_id := self.session.scalar(select(JobRow.issue_id).filter_by(id=row_id)):
            lock_issue(self.session, issue_id)

    def runner_of(self, row: JobRow) -> str:
        return str(row.runner)

    def device_of(self, row: JobRow) -> Device:
        return row.ran_on or "cpu"


def fetchable_repository(
    session: Session, name: str, token: str, settings: ServerSettings
) -> RepositoryRow | None:
    """Return the repository if a runner with this token is now running one of its tests, or else None."""
    repository = find_repository(session, name)
    if repository is None or repository.is_nameless or not settings.serves(repository.name):
        return None
    held = {"state": "running", "token": token}
    if session.scalar(select(CheckRow.id).filter_by(**held, repository_id=repository.id)):
        return repository
    is_checked = JobRow.id.in_(select(CheckRow.job_id).filter_by(**held))
    is_held = is_checked | ((JobRow.state == "running") & (JobRow.token == token))
    jobs = select(JobRow.job).join(IssueRow).where(IssueRow.repository_id == repository.id, is_held)
    return repository if any(job and Job.model_validate(job).test for job in session.scalars(jobs)) else None
