"""Work in a runner's hands: taken under a lease, kept by heartbeats, then finished, failed or queued again.

A lease covers the running rows that one claim took: one job, or the checks of a sweep's round.

Whose turn it is. The broker only wakes a runner; the order of jobs is decided here.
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
from bot.store.runners import stand_in_for
from bot.store.tables import CheckRow, IssueRow, JobRow, PullCheckRow
from workers.schema.protocol import AttemptFailure, ClaimRequest
from workers.schema.triage import Device, Message, Trial

log = logging.getLogger(__name__)

R = TypeVar("R", bound=JobRow | CheckRow | PullCheckRow)
BEATS_PER_LEASE = 10


def beat_seconds(settings: ServerSettings) -> float:
    return settings.lease_seconds / BEATS_PER_LEASE


def reusable(trials: Iterable[Trial]) -> list[Trial]:
    """The trials that the next attempt need not repeat. A failed install may succeed on another runner."""
    return [trial for trial in trials if not trial.observation.not_run]


class Leases(ABC, Generic[R]):
    """The leases on one kind of work, within one transaction.

    `lease` is the columns that name one: the runner's token, with a claim's key or an id and an attempt.
    """

    table: type[R]

    def __init__(self, session: Session, settings: ServerSettings) -> None:
        self.session = session
        self.settings = settings

    @abstractmethod
    def next_in_turn(self, request: ClaimRequest) -> list[int]:
        """The ids of the queued rows that this runner should get together, if there are any."""

    @abstractmethod
    def assignment(self, request: ClaimRequest, rows: Sequence[R]) -> Message | None:
        """What the runner is told about the rows that it has claimed."""

    @abstractmethod
    def must_yield(self, row: R) -> bool:
        """Whether more urgent work is waiting for this row's runner."""

    @abstractmethod
    def add_trial(self, row: R, position: int, trial: Trial) -> None: ...

    @abstractmethod
    def finish(self, row: R, result: Any) -> None: ...

    @abstractmethod
    def requeue(self, row: R, *, after_failure: bool = False) -> None: ...

    @abstractmethod
    def on_given_up(self, row: R, failure: AttemptFailure) -> None: ...

    def on_claimed(self, row: R, request: ClaimRequest) -> None:
        """Record anything else about a new attempt."""

    def on_beat(self, row: R, step: str | None) -> None:
        """Record what the runner is doing."""

    def lock_first(self, row_id: int) -> None:
        """Take any lock that must come before the row's own."""

    def runner_of(self, row: R) -> str:
        return "its runner"

    def device_of(self, row: R) -> Device:
        """The device that the row's last attempt ran on."""
        return row.device or "cpu"

    def claim(self, request: ClaimRequest, token: str) -> None:
        """Give the runner a lease on the next work in turn, if there is any."""
        if self.held(claim_key=request.key, token=token):  # our answer was lost, and it asks again
            return
        # Each time that another runner is quicker, the queue is shorter.
        while ids := self.next_in_turn(request):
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
        """Extend the lease, and return its rows, locked. Empty if it has ended: this stops late reports."""
        if "id" in lease:
            self.lock_first(lease["id"])
        return self._update(*self._held_by(lease), due_at=after(self.settings.lease_seconds))

    def beat(self, step: str | None, **lease: Any) -> bool:
        """Renew the lease. False if it has ended, or ends now to make way for more urgent work."""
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
        """Queue the row again, or give it up. Asking for what can't be had does not count in `failures`."""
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
        """Fail the attempt at this row, or at every row, whose lease has run out."""
        # The time is compared under the row's lock, as a beat may have come since the caller looked.
        expired = [self.table.state == "running", self.table.due_at <= now()]
        if row_id is not None:
            self.lock_first(row_id)
            expired.append(self.table.id == row_id)
        for row in self._update(*expired, due_at=None):
            self.fail(row, AttemptFailure(reason=f"{self.runner_of(row)} stopped beating", retry=True))

    def _held_by(self, lease: dict[str, Any]) -> list[ColumnElement[bool]]:
        return [getattr(self.table, name) == value for name, value in {**lease, "state": "running"}.items()]

    def _update(self, *conditions: ColumnElement[bool], **values: object) -> Sequence[R]:
        statement = update(self.table).where(*conditions).values(values).returning(self.table)
        options = statement.execution_options(synchronize_session=False, populate_existing=True)
        return self.session.scalars(options).all()


