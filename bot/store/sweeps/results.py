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
from bot.store.tables import ChangeRow, CheckRow, IssueRow, JobRow, RegressionRow
from bot.store.work import update_if
from bot.writing.grids import with_earlier_nights
from bot.writing.regression import first_failing, regression_title
from bot.writing.transitions import transition_words
from bot.writing.workarounds import workaround_title
from workers.schema.sweep import CheckResult, Regression
from workers.schema.triage import Findings
from workers.verdict.same_failure import are_reported_alike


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
    if row.probe and checked.watch and settings.sweep_tracker:
        row.watch = checked.watch.model_dump(mode="json")
        for regression in checked.regressions:
            _note_regression(session, sweep_id, row.probe, regression, settings.sweep_tracker)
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


def _note_regression(session: Session, sweep_id: int, probe: str, found: Regression, tracker: str) -> None:
    findings = found.findings
    same_boundary = select(RegressionRow, ChangeRow).join(ChangeRow)
    same_boundary = same_boundary.filter_by(package=findings.package, version=first_failing(findings))
    for row, noted in session.execute(same_boundary).all():
        if _have_one_cause(found, Regression.model_validate(row.regression)):
            row.probes = list(dict.fromkeys([*row.probes, probe]))
            noted.summary = regression_title(findings, row.probes)
            return
    noted = ChangeRow(
        sweep_id=sweep_id,
        kind="regression",
        package=findings.package,
        version=first_failing(findings),
        summary=regression_title(findings, [probe]),
    )
    session.add(noted)
    session.flush()
    # It comes due when the sweep ends, and all its probes are known.
    session.add(
        RegressionRow(
            change_id=noted.id, repository=tracker, probes=[probe], regression=found.model_dump(mode="json")
        )
    )


def _have_one_cause(one: Regression, other: Regression) -> bool:
    """Of two that came with the same version. Their scripts differ, so their lines can't be compared."""
    if (
        len(
            {
                (regression.findings.kind, regression.findings.layer, regression.findings.culprit)
                for regression in (one, other)
            }
        )
        > 1
    ):
        return False
    return are_reported_alike(one.job.failure, other.job.failure)
