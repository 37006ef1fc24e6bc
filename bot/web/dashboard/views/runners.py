"""The live runners, and the jobs that run or wait."""

from collections import Counter
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import exists, func, select, union

from bot.store.marks import is_paused
from bot.store.pull_request_tables import PullCheckRow
from bot.store.queue import Priority
from bot.store.runners import live_runners
from bot.store.tables import CheckRow, DeliveryRow, IssueRow, JobRow, JobState
from bot.store.waits import is_control_alive, waits_in
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.waits import OVER_QUOTA, Wait, Why, count_by_reason, wait_totals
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
    wait: Wait | None = None
    is_over_quota: bool = False


class Delays(BaseModel):
    control_is_down: bool
    events_refused: bool  # GitHub's errors keep events from being read
    # Comments that are owed, by why they wait.
    paced: int
    refused: int
    given_up: int
    misconfigured: int


class Runners(BaseModel):
    paused: bool
    delays: Delays
    runners: list[RunnerView]
    running: list[QueuedJob]
    queued: list[QueuedJob]  # the first of them
    queue_length: int
    waiting: dict[Why, int]
    totals: list[str]  # the same, in sentences
    waits: list[Wait]  # the first of them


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
    waits = waits_in(session, viewer.settings, viewer.scope)
    in_queue = {(wait.repository, wait.number): wait for wait in waits if wait.is_queued_job}
    queued = _jobs(viewer, "queued", {})
    for job in queued:
        job.wait = in_queue.get((job.repository, job.number))
        job.is_over_quota = job.wait is not None and job.wait.why in OVER_QUOTA
    return Runners(
        paused=is_paused(session),
        delays=_delays(viewer, waits),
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
        queued=queued,
        queue_length=sum(wait.is_queued_job for wait in waits),
        waiting=count_by_reason(waits),
        totals=wait_totals(waits),
        waits=waits[:MOST_JOBS],
    )


def _delays(viewer: Viewer, waits: list[Wait]) -> Delays:
    comments = Counter(wait.why for wait in waits if wait.work == "comment")
    is_refused = exists().where(DeliveryRow.state == "pending", DeliveryRow.failures > 0)
    return Delays(
        control_is_down=not is_control_alive(viewer.session, viewer.settings),
        events_refused=viewer.session.execute(select(is_refused)).scalar_one(),
        paced=comments["pace"],
        refused=comments["github-errors"],
        given_up=comments["given-up"],
        misconfigured=comments["invalid-config"],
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
    rows = viewer.session.execute(query.limit(MOST_JOBS)).all()
    return [
        QueuedJob(
            **row._asdict() | {"runner": names.get((row.token, row.runner))},
            asked_by="follow-up" if row.follows else Priority(row.priority).name.lower(),
            repository=viewer.repositories[row.repository_id],
        )
        for row in rows
    ]
