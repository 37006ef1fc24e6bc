"""The state of things, for `/healthz`, `/metrics` and `status`."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from bot.settings import ServerSettings, StoreSettings
from bot.store.columns import now
from bot.store.comment_context import verdict_of
from bot.store.marks import RECOVERED, is_paused, read_mark
from bot.store.pull_request_tables import PullRequestRow
from bot.store.runners import live_runners, runner_failures, stand_in_for
from bot.store.sweeps.problems import sweep_problems
from bot.store.tables import DeliveryRow, IssueRow, JobRow, RepositoryRow
from bot.writing.verdict import verdict
from workers.schema.triage import Device

MOST_SHADOWS = 50
MISSED_TICKS = 3


@dataclass(frozen=True)
class Overview:
    paused: bool
    seconds_since_recovery: float | None
    runners: Counter[Device]
    queued: Counter[Device]  # by the device whose runners they wait for
    longest_wait_seconds: float


def overview(session: Session, settings: StoreSettings) -> Overview:
    queued: Counter[Device] = Counter()
    oldest = moment = now()
    waiting = select(JobRow.device, func.count(), func.min(JobRow.created_at)).filter_by(state="queued")
    for device, count, since in session.execute(waiting.group_by(JobRow.device)).all():
        queued[stand_in_for(session, device or "cpu", settings)] += count
        oldest = min(oldest, since)
    recovered = read_mark(session, RECOVERED)
    return Overview(
        paused=is_paused(session),
        seconds_since_recovery=(moment - recovered).total_seconds() if recovered else None,
        runners=Counter(runner.device for runner in live_runners(session, settings)),
        queued=queued,
        longest_wait_seconds=(moment - oldest).total_seconds(),
    )


def is_control_alive(seconds_since_recovery: float | None, settings: ServerSettings) -> bool:
    patience = MISSED_TICKS * settings.retry_seconds + settings.lease_seconds
    return seconds_since_recovery is not None and seconds_since_recovery < patience


def count_states(session: Session, table: type[DeliveryRow | IssueRow | JobRow]) -> dict[str, int]:
    return dict(session.execute(select(table.state, func.count()).group_by(table.state)).all())


def count_verdicts(session: Session) -> dict[str, int]:
    query = select(JobRow.status, func.count()).filter_by(state="done", follows=None).group_by(JobRow.status)
    return {str(status): count for status, count in session.execute(query)}


def failed_jobs(session: Session) -> list[JobRow]:
    """Those that no later job has taken the place of."""
    latest = select(func.max(JobRow.id)).group_by(JobRow.issue_id)
    return list(session.scalars(select(JobRow).where(JobRow.state == "failed", JobRow.id.in_(latest))))


def failures(session: Session) -> list[tuple[str, str]]:
    """All that was given up, or that GitHub is refusing: what, and why."""
    put_off = (DeliveryRow.state == "pending") & (DeliveryRow.failures > 0)
    deliveries = session.scalars(select(DeliveryRow).where((DeliveryRow.state == "failed") | put_off))
    never_answered = (
        (IssueRow.state == "gone") & IssueRow.taken_up_at.is_not(None) & IssueRow.commented_at.is_(None)
    )
    refused = (IssueRow.state == "publishing") & (IssueRow.failures > 0)
    issues = session.scalars(
        select(IssueRow).where(IssueRow.state.in_(["failed", "locked"]) | never_answered | refused)
    )
    repositories = session.scalars(
        select(RepositoryRow).where(
            RepositoryRow.config_mistake.is_not(None), RepositoryRow.missing_since.is_(None)
        )
    )
    unanswered = session.scalars(select(PullRequestRow).where(PullRequestRow.note.is_not(None)))
    return [
        *((f"delivery {row.guid}, {row.state}", str(row.note)) for row in deliveries),
        *(
            (f"{session.get_one(IssueRow, row.issue_id).source}, {row}", str(row.note))
            for row in failed_jobs(session)
        ),
        *((f"{row.source}, {row.state}", str(row.note)) for row in issues),
        *(
            (f"{row.name}, configuration", f"{row.config_mistake}; the bot is quiet there")
            for row in repositories
        ),
        *((f"{row.source}, its check", str(row.note)) for row in unanswered),
        *sweep_problems(session),
        *runner_failures(session),
    ]


def shadow_verdicts(session: Session) -> list[tuple[str, str]]:
    """The newest verdicts that shadow mode kept back: the issue, and the comment's first line."""
    newest = select(IssueRow).filter_by(state="shadow").order_by(IssueRow.id.desc()).limit(MOST_SHADOWS)
    verdicts = ((issue.source, verdict_of(session, issue.id)) for issue in session.scalars(newest).all())
    return [(source, verdict(shadow.report, shadow.findings)[0]) for source, shadow in verdicts if shadow]
