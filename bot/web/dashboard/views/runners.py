"""The live runners, and the jobs that run or wait."""

from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import func, select, union

from bot.store.pull_request_tables import PullCheckRow
from bot.store.queue import FairShare, Priority, WaitingJob
from bot.store.runners import live_runners
from bot.store.tables import CheckRow, IssueRow, JobRow, JobState
from bot.web.dashboard.views.delays import Delays, pause_and_delays
from bot.web.dashboard.views.viewer import Viewer
from workers.schema.triage import Device

MOST_JOBS = 50
IN_ROUNDS = union(
    *(select(table.token, table.device).filter_by(state="running") for table in (CheckRow, PullCheckRow))
)


class RunnerView(BaseModel):
    name: str  # its host's, for the operator; a number for anyone else
    device: Device
    seen_at: datetime
    is_busy: bool


class QueuedJob(BaseModel):
    repository: str
    number: int
    title: str
    state: JobState
    device: Device | None
    asked_by: str  # maintainer, author, backfill or follow-up
    since: datetime
    runner: str | None
    step: str | None
    is_over_quota: bool = False  # it waits, even beside an idle runner


class Runners(BaseModel):
    paused: bool
    delays: Delays
    runners: list[RunnerView]
    running: list[QueuedJob]
    queued: list[QueuedJob]  # the first of them
    queue_length: int


def runners(viewer: Viewer) -> Runners:
    session = viewer.session
    live = live_runners(session, viewer.settings)
    names = {
        (row.token, row.name): row.name if viewer.is_operator else f"runner {place}"
        for place, row in enumerate(live, start=1)
    }
    busy = {
        tuple(row) for row in session.execute(select(JobRow.token, JobRow.runner).filter_by(state="running"))
    }
    # A sweep's round names no runner, so those that share a token look alike.
    sweeping = {tuple(row) for row in session.execute(IN_ROUNDS)}
    waiting = select(func.count()).join_from(JobRow, IssueRow).where(JobRow.state == "queued", viewer.issues)
    paused, delays = pause_and_delays(viewer)
    return Runners(
        paused=paused,
        delays=delays,
        runners=[
            RunnerView(
                name=names[row.token, row.name],
                device=row.device,
                seen_at=row.beat_at,
                is_busy=(row.token, row.name) in busy or (row.token, row.device) in sweeping,
            )
            for row in live
        ],
        running=_jobs(viewer, "running", names),
        queued=_jobs(viewer, "queued", {}),
        queue_length=session.execute(waiting).scalar_one(),
    )


def _jobs(viewer: Viewer, state: JobState, names: dict[tuple[str, str], str]) -> list[QueuedJob]:
    since = func.coalesce(JobRow.started_at, JobRow.created_at).label("since")
    job = (JobRow.state, JobRow.device, JobRow.priority, JobRow.step, JobRow.token, JobRow.runner, since)
    query = (
        select(
            IssueRow.repository_id,
            IssueRow.number,
            IssueRow.title,
            JobRow.follows,
            JobRow.id,
            JobRow.requester,
            JobRow.started_at,
            *job,
        )
        .join_from(JobRow, IssueRow)
        .where(JobRow.state == state, viewer.issues)
        .order_by(JobRow.priority, JobRow.id)
    )
    rows = viewer.session.execute(query.limit(MOST_JOBS)).all()
    share = FairShare(viewer.session) if rows and state == "queued" else None
    return [
        QueuedJob(
            **row._asdict() | {"runner": names.get((row.token, row.runner))},
            asked_by="follow-up" if row.follows else Priority(row.priority).name.lower(),
            repository=viewer.repositories[row.repository_id],
            is_over_quota=share is not None
            and not share.allows(
                WaitingJob(row.id, row.priority, row.requester, row.repository_id, bool(row.started_at)),
                viewer.settings,
            ),
        )
        for row in rows
    ]
