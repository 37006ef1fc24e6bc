"""Leasing work to runners, and choosing which job runs next. The broker only wakes a runner.

A lease covers the rows that one claim took: one job, or a round of checks. Heartbeats keep it alive.
"""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session

from bot.settings import ServerSettings, StoreSettings
from bot.store.columns import DAY_SECONDS, after, now
from bot.store.runners import device_serving
from bot.store.tables import CheckRow, IssueRow, JobRow, PullCheckRow
from workers.schema.protocol import AttemptFailure, ClaimRequest
from workers.schema.triage import Device, Message, Trial

log = logging.getLogger(__name__)

R = TypeVar("R", bound=JobRow | CheckRow | PullCheckRow)
BEATS_PER_LEASE = 10
NEVER = datetime.min.replace(tzinfo=UTC)


class Priority(IntEnum):
    MAINTAINER = 0
    AUTHOR = 1  # automatic jobs and those that an author asks for; only these count against the quotas
    ASKED_FOLLOW_UP = 2
    BACKFILL = 3
    FOLLOW_UP = 4


def beat_seconds(settings: ServerSettings) -> float:
    return settings.lease_seconds / BEATS_PER_LEASE


def reusable(trials: Iterable[Trial]) -> list[Trial]:
    """Return the trials whose script ran. The others are tried again, as their install may yet succeed."""
    return [trial for trial in trials if not trial.observation.not_run]


class Leases(ABC, Generic[R]):
    """Claims, renews and ends the leases on one table of work, within one transaction.

    The `**lease` arguments are the column values that identify a lease: the runner's token, and either the
    claim's key or a row's id and attempt.
    """

    table: type[R]

    def __init__(self, session: Session, settings: ServerSettings) -> None:
        self.session = session
        self.settings = settings

    @abstractmethod
    def next_ids(self, request: ClaimRequest) -> list[int]:
        """Return the ids of the queued rows that this runner should get next, or an empty list."""

    @abstractmethod
    def assignment(self, request: ClaimRequest, rows: Sequence[R]) -> Message | None:
        """Build the message that tells the runner what to do for the rows that it has claimed."""

    @abstractmethod
    def must_yield(self, row: R) -> bool:
        """Return whether more urgent work is waiting for this row's runner."""

    @abstractmethod
    def add_trial(self, row: R, position: int, trial: Trial) -> None: ...

    @abstractmethod
    def finish(self, row: R, result: Any) -> None: ...

    @abstractmethod
    def on_given_up(self, row: R, failure: AttemptFailure) -> None: ...

    def requeue(self, row: R, *, after_failure: bool = False) -> None:
        """Queue the row again. By default there is no backoff, as a sweep has a deadline."""
        row.state, row.due_at = "queued", None

    def on_claimed(self, row: R, request: ClaimRequest) -> None:
        """Record anything else about a new attempt."""

    def on_beat(self, row: R, step: str | None) -> None:
        """Record what the runner is doing."""

    def lock_parent(self, row_id: int) -> None:
        """Lock the row's issue or pull request, if that must happen before the row itself is locked."""

    def runner_of(self, row: R) -> str:
        return "its runner"

    def device_of(self, row: R) -> Device:
        """Return the device that the row's last attempt ran on."""
        return row.device or "cpu"

    def claim(self, request: ClaimRequest, token: str) -> None:
        """Lease the next queued work to the runner, if there is any."""
        if self.held(claim_key=request.key, token=token):  # our answer was lost, and it asks again
            return
        # This loop ends: whenever another runner wins the race, the queue gets shorter.
        while ids := self.next_ids(request):
            taken = self._update(
                self.table.id.in_(ids),
                self.table.state == "queued",
                state="running",
                attempt=self.table.attempt + 1,
                due_at=after(self.settings.lease_seconds),
                claim_key=request.key,
                token=token,
            )
            for row in taken:
                self.on_claimed(row, request)
            if taken:
                return

    def held(self, **lease: Any) -> Sequence[R]:
        return self.session.scalars(select(self.table).where(*self._held_by(lease))).all()

    def renew(self, **lease: Any) -> Sequence[R]:
        """Extend the lease and return its rows, locked. Return no rows if the lease has ended."""
        if "id" in lease:
            self.lock_parent(lease["id"])
        return self._update(*self._held_by(lease), due_at=after(self.settings.lease_seconds))

    def beat(self, step: str | None, **lease: Any) -> bool:
        """Renew the lease. Return False if it has ended, or ends now to make way for more urgent work."""
        rows = self.renew(**lease)
        for row in rows:
            self.on_beat(row, step)
        if rows and self.must_yield(rows[0]):
            for row in rows:
                self.requeue(row)  # it goes on later from the trials that it has reported
            return False
        return bool(rows)

    def release(self, **lease: Any) -> Sequence[R]:
        """Queue the lease's rows again, without counting a failure."""
        rows = self.renew(**lease)
        for row in rows:
            self.requeue(row)
        return rows

    def fail(self, row: R, failure: AttemptFailure) -> None:
        """Requeue the row after a failed attempt, or give it up if a retry is useless or not allowed."""
        row.note = failure.reason
        if failure.retry:
            row.failures += 1
        if failure.retry and row.failures < self.settings.max_attempts:
            log.warning("%s: attempt %d failed, and it will run again: %r", row, row.attempt, row.note)
            self.requeue(row, after_failure=True)
        else:
            log.error("%s: given up at attempt %d: %r", row, row.attempt, row.note)
            row.state, row.due_at = "failed", None
            self.on_given_up(row, failure)

    def expire(self, row_id: int | None = None) -> None:
        """Count a failed attempt for each row whose lease has run out, or only for the row `row_id`."""
        # The time is compared under the row's lock, as a beat may have come since the caller looked.
        expired = [self.table.state == "running", self.table.due_at <= now()]
        if row_id is not None:
            self.lock_parent(row_id)
            expired.append(self.table.id == row_id)
        for row in self._update(*expired, due_at=None):
            self.fail(row, AttemptFailure(reason=f"{self.runner_of(row)} stopped beating", retry=True))

    def _held_by(self, lease: dict[str, Any]) -> list[ColumnElement[bool]]:
        return [getattr(self.table, name) == value for name, value in {**lease, "state": "running"}.items()]

    def _update(self, *conditions: ColumnElement[bool], **values: object) -> Sequence[R]:
        statement = update(self.table).where(*conditions).values(values).returning(self.table)
        options = statement.execution_options(synchronize_session=False, populate_existing=True)
        return self.session.scalars(options).all()


