"""Making a proposal the issue's job, in place of any that waits or runs."""

from sqlalchemy.orm import Session

from bot.reading.report import Report
from bot.store.columns import now
from bot.store.jobs import add_job, add_trial, cancel_jobs, latest_job, trials_of
from bot.store.tables import IssueRow, JobRow
from bot.tasks.intake.proposing import NoJobError, Proposal
from workers.schema.triage import Findings, Job, Trial


def queue_job(session: Session, issue: IssueRow, proposal: Proposal, delivery: str | None) -> JobRow:
    """Raises NoJobError."""
    last, plan = latest_job(session, issue.id), proposal.plan
    report, priority = proposal.report.model_dump(mode="json"), int(proposal.priority)
    if last and last.is_active:
        priority = min(priority, last.priority)
    if last and last.text_state != "removed" and _plans_the_same(last, proposal):
        if last.is_active and proposal.commanded:
            last.priority = priority
            return last
        if not proposal.commanded:
            raise NoJobError("nothing has changed that triage depends on")
    if last and not delivery:  # no event told of the edit, so the logs go on with the last one
        delivery = last.delivery
    cancel_jobs(session, issue.id, "a newer job took its place")
    row = JobRow(
        issue_id=issue.id, delivery=delivery, requester=proposal.requester, priority=priority, report=report
    )
    issue.watched, issue.taken_up_at = True, issue.taken_up_at or now()
    add_job(session, row, plan)
    if last and isinstance(plan, Job) and not proposal.afresh:
        for position, trial in enumerate(_reusable_trials(session, last, plan)):
            add_trial(session, row, position, trial)
    return row


def _plans_the_same(last: JobRow, proposal: Proposal) -> bool:
    job = proposal.plan if isinstance(proposal.plan, Job) else None
    if job != (last.job and Job.model_validate(last.job)):
        return False
    # Without a script, the comment tells what the report lacks, and so changes with it.
    return bool(job and job.snippet) or Report.model_validate(last.report) == proposal.report


def _reusable_trials(session: Session, last: JobRow, job: Job) -> list[Trial]:
    """Those of the same script that the new job could have run itself."""
    if last.job is None or last.retracted:
        return []
    before = Job.model_validate(last.job)
    varied = Findings.model_validate(last.findings).package if last.findings else None
    if _apart_from(before, varied) != _apart_from(job, varied):
        return []
    trials = [trial for trial in trials_of(session, last.id) if not trial.observation.problem]
    releases = job.matrix.versions.get(varied or "")
    if releases is None or releases == before.matrix.versions.get(varied or ""):
        return trials
    # With one release the package is pinned, and another may be varied.
    return [trial for trial in trials if len(releases) > 1 and trial.packages.get(varied or "") in releases]


def _apart_from(job: Job, package: str | None) -> Job:
    versions = {name: listed for name, listed in job.matrix.versions.items() if name != package}
    return job.model_copy(
        update={"attempts": [], "matrix": job.matrix.model_copy(update={"versions": versions})}
    )
