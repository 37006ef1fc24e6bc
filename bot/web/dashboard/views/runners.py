"""The live runners, and the jobs that run or wait."""

from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import func, select

from bot.store.marks import is_paused
from bot.store.queue import Priority
from bot.store.runners import live_runners
from bot.store.tables import CheckRow, IssueRow, JobRow, JobState
from bot.web.dashboard.views.viewer import Viewer
from workers.schema.triage import Device

MOST_JOBS = 50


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


class Runners(BaseModel):
    paused: bool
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
    rounds = select(CheckRow.token, CheckRow.device).filter_by(state="running").distinct()
    sweeping = {tuple(row) for row in session.execute(rounds)}
    waiting = select(func.count()).join_from(JobRow, IssueRow).where(JobRow.state == "queued", viewer.issues)
    return Runners(
        paused=is_paused(session),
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
        select(IssueRow.repository_id, IssueRow.number, IssueRow.title, JobRow.follows, *job)
        .join_from(JobRow, IssueRow)
        .where(JobRow.state == state, viewer.issues)
        .order_by(JobRow.priority, JobRow.id)
    )
    return [
        QueuedJob(
            **row._asdict() | {"runner": names.get((row.token, row.runner))},
            asked_by="follow-up" if row.follows else Priority(row.priority).name.lower(),
            repository=viewer.repositories[row.repository_id],
        )
        for row in viewer.session.execute(query.limit(MOST_JOBS))
    ]
