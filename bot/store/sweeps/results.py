"""Storing the results of a sweep's checks, and listing the problems that the operator should see."""

import logging

from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from bot.policy.sweeps import news_notice, rests_on
from bot.settings import ServerSettings
from bot.store.columns import DAY_SECONDS, after, now
from bot.store.commands import add_notice
from bot.store.issues import lock_issue, request_publishing
from bot.store.summaries import summarise
from bot.store.sweeps.schedule import current_repro_jobs, record_regression
from bot.store.tables import ChangeKind, ChangeRow, CheckRow, IssueRow, JobRow, RegressionRow, RepositoryRow
from bot.store.work import update_if
from bot.writing.advice import workaround_title
from bot.writing.history import with_earlier_nightlies
from bot.writing.transitions import transition_words
from workers.schema.sweep import CheckResult, WatchState
from workers.schema.triage import Findings
from workers.sweep.suites import fails_by_design

log = logging.getLogger(__name__)

# After this a broken version is tried again, in case the trouble was ours.
NOTICE_DAYS = 7
NOTICES: tuple[ChangeKind, ...] = ("broken", "uninstallable")


def broken_versions(session: Session) -> list[tuple[str, str]]:
    return [(row.package, row.version) for row in session.scalars(_recent_notices().filter_by(kind="broken"))]


def notify_operator(session: Session, notice: ChangeRow) -> None:
    """Store and log a notice about a broken or uninstallable version, unless there is a recent one."""
    same = _recent_notices().filter_by(kind=notice.kind, package=notice.package, version=notice.version)
    if session.scalar(same.limit(1)) is None:
        session.add(notice)
        log.error("sweep %d: %s %s: %s", notice.sweep_id, notice.package, notice.version, notice.summary)


def failed_checks(session: Session) -> list[tuple[str, CheckRow]]:
    rows = session.scalars(select(CheckRow).filter_by(state="failed")).all()
    return [(_name_of(session, row), row) for row in rows]


def _name_of(session: Session, row: CheckRow) -> str:
    if row.repository_id:
        return f"{session.get_one(RepositoryRow, row.repository_id).name}, its watched tests"
    return row.probe or session.get_one(IssueRow, row.issue_id).source


def unwatched_tests(session: Session) -> list[tuple[str, str]]:
    """Return (test, reason) for the watched tests that can't show a regression, as they don't run or pass."""
    is_in_use = CheckRow.watch.is_not(None) & (CheckRow.checked_at > after(-NOTICE_DAYS * DAY_SECONDS))
    states = select(RepositoryRow.name, CheckRow.watch).outerjoin_from(CheckRow, RepositoryRow)
    return sorted(
        (f"{repository or 'probe'}: {test}, not watched", why)
        for repository, state in session.execute(states.where(is_in_use))
        for test, why in WatchState.model_validate(state).problems.items()
        if repository or not fails_by_design(test)
    )


def sweep_problems(session: Session) -> list[tuple[str, str]]:
    is_retrying = (RegressionRow.state == "pending") & (RegressionRow.failures > 0)
    refused = (RegressionRow.state == "failed") | is_retrying
    return [
        *(
            (f"{row.package} {row.version}, {row.kind}", row.summary)
            for row in session.scalars(_recent_notices())
        ),
        *((f"{name}, not swept", str(row.note)) for name, row in failed_checks(session)),
        *unwatched_tests(session),
        *(
            (f"regression {row.id}, not filed in {row.repository}", str(row.note))
            for row in session.scalars(select(RegressionRow).where(refused))
        ),
    ]


def _recent_notices() -> Select[ChangeRow]:
    recent = ChangeRow.created_at > after(-NOTICE_DAYS * DAY_SECONDS)
    return select(ChangeRow).where(ChangeRow.kind.in_(NOTICES), recent).order_by(ChangeRow.id)


def take_result(session: Session, check_id: int, sweep_id: int, settings: ServerSettings) -> None:
    """Apply a finished check's result: update its issue's findings, or record its regressions.

    The check becomes idle. A fix or a relapse also queues a comment on the issue.
    """
    if issue_id := session.scalar(select(CheckRow.issue_id).filter_by(id=check_id)):
        lock_issue(session, issue_id)
    row = update_if(session, CheckRow, check_id, CheckRow.state == "done", state="idle")
    if row is None:
        return
    checked = CheckResult.model_validate(row.result)
    row.result, row.trials = None, {}
    # Discard a result that depends on a broken version. The next sweep repeats the check without it.
    if rests_on(checked, broken_versions(session)):
        return
    row.checked_at = now()
    tracker = settings.sweep_tracker if row.probe else None
    if row.repository_id:
        tracker = session.get_one(RepositoryRow, row.repository_id).name
    if tracker and checked.watch:
        row.watch = checked.watch.model_dump(mode="json")
        for regression in checked.regressions:
            record_regression(session, sweep_id, row, regression, tracker)
    elif checked.findings and session.scalar(current_repro_jobs(settings).where(JobRow.id == row.job_id)):
        job = session.get_one(JobRow, row.job_id)
        findings = with_earlier_nightlies(checked.findings, Findings.model_validate(job.findings))
        job.findings, job.has_logs = findings.model_dump(mode="json"), True
        _record_changes(session, sweep_id, session.get_one(IssueRow, job.issue_id), checked)


def _record_changes(session: Session, sweep_id: int, issue: IssueRow, checked: CheckResult) -> None:
    def add_change(kind: ChangeKind, package: str, version: str, summary: str) -> None:
        change = {"kind": kind, "package": package, "version": version, "summary": summary}
        session.add(ChangeRow(sweep_id=sweep_id, issue_id=issue.id, **change))

    for transition in checked.turns:
        kind: ChangeKind = "fixed" if transition.passes else "back"
        add_change(kind, transition.package, transition.version, transition_words(transition))
    for withdrawal in checked.withdrawals:
        title = workaround_title(withdrawal.workaround)
        summary = f"no longer works on {withdrawal.package} {withdrawal.version}: {title}"
        add_change("withdrawn", withdrawal.package, withdrawal.version, summary)
    if notice := news_notice(checked.turns, is_open=issue.is_open):
        add_notice(session, issue.id, notice)
    if checked.turns or checked.withdrawals:
        request_publishing(session, issue.id)
    else:
        summarise(session, issue.id)