class WaitingJob(NamedTuple):
    """A queued job, with the fields that decide its place in the queue."""

    id: int
    priority: int
    requester: str
    repository_id: int
    resumes: bool


class FairShare:
    """The use of the runners in the last 24 hours, by person and repository, for quotas and fair order."""

    def __init__(self, session: Session) -> None:
        self.counted: Counter[str | int] = Counter()  # by requester, and by repository's id
        self.last_at: dict[str | int, datetime] = {}
        columns = (JobRow.started_at, JobRow.priority, JobRow.requester, IssueRow.repository_id)
        recent = select(*columns).join(IssueRow).where(JobRow.started_at > after(-DAY_SECONDS))
        oldest_first = recent.order_by(JobRow.started_at)
        for started_at, priority, requester, repository_id in session.execute(oldest_first):
            for served in (requester, repository_id):
                if priority == Priority.AUTHOR:
                    self.counted[served] += 1
                self.last_at[served] = started_at or NEVER

    def used_up_quota(
        self, job: WaitingJob, settings: StoreSettings
    ) -> Literal["author-quota", "repository-quota"] | None:
        """Return the quota that keeps this job from starting, if one does."""
        if job.resumes or job.priority != Priority.AUTHOR:
            return None
        if self.counted[job.requester] >= settings.author_quota:
            return "author-quota"
        if self.counted[job.repository_id] >= settings.repository_quota:
            return "repository-quota"
        return None

    def rank(self, job: WaitingJob) -> tuple[int, bool, datetime, datetime, int]:
        """Return a sort key: priority, resumed jobs first, then the least recently served repo and person."""
        repository, person = (self.last_at.get(key, NEVER) for key in (job.repository_id, job.requester))
        return job.priority, not job.resumes, repository, person, job.id


def claimable_jobs(
    session: Session, device: Device, settings: StoreSettings, lowest: Priority = Priority.FOLLOW_UP
) -> list[int]:
    """Return the ids of jobs that a runner of this device may start now, with the next to run first.

    Of one person's jobs with the same repository and priority, only the oldest is listed, and the oldest that
    was interrupted. Jobs over a quota, or less urgent than `lowest`, are left out.
    """
    devices = {device}
    if device_serving(session, "cuda", settings) == device:
        devices.add("cuda")
    groups = (JobRow.priority, JobRow.requester, IssueRow.repository_id, JobRow.started_at.is_not(None))
    query = (
        select(func.min(JobRow.id), *groups)
        .join(IssueRow)
        .where(JobRow.state == "queued", JobRow.held_until <= now(), JobRow.device.in_(devices))
        .where(JobRow.follows.is_(None) | (JobRow.device == device))  # it needs the verdict's own device
        .where(JobRow.priority <= int(lowest))
        .group_by(*groups)
    )
    waiting = [WaitingJob(*row) for row in session.execute(query)]
    if not waiting:
        return []
    share = FairShare(session)
    return [job.id for job in sorted(waiting, key=share.rank) if not share.used_up_quota(job, settings)]


def has_job_before_checks(session: Session, device: Device, settings: StoreSettings) -> bool:
    """Return whether a runner of this device could start a job now, other than an unasked follow-up."""
    return bool(claimable_jobs(session, device, settings, Priority.BACKFILL))


def delays_a_verdict(session: Session, running: JobRow, settings: ServerSettings) -> bool:
    """Return whether this is a follow-up that should stop for a more urgent job that has waited a heartbeat.

    If any runner were idle, it would have taken that job by then.
    """
    if running.follows is None:
        return False
    has_waited = JobRow.created_at < after(-beat_seconds(settings))
    ahead = (JobRow.follows.is_(None), JobRow.priority < running.priority, has_waited)
    is_next = JobRow.id.in_(claimable_jobs(session, running.ran_on or "cpu", settings)[:1])
    return session.scalar(select(JobRow.id).where(is_next, *ahead)) is not None


def has_used_quota(session: Session, author: str, settings: StoreSettings) -> bool:
    """Return whether the author has had their daily quota of jobs, queued ones included."""
    by_author = (JobRow.requester == author, JobRow.priority == Priority.AUTHOR, JobRow.device.is_not(None))
    count = select(func.count()).where(*by_author, JobRow.created_at > after(-DAY_SECONDS))
    return session.execute(count).scalar_one() >= settings.author_quota
