"""Loading from the database what is needed to write an issue's comment."""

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
    accepted_commands = accepted_commands_in(commands_of(session, issue.id))
    command_state = apply_commands(accepted_commands)
    # Read the job first: if it ends in between, we show the verdict a little early, and never a wrong one.
    job = latest_job(session, issue.id)
    verdict = verdict_of(session, issue.id)
    latest = _describe_job(job) if job else None
    if job and latest and latest.failed_without_script and not (verdict or command_state.retracted):
        verdict = Verdict(Report.model_validate(job.report), gate.without_trials(None))
    return CommentContext(
        source=issue.source,
        verdict=verdict,
        job=latest,
        accepted_commands=accepted_commands,
        command_state=command_state,
        has_commented=issue.commented_at is not None,
        following=follow_up_state_of(session, issue, accepted_commands, settings),
        public_name=None if issue.repository.private else issue.source,
    )


def _describe_job(row: JobRow) -> LatestJob:
    return LatestJob(
        state=row.state,
        failures=row.failures,
        objection=row.note if row.unusable else None,
        has_script=bool(row.job and (row.job.get("snippet") or row.job.get("test"))),
        has_version=bool(Report.model_validate(row.report).environment.torch),
    )
