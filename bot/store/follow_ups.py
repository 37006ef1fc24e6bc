"""The jobs that follow a verdict. Each hands in all that has been found so far, so the last one tells all."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from bot.commands.state import AcceptedCommand, requested_follow_ups
from bot.settings import ServerSettings
from bot.store.duplicates import may_be_named
from bot.store.jobs import verdict_job
from bot.store.tables import IssueRow, JobRow, JobState
from bot.writing.comment_context import FollowUpState
from workers.schema.follow_up import FollowUp, FollowUpRequest, FollowUpResult
from workers.schema.triage import Findings


def last_follow_up(session: Session, verdict: JobRow, *states: JobState) -> JobRow | None:
    query = (
        select(JobRow)
        .filter_by(issue_id=verdict.issue_id, follows=verdict.id)
        .where(*([JobRow.state.in_(states)] if states else []))
    )
    return session.scalar(query.order_by(JobRow.id.desc()).limit(1))


def last_heard(session: Session, verdict: JobRow) -> int:
    """The id of the last command that has its answer."""
    row = last_follow_up(session, verdict, "done", "failed")
    return (row and row.heard) or 0


def follow_up_result_of(session: Session, verdict: JobRow) -> FollowUpResult:
    row = last_follow_up(session, verdict, "done")
    return FollowUpResult.model_validate(row.findings) if row else FollowUpResult()


def follow_up_of(session: Session, row: JobRow) -> FollowUp | None:
    """What a runner needs beside the job."""
    if row.follows is None:
        return None
    verdict = session.get_one(JobRow, row.follows)
    return FollowUp(
        wishes=FollowUpRequest.model_validate(row.wishes),
        verdict=Findings.model_validate(verdict.findings),
        so_far=follow_up_result_of(session, verdict),
    )


def follow_up_state_of(
    session: Session, issue: IssueRow, accepted_commands: Sequence[AcceptedCommand], settings: ServerSettings
) -> FollowUpState:
    verdict = verdict_job(session, issue.id)
    if verdict is None:
        return FollowUpState(awaited=requested_follow_ups(accepted_commands))
    if verdict.text_state == "removed":  # its follow-ups went with the script
        return FollowUpState()
    ended, followed = (
        last_follow_up(session, verdict, "done", "failed"),
        follow_up_result_of(session, verdict),
    )
    awaited = requested_follow_ups(accepted_commands, last_heard(session, verdict))
    failed = (
        FollowUpRequest.model_validate(ended.wishes)
        if ended and ended.state == "failed" and not awaited
        else FollowUpRequest()
    )
    # An issue may have been deleted since, or its repository made private.
    named = [
        duplicate
        for duplicate in followed.duplicates
        if ended and may_be_named(session, duplicate.source, issue, ended.created_at, settings)
    ]
    return FollowUpState(
        sequel=followed.model_copy(update={"duplicates": named}),
        awaited=awaited,
        given_up=failed.model_copy(update={"unasked": []}),
    )
