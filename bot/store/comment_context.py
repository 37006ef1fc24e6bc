"""Loading where an issue stands."""

from sqlalchemy.orm import Session

from bot.commands.state import apply_commands
from bot.reading.report import Report
from bot.settings import ServerSettings
from bot.store.commands import accepted_commands_in, commands_of
from bot.store.follow_ups import follow_up_state_of
from bot.store.jobs import latest_job, verdict_job
from bot.store.tables import IssueRow, JobRow
from bot.writing.comment_context import CommentContext, LatestJob, Verdict
from workers.schema.triage import Findings
from workers.verdict import gate


def verdict_of(session: Session, issue_id: int) -> Verdict | None:
    row = verdict_job(session, issue_id)
    if row is None:
        return None
    moved_to_cpu = (row.device, row.ran_on) == ("cuda", "cpu")
    report, findings = Report.model_validate(row.report), Findings.model_validate(row.findings)
    return Verdict(report, findings, moved_to_cpu, row.text_state)


def load_comment_context(session: Session, issue: IssueRow, settings: ServerSettings) -> CommentContext:
    accepted_commands, job = (
        accepted_commands_in(commands_of(session, issue.id)),
        latest_job(session, issue.id),
    )
    # The job is read first: if it ends in between, we show a verdict too early, not a wrong one.
    verdict, command_state, told = (
        verdict_of(session, issue.id),
        apply_commands(accepted_commands),
        _as_told(job) if job else None,
    )
    if job and told and told.failed_without_script and not (verdict or command_state.retracted):
        verdict = Verdict(Report.model_validate(job.report), gate.without_trials(None))
    return CommentContext(
        source=issue.source,
        verdict=verdict,
        job=told,
        accepted_commands=accepted_commands,
        command_state=command_state,
        has_commented=issue.commented_at is not None,
        following=follow_up_state_of(session, issue, accepted_commands, settings),
        public_name=None if issue.repository.private else issue.source,
    )


def _as_told(row: JobRow) -> LatestJob:
    return LatestJob(
        state=row.state,
        failures=row.failures,
        objection=row.note if row.unusable else None,
        has_script=bool(row.job and (row.job.get("snippet") or row.job.get("test"))),
        has_version=bool(Report.model_validate(row.report).environment.torch),
    )
