"""Adding, finishing, cancelling and finding an issue's jobs, and keeping shadow verdicts private."""

import logging
from datetime import datetime

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from bot.commands.table import load_command, starts_job
from bot.policy.text import ISSUE, issue_digest
from bot.store.columns import now
from bot.store.commands import commands_of
from bot.store.issues import request_publishing
from bot.store.marks import read_mark, set_mark
from bot.store.tables import ACTIVE, IssueRow, JobRow, RepositoryRow, ShadowHoldRow, TrialRow
from bot.store.work import update_if
from workers.schema.follow_up import FollowUpResult
from workers.schema.triage import Findings, Job, Trial

log = logging.getLogger(__name__)


def latest_job(session: Session, issue_id: int) -> JobRow | None:
    """Return the issue's newest job that is not a follow-up."""
    query = select(JobRow).filter_by(issue_id=issue_id, follows=None)
    return session.scalar(query.order_by(JobRow.id.desc()).limit(1))


def verdict_job(session: Session, issue_id: int) -> JobRow | None:
    """Return the job with the issue's current verdict: the newest finished one that is not retracted."""
    query = select(JobRow).filter_by(issue_id=issue_id, follows=None, state="done", retracted=False)
    return session.scalar(query.order_by(JobRow.id.desc()).limit(1))


def add_job(session: Session, row: JobRow, plan: Job | Findings) -> None:
    """Store a new job. If `plan` is already Findings, there is nothing to run and the job ends at once."""
    if isinstance(plan, Job):
        row.job, row.device = plan.model_dump(mode="json"), plan.matrix.device
    if is_held_in_shadow(session, session.get_one(IssueRow, row.issue_id)):
        update_if(session, IssueRow, row.issue_id, shadowed=True)  # or its page would show the trials
    session.add(row)
    session.flush()
    if isinstance(plan, Findings):
        finish(session, row, plan)


def finish(session: Session, row: JobRow, found: Findings | FollowUpResult) -> None:
    """Store the job's result, mark it done, and ask for its issue to be published."""
    row.findings, row.status = found.model_dump(mode="json"), getattr(found, "status", None)
    row.state, row.due_at, row.finished_at, row.step, row.note = "done", None, now(), None, None
    if isinstance(found, Findings):
        _record_verdict(session, session.get_one(IssueRow, row.issue_id))
    request_publishing(session, row.issue_id)


def _record_verdict(session: Session, issue: IssueRow) -> None:
    issue.verdict_digests = {**(issue.comment_digests or {}), ISSUE: issue_digest(issue.title, issue.body)}
    if (issue.repository.config or {}).get("shadow") or is_held_in_shadow(session, issue):
        mark_shadowed(session, issue.id)
    else:
        update_if(session, IssueRow, issue.id, shadowed=False)


def cancel_jobs(session: Session, issue_id: int, reason: str) -> None:
    """Cancel the issue's queued and running jobs. A runner finds out at its next heartbeat."""
    active = update(JobRow).filter_by(issue_id=issue_id).where(JobRow.state.in_(ACTIVE))
    cancelled = active.values(state="cancelled", due_at=None, finished_at=now(), step=None, note=reason)
    for row in session.scalars(cancelled.returning(JobRow)):
        log.info("%s: cancelled: %s", row, reason)


def retract_verdicts(session: Session, issue_id: int) -> None:
    session.execute(update(JobRow).filter_by(issue_id=issue_id, state="done").values(retracted=True))


def trials_of(session: Session, job_id: int) -> list[Trial]:
    query = select(TrialRow.trial).filter_by(job_id=job_id).order_by(TrialRow.attempt, TrialRow.position)
    return [Trial.model_validate(trial) for trial in session.scalars(query)]


def add_trial(session: Session, row: JobRow, position: int, trial: Trial) -> None:
    dumped = trial.model_dump(mode="json")
    session.merge(TrialRow(job_id=row.id, attempt=row.attempt, position=position, trial=dumped))


def mark_shadowed(session: Session, issue_id: int) -> None:
    update_if(session, IssueRow, issue_id, shadowed=True, owes_journal=True)


def is_held_in_shadow(session: Session, issue: IssueRow) -> bool:
    """Return whether the issue's next verdict must stay private, as it replaces a lost shadow verdict.

    A restore can lose such a verdict. The hold ends when someone asks for a new run.
    """
    until = _end_of_hold(session, issue)
    if until is None:
        return False
    later = (row for row in commands_of(session, issue.id) if row.command and row.written_at > until)
    return not any(starts_job(load_command(row.command)) for row in later)


def hold_issue(session: Session, github_id: int, until: datetime) -> None:
    held = session.get(ShadowHoldRow, github_id)
    session.merge(ShadowHoldRow(github_id=github_id, until=max(until, held.until) if held else until))


def hold_repositories_in_shadow(session: Session) -> None:
    """Make `is_held_in_shadow` true for all existing issues of the repositories in shadow mode.

    A restore without a complete journal does this, because it can't tell which of them lost a verdict.
    """
    in_shadow = select(RepositoryRow.id).where(RepositoryRow.config["shadow"].as_boolean())
    for row_id in session.scalars(in_shadow):
        set_mark(session, _shadow_mark(row_id), now())


def hide_held_jobs(session: Session) -> None:
    """After a restore, hide the page of each issue that `is_held_in_shadow` and has an unfinished job."""
    active = select(JobRow.issue_id).where(JobRow.state.in_(ACTIVE), JobRow.follows.is_(None))
    issues = session.scalars(select(IssueRow).where(IssueRow.id.in_(active))).all()
    held = [issue.id for issue in issues if is_held_in_shadow(session, issue)]
    session.execute(update(IssueRow).where(IssueRow.id.in_(held)).values(shadowed=True))


def _end_of_hold(session: Session, issue: IssueRow) -> datetime | None:
    own = session.scalar(select(ShadowHoldRow.until).filter_by(github_id=issue.github_id))
    assumed = read_mark(session, _shadow_mark(issue.repository_id))
    if assumed and issue.opened_at <= assumed:
        return max(assumed, own or assumed)
    return own


def _shadow_mark(repository_id: int) -> str:
    return f"shadow {repository_id}"
