"""The state of things, for `/healthz`, `/metrics` and `status`."""

from collections import Counter
from dataclasses import dataclass

from sqlalchemy import ColumnElement, func, select, true
from sqlalchemy.orm import Session

from bot.settings import StoreSettings
from bot.store.comment_context import verdict_of
from bot.store.marks import is_paused
from bot.store.orphans import owed_removals
from bot.store.pull_request_tables import PullRequestRow
from bot.store.runners import live_runners, runner_failures
from bot.store.sweeps.problems import sweep_problems
from bot.store.tables import DeliveryRow, IssueRow, JobRow, RepositoryRow
from bot.store.waits import WaitScope, is_control_alive, is_last_failure, waits_in
from bot.writing.verdict import verdict
from bot.writing.waits import LACKS_A_RUNNER, NEEDS_ATTENTION, Wait, Why
from workers.schema.triage import Device

MOST_SHADOWS = 50


@dataclass(frozen=True)
class Overview:
    paused: bool
    is_control_alive: bool
    runners: Counter[Device]
    waits: list[Wait]  # of private repositories too

    @property
    def has_its_runners(self) -> bool:
        return bool(self.runners) and not any(wait.why in LACKS_A_RUNNER for wait in self.waits)

    @property
    def stuck_on(self) -> list[Why]:
        """The reasons for which some work will wait until a person acts."""
        reasons = {wait.why for wait in self.waits}
        return [why for why in NEEDS_ATTENTION if why in reasons]


def overview(session: Session, settings: StoreSettings) -> Overview:
    return Overview(
        paused=is_paused(session),
        is_control_alive=is_control_alive(session, settings),
        runners=Counter(runner.device for runner in live_runners(session, settings)),
        waits=waits_in(session, settings, WaitScope()),
    )


def count_states(
    session: Session, table: type[DeliveryRow | IssueRow | JobRow], *which: ColumnElement[bool]
) -> dict[str, int]:
    return dict(session.execute(select(table.state, func.count()).where(*which).group_by(table.state)).all())


def count_verdicts(session: Session, *which: ColumnElement[bool]) -> dict[str, int]:
    query = select(JobRow.status, func.count()).filter_by(state="done", follows=None).group_by(JobRow.status)
    return {str(status): count for status, count in session.execute(query.where(*which))}


def failed_jobs(session: Session) -> list[JobRow]:
    """Those that no later job has taken the place of."""
    return list(session.scalars(select(JobRow).where(is_last_failure())))


def failures(session: Session) -> list[tuple[str, str]]:
    """All that was given up, or that GitHub is refusing: what, and why."""
    put_off = (DeliveryRow.state == "pending") & (DeliveryRow.failures > 0)
    deliveries = session.scalars(select(DeliveryRow).where((DeliveryRow.state == "failed") | put_off))
    repositories = session.scalars(
        select(RepositoryRow).where(
            RepositoryRow.config_mistake.is_not(None), RepositoryRow.missing_since.is_(None)
        )
    )
    unanswered = session.scalars(select(PullRequestRow).where(PullRequestRow.note.is_not(None)))
    return [
        *((f"delivery {row.guid}, {row.state}", str(row.note)) for row in deliveries),
        *issue_failures(session, true()),
        *(
            (f"{row.name}, configuration", f"{row.config_mistake}; the bot is quiet there")
            for row in repositories
        ),
        *((f"{row.source}, its check", str(row.note)) for row in unanswered),
        *owed_removals(session),
        *sweep_problems(session),
        *runner_failures(session),
    ]


def issue_failures(session: Session, which: ColumnElement[bool]) -> list[tuple[str, str]]:
    """The failures of these issues' jobs and comments."""
    jobs = select(IssueRow, JobRow).join_from(JobRow, IssueRow).where(is_last_failure(), which)
    never_answered = (
        (IssueRow.state == "gone") & IssueRow.taken_up_at.is_not(None) & IssueRow.commented_at.is_(None)
    )
    refused = (IssueRow.state == "publishing") & (IssueRow.failures > 0)
    issues = select(IssueRow).where(
        IssueRow.state.in_(["failed", "locked"]) | never_answered | refused, which
    )
    return [
        *((f"{issue.source}, {job}", str(job.note)) for issue, job in session.execute(jobs).all()),
        *((f"{row.source}, {row.state}", str(row.note)) for row in session.scalars(issues)),
    ]


def shadow_verdicts(session: Session) -> list[tuple[str, str]]:
    """The newest verdicts that shadow mode kept back: the issue, and the comment's first line."""
    newest = select(IssueRow).filter_by(state="shadow").order_by(IssueRow.id.desc()).limit(MOST_SHADOWS)
    verdicts = ((issue.source, verdict_of(session, issue.id)) for issue in session.scalars(newest).all())
    return [(source, verdict(shadow.report, shadow.findings)[0]) for source, shadow in verdicts if shadow]
