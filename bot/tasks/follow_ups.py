"""Queueing a verdict's follow-up. It is called once the comment is up to date, and so never delays it."""

from typing import NamedTuple

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from bot.commands.state import apply_commands, requested_follow_ups
from bot.policy.sweeps import follow_ups_of_a_filed_issue
from bot.repository_config import RepositoryConfig
from bot.settings import ServerSettings
from bot.store.commands import accepted_commands_in, commands_of
from bot.store.follow_ups import candidates, follow_up_result_of, last_follow_up, last_heard, nameable_on
from bot.store.issues import request_publishing
from bot.store.jobs import finish, verdict_job
from bot.store.leases import Priority
from bot.store.tables import ChangeRow, IssueRow, JobRow
from bot.store.work import update_if
from bot.tasks.dispatch import Context, wake
from workers.follow_ups.duplicates import duplicates_among
from workers.follow_ups.steps import could_find_something, skip_reason, unanswered
from workers.schema.follow_up import FollowUpRequest
from workers.schema.triage import Findings


class PendingFollowUp(NamedTuple):
    row: JobRow
    wishes: FollowUpRequest
    findings: Findings
    revision: int  # the issue's, when this was decided


def follow_up(context: Context, issue_id: int) -> None:
    # The search for duplicates reads many verdicts, so it holds no lock.
    with context.database() as session:
        owed = _owed(session, issue_id, context.settings)
    if owed is None:
        return
    row = owed.row
    with context.database.begin() as session:
        unchanged = IssueRow.revision == owed.revision
        locked = update_if(session, IssueRow, issue_id, unchanged, revision=owed.revision)
        if not locked or _is_busy(session, issue_id):
            request_publishing(session, issue_id)  # an event got in between, so decide again after that
            return
        session.add(row)
        session.flush()
        if reason := skip_reason(owed.findings):
            so_far = follow_up_result_of(session, session.get_one(JobRow, row.follows))
            finish(session, row, unanswered(owed.wishes, so_far, reason))
    if row.device and row.state == "queued":
        context.send(wake(row.device))


def _owed(session: Session, issue_id: int, settings: ServerSettings) -> PendingFollowUp | None:
    issue, verdict = session.get(IssueRow, issue_id), verdict_job(session, issue_id)
    commands = commands_of(session, issue_id)
    accepted_commands = accepted_commands_in(commands)
    if (
        issue is None
        or verdict is None
        or apply_commands(accepted_commands).halted
        or _is_busy(session, issue_id)
    ):
        return None
    if verdict.text_state == "removed":
        return None
    asked = requested_follow_ups(accepted_commands, last_heard(session, verdict))
    usual = RepositoryConfig.model_validate(issue.repository.config or {}).follow_ups
    if session.scalar(select(exists().where(ChangeRow.issue_id == issue_id, ChangeRow.kind == "regression"))):
        usual = follow_ups_of_a_filed_issue(usual)
    unasked = [] if last_follow_up(session, verdict) else usual
    findings = Findings.model_validate(verdict.findings)
    relatives = []
    if "duplicates" in (*asked.asked, *unasked) and not skip_reason(findings):
        others = nameable_on(issue, settings) & (IssueRow.id != issue_id)
        relatives = duplicates_among(findings, candidates(session, findings, others))
    requested = FollowUpRequest(
        asked=asked.asked,
        unasked=[
            step
            for step in unasked
            if could_find_something(step, findings) and (relatives or step != "duplicates")
        ],
        pull_requests=[request.of(issue.repository.name) for request in asked.pull_requests],
        relatives=relatives,
    )
    if not requested:
        return None
    row = JobRow(
        issue_id=issue_id,
        delivery=verdict.delivery,
        requester=accepted_commands[-1].author if asked else verdict.requester,
        priority=int(Priority.ASKED_FOLLOW_UP if asked else Priority.FOLLOW_UP),
        report=verdict.report,
        job=verdict.job,
        device=findings.baseline.device if findings.baseline else None,
        follows=verdict.id,
        wishes=requested.model_dump(mode="json"),
        heard=max((command.id for command in commands), default=0),
    )
    return PendingFollowUp(row, requested, findings, issue.revision)


def _is_busy(session: Session, issue_id: int) -> bool:
    active = exists().where(JobRow.issue_id == issue_id, JobRow.state.in_(["queued", "running"]))
    return bool(session.scalar(select(active)))