NEVER = datetime.min.replace(tzinfo=UTC)


class Priority(IntEnum):
    MAINTAINER = 0
    AUTHOR = 1  # unasked, or by the author's own command; only these count against the quotas
    ASKED_FOLLOW_UP = 2
    BACKFILL = 3
    FOLLOW_UP = 4


class WaitingJob(NamedTuple):
    """The oldest job of one person in one repository."""

    id: int
    priority: int
    requester: str
    repository_id: int
    resumes: bool


class FairShare:
    """Who has had the runners within the last day."""

    def __init__(self, session: Session) -> None:
        self.counted: Counter[str | int] = Counter()  # by requester, and by repository's id
        self.last_at: dict[str | int, datetime] = {}
        columns = (JobRow.started_at, JobRow.priority, JobRow.requester, IssueRow.repository_id)
        recent = select(*columns).join(IssueRow).where(JobRow.started_at > after(-DAY_SECONDS))
        for started_at, priority, requester, repository_id in session.execute(
            recent.order_by(JobRow.started_at)
        ):
            for served in (requester, repository_id):
                self.counted[served] += priority == Priority.AUTHOR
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
        """Repositories take turns, and within each the people."""
        repository, person = (self.last_at.get(key, NEVER) for key in (job.repository_id, job.requester))
        return job.priority, not job.resumes, repository, person, job.id


def jobs_in_turn(
    session: Session, device: Device, settings: StoreSettings, down_to: Priority = Priority.FOLLOW_UP
) -> list[int]:
    """The jobs that a runner of this device may have now, the best first."""
    devices = {device, *(["cuda"] if stand_in_for(session, "cuda", settings) == device else [])}
    groups = (JobRow.priority, JobRow.requester, IssueRow.repository_id, JobRow.started_at.is_not(None))
    query = (
        select(func.min(JobRow.id), *groups)
        .join(IssueRow)
        .where(JobRow.state == "queued", JobRow.held_until <= now(), JobRow.device.in_(devices))
        .where(JobRow.follows.is_(None) | (JobRow.device == device))  # it needs the verdict's own device
        .where(JobRow.priority <= int(down_to))
        .group_by(*groups)
    )
    waiting = [WaitingJob(*row) for row in session.execute(query)]
    if not waiting:
        return []
    share = FairShare(session)
    return [job.id for job in sorted(waiting, key=share.rank) if not share.used_up_quota(job, settings)]


def keeps_a_verdict_waiting(session: Session, running: JobRow, settings: StoreSettings, grace: float) -> bool:
    """Whether a follow-up should give up its runner. Within `grace` seconds an idle one would have come."""
    if running.follows is None:
        return False
    ahead = (JobRow.follows.is_(None), JobRow.priority < running.priority, JobRow.created_at < after(-grace))
    in_turn = JobRow.id.in_(jobs_in_turn(session, running.ran_on or "cpu", settings)[:1])
    return session.scalar(select(JobRow.id).where(in_turn, *ahead)) is not None


def has_used_quota(session: Session, author: str, settings: StoreSettings) -> bool:
    """For a command, which is better refused than left waiting. Jobs that haven't begun count too."""
    theirs = (JobRow.requester == author, JobRow.priority == Priority.AUTHOR, JobRow.device.is_not(None))
    count = select(func.count()).where(*theirs, JobRow.created_at > after(-DAY_SECONDS))
    return session.execute(count).scalar_one() >= settings.author_quota
