"""Deciding whether an event calls for a job, and queueing it in place of any queued or running one."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy.orm import Session

from bot.commands.command import RunCommand, is_follow_up
from bot.commands.state import AcceptedCommand, CommandState
from bot.commands.table import starts_job
from bot.policy.commands import plan_with_commands, runs_unasked
from bot.reading.report import Report
from bot.store.columns import now
from bot.store.comment_context import verdict_of
from bot.store.jobs import add_job, add_trial, cancel_jobs, latest_job, trials_of
from bot.store.leases import Priority, reusable
from bot.store.tables import IssueRow, JobRow
from bot.tasks.intake.context import EditReview, EventContext
from workers.schema.triage import Findings, Job, Trial

DELETED_USER = "ghost"  # as GitHub shows a deleted account


class NoJobError(Exception):
    """The event starts no job. The message says why."""


class DeferredError(NoJobError):
    """The decision has to wait, because it depends on a configuration that has a mistake."""


@dataclass(frozen=True)
class JobProposal:
    report: Report
    plan: Job | Findings
    requester: str
    priority: Priority
    commanded: bool = False
    afresh: bool = False  # don't reuse the previous job's trials


def propose_job(
    incoming: EventContext,
    accepted_commands: Sequence[AcceptedCommand],
    command_state: CommandState,
    review: EditReview,
) -> JobProposal:
    """Return the job that the event calls for, or raise NoJobError.

    `accepted_commands` are only the new commands, while `command_state` covers the earlier ones too.
    """
    if command_state.halted:
        raise NoJobError("a maintainer has stopped the bot here")
    starting = [accepted for accepted in accepted_commands if starts_job(accepted.command)]
    if starting and all(is_follow_up(accepted.command) for accepted in starting) and _has_a_run(incoming):
        raise NoJobError("it follows the verdict")
    if starting:
        priority = Priority.MAINTAINER if starting[0].by_maintainer else Priority.AUTHOR
        afresh = any(isinstance(accepted.command, RunCommand) for accepted in starting)
        report, plan = _plan(incoming, command_state)
        return JobProposal(report, plan, starting[0].author, priority, commanded=True, afresh=afresh)
    if job := review.interrupted:
        report, plan = _plan(incoming, command_state)
        if report.is_compile:
            return JobProposal(report, plan, job.requester, Priority(job.priority))
    _check_unasked(incoming, command_state, review)
    priority = Priority.BACKFILL if incoming.is_backfill else Priority.AUTHOR
    return JobProposal(*_plan(incoming, command_state), incoming.issue.author or DELETED_USER, priority)


def _has_a_run(incoming: EventContext) -> bool:
    """Return whether the issue has a verdict whose text is intact, or a queued or running job."""
    with incoming.context.database() as session:
        job = latest_job(session, incoming.issue.id)
        verdict = verdict_of(session, incoming.issue.id)
    return bool((job and job.is_active) or (verdict and verdict.text_state != "removed"))


def _check_unasked(incoming: EventContext, command_state: CommandState, review: EditReview) -> None:
    """Raise NoJobError unless the event should start a job without any command asking for one."""
    issue = incoming.issue
    if incoming.event.issue.is_by_bot:
        raise NoJobError("filed by a bot")
    if not (incoming.is_open or incoming.is_backfill):
        raise NoJobError("the issue is closed")
    if incoming.is_opening and issue.taken_up_at:
        raise NoJobError("the issue was taken up before")
    if not (
        incoming.is_opening or (issue.watched and (review.text_states or _has_new_information(incoming)))
    ):
        raise NoJobError("nothing new to triage")
    with incoming.context.database() as session:
        verdict = verdict_of(session, issue.id)
    is_published = issue.commented_at or issue.state == "shadow"
    if verdict and is_published and not verdict.awaits_author:
        raise NoJobError("the verdict stands until someone asks for a run")
    if not command_state.report(incoming.report).is_compile:
        raise NoJobError("not about torch.compile")
    unasked = incoming.config.unasked
    if issue.repository.config_mistake:
        raise DeferredError("the repository's configuration has a mistake")
    if issue.taken_up_at or incoming.is_backfill:
        return
    if not runs_unasked(unasked, issue.author, incoming.is_maintainer):
        raise NoJobError("the repository runs this author's issues only when asked")


def _has_new_information(incoming: EventContext) -> bool:
    issue, comment = incoming.issue, incoming.written
    if comment and comment.author == issue.author:
        return True
    return issue.deferred or incoming.has_new_text or (incoming.is_open and not issue.is_open)


def _plan(incoming: EventContext, command_state: CommandState) -> tuple[Report, Job | Findings]:
    config, name = incoming.config, incoming.issue.repository.name
    matrix = config.matrix(incoming.context.matrix)
    return plan_with_commands(incoming.report, command_state, matrix, config.project(name))


def queue_job(session: Session, issue: IssueRow, proposal: JobProposal, delivery: str | None) -> JobRow:
    """Cancel the issue's unfinished jobs, and queue and return the proposed one.

    If the last job has the same plan, raise NoJobError unless a command asks for the run. If one does and
    that job is unfinished, keep and return it.
    """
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
    if last and not delivery:  # a reread has no delivery, so log the job under the last one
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


def _plans_the_same(last: JobRow, proposal: JobProposal) -> bool:
    job = proposal.plan if isinstance(proposal.plan, Job) else None
    if job != (last.job and Job.model_validate(last.job)):
        return False
    # Without a script, the comment tells what the report lacks, and so changes with it.
    return bool(job and job.snippet) or Report.model_validate(last.report) == proposal.report


def _reusable_trials(session: Session, last: JobRow, job: Job) -> list[Trial]:
    """Return the trials of the last job that the new job would have run in the same way."""
    if last.job is None or last.retracted:
        return []
    before = Job.model_validate(last.job)
    varied = Findings.model_validate(last.findings).package if last.findings else None
    if _without_package_and_tries(before, varied) != _without_package_and_tries(job, varied):
        return []
    trials = reusable(trials_of(session, last.id))
    releases = job.matrix.versions.get(varied or "")
    if releases is None or releases == before.matrix.versions.get(varied or ""):
        return trials
    # With one release the package is pinned, and another may be varied.
    return [trial for trial in trials if len(releases) > 1 and trial.packages.get(varied or "") in releases]


def _without_package_and_tries(job: Job, package: str | None) -> Job:
    versions = {name: listed for name, listed in job.matrix.versions.items() if name != package}
    matrix = job.matrix.model_copy(update={"versions": versions})
    return job.model_copy(update={"attempts": [], "matrix": matrix})
