"""The figures of `/healthz` and `/metrics`, counted over what the viewer may see."""

from collections import Counter

from pydantic import BaseModel
from sqlalchemy import select

from bot.store.columns import now
from bot.store.overview import count_states, count_verdicts, failures, issue_failures
from bot.store.runners import runner_failures
from bot.store.tables import DeliveryRow, IssueRow, JobRow
from bot.store.waits import waits_in
from bot.web.dashboard.views.runners import MOST_JOBS
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.waits import Wait, Why, count_by_reason
from workers.schema.triage import Device


class Workload(BaseModel):
    queued_jobs: dict[Device, int]  # by the device whose runners they wait for
    longest_wait_seconds: float
    waiting: dict[Why, int]
    waits: list[Wait]  # the first of them


class Totals(Workload):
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
    # The operator is also told of events that are about no issue, and of issues that are gone.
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
