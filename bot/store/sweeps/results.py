"""Taking a finished check into the record: the issue's findings, what it is owed, and regressions to file."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.policy.sweeps import news_notice, rests_on
from bot.settings import ServerSettings
from bot.store.columns import now
from bot.store.commands import add_notice
from bot.store.issues import lock_issue, request_publishing
from bot.store.summaries import summarise
from bot.store.sweeps.problems import broken_versions
from bot.store.sweeps.schedule import standing_repros
from bot.store.sweeps.watching import note_regression
from bot.store.tables import ChangeRow, CheckRow, IssueRow, JobRow, RepositoryRow
from bot.store.work import update_if
from bot.writing.grids import with_earlier_nights
from bot.writing.transitions import transition_words
from bot.writing.workarounds import workaround_title
from workers.schema.sweep import CheckResult
from workers.schema.triage import Findings


def take_result(session: Session, check_id: int, sweep_id: int, settings: ServerSettings) -> None:
    """Of all who try, one does it."""
    if issue_id := session.scalar(select(CheckRow.issue_id).filter_by(id=check_id)):
        lock_issue(session, issue_id)
    row = update_if(session, CheckRow, check_id, CheckRow.state == "done", state="idle")
    if row is None:
        return
    checked = CheckResult.model_validate(row.result)
    row.result, row.trials = None, {}
    # What rests on a broken version is forgotten. The next sweep does the rest again, without that version.
    if rests_on(checked, broken_versions(session)):
        return
    row.checked_at = now()
    tracker = settings.sweep_tracker if row.probe else None
    if row.repository_id:
        tracker = session.get_one(RepositoryRow, row.repository_id).name
    if tracker and checked.watch:
        row.watch = checked.watch.model_dump(mode="json")
        for regression in checked.regressions:
            note_regression(session, sweep_id, row, regression, tracker)
    elif checked.findings and session.scalar(standing_repros(settings).where(JobRow.id == row.job_id)):
        job = session.get_one(JobRow, row.job_id)
        findings = with_earlier_nights(checked.findings, Findings.model_validate(job.findings))
        job.findings, job.has_logs = findings.model_dump(mode="json"), True
        _tell(session, sweep_id, session.get_one(IssueRow, job.issue_id), checked)


def _tell(session: Session, sweep_id: int, issue: IssueRow, checked: CheckResult) -> None:
    about = {"sweep_id": sweep_id, "issue_id": issue.id}
    for turn in checked.turns:
        kind = "fixed" if turn.passes else "back"
        session.add(
            ChangeRow(
                **about, kind=kind, package=turn.package, version=turn.version, summary=transition_words(turn)
            )
        )
    for withdrawal in checked.withdrawals:
        title = workaround_title(withdrawal.workaround)
        summary = f"no longer works on {withdrawal.package} {withdrawal.version}: {title}"
        session.add(
            ChangeRow(
                **about,
                kind="withdrawn",
                package=withdrawal.package,
                version=withdrawal.version,
                summary=summary,
            )
        )
    if notice := news_notice(checked.turns, is_open=issue.is_open):
        add_notice(session, issue.id, notice)
    if checked.turns or checked.withdrawals:
        request_publishing(session, issue.id)
    else:
        summarise(session, issue.id)
