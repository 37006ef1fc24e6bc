"""Builds the views of runners and waiting work, for `/runners`, `/healthz` and `/metrics`."""

from collections import Counter
from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import exists, func, select, union

from bot.store.columns import now
from bot.store.leases import Priority
from bot.store.marks import is_paused
from bot.store.overview import (
    count_states,
    count_verdicts,
    failures,
    is_control_alive,
    issue_failures,
    waits_in,
)
from bot.store.runners import live_runners, runner_failures
from bot.store.tables import CheckRow, DeliveryRow, IssueRow, JobRow, JobState, PullCheckRow
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.reasons import OVER_QUOTA, Wait, Why, count_by_reason, wait_totals
from workers.schema.triage import Device

MOST_JOBS = 50
IN_JOBS = select(JobRow.token, JobRow.runner).filter_by(state="running")
IN_ROUNDS = union(
    *(select(table.token, table.device).filter_by(state="running") for table in (CheckRow, PullCheckRow))
)


class RunnerView(BaseModel):
    name: str  # the operator sees its host's name, and anyone else sees a number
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
    """The problems that keep the bot from reading events or posting comments."""

    control_is_down: bool
    events_refused: bool  # GitHub's errors keep events from being read
    # The rest count the comments that wait to be posted, by reason.
    paced: int
    refused: int
    given_up: int
    misconfigured: int


class Runners(BaseModel):
    paused: bool
    delays: Delays
    runners: list[RunnerView]
    running: list[QueuedJob]
    queued: list[QueuedJob]  # only the first MOST_JOBS
    queue_length: int
    waiting: dict[Why, int]
    totals: list[str]  # `waiting`, as sentences
    waits: list[Wait]  # only the first MOST_JOBS


def runners(viewer: Viewer) -> Runners:
    """Return the live runners, and the running and waiting jobs that the viewer may see."""
    session = viewer.session
    live = live_runners(session, viewer.settings)
    names = {
        (row.token, row.name): row.name if viewer.is_operator else f"runner {number}"
        for number, row in enumerate(live, start=1)
    }
    busy = {tuple(row) for row in session.execute(IN_JOBS)}
    # A round of checks records no runner's name, so all runners with its token and device count as busy.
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


class Workload(BaseModel):
    """The figures on waiting work that `/healthz` reports."""

    queued_jobs: dict[Device, int]  # by the device whose runners they wait for
    longest_wait_seconds: float
    waiting: dict[Why, int]
    waits: list[Wait]  # only the first MOST_JOBS


class Totals(Workload):
    """The figures that `/metrics` reports."""

    failures: int
    verdicts: dict[str, int]
    states: dict[str, dict[str, int]]  # by table


def workload(viewer: Viewer) -> Workload:
    waits, moment = waits_in(viewer.session, viewer.settings, viewer.scope), now()
    queued = [wait for wait in waits if wait.is_queued_job]
    oldest = min((wait.queued_at or moment for wait in queued), default=moment)
    return Workload(
        queued_jobs=Counter(wait.device or "cpu" for wait in queued),
        longest_wait_seconds=(moment - oldest).total_seconds(),
        waiting=count_by_reason(waits),
        waits=waits[:MOST_JOBS],
    )


def totals(viewer: Viewer) -> Totals:
    session = viewer.session
    # The operator's counts have no filter, so they include events with no issue, and deleted issues.
    deliveries, issues, jobs = [], [], []
    if viewer.is_operator:
        failed = failures(session)
    else:
        seen = select(IssueRow.id).where(viewer.issues).correlate(None)
        deliveries.append(DeliveryRow.issue_id.in_(seen))
        issues.append(viewer.issues)
        jobs.append(JobRow.issue_id.in_(seen))
        failed = [*issue_failures(session, viewer.issues), *runner_failures(session)]
    return Totals(
        **dict(workload(viewer)),
        failures=len(failed),
        verdicts=count_verdicts(session, *jobs),
        states={
            "deliveries": count_states(session, DeliveryRow, *deliveries),
            "issues": count_states(session, IssueRow, *issues),
            "jobs": count_states(session, JobRow, *jobs),
        },
    )
