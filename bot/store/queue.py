"""Whose turn it is. The broker only wakes a runner; the order of jobs is decided here."""

from collections import Counter
from datetime import UTC, datetime
from enum import IntEnum
from typing import Literal, NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from bot.settings import StoreSettings
from bot.store.columns import DAY_SECONDS, after, now
from bot.store.runners import stand_in_for
from bot.store.tables import IssueRow, JobRow
from workers.schema.triage import Device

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
