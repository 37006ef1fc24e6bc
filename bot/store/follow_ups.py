"""Queries for a verdict's follow-up jobs, and for the other issues that a comment may mention.

A follow-up's result includes those of the earlier follow-ups, so only the last one has to be read.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Text, cast, false, or_, select
from sqlalchemy.orm import Session

from bot.commands.state import AcceptedCommand, requested_follow_ups
from bot.settings import ServerSettings
from bot.store.issues import is_withheld, request_publishing_where
from bot.store.jobs import verdict_job
from bot.store.repositories import find_repository, is_public, is_quiet, names_of
from bot.store.tables import (
    IssueRow,
    JobRow,
    JobState,
    PullCheckRow,
    PullRequestRow,
    RepositoryRow,
    SummaryRow,
    request_pull_comments,
)
from bot.writing.comment_context import FollowUpState
from workers.schema.follow_up import FollowUp, FollowUpRequest, FollowUpResult
from workers.schema.triage import Findings

# A release brings a few dozen regressions of one kind. Beyond these, the oldest are left out.
MOST_CANDIDATES = 200


def mentionable_on(
    issue: IssueRow | PullRequestRow | None, settings: ServerSettings | None
) -> ColumnElement[bool]:
    """Return the SQL condition for the issues that a comment on `issue` may name.

    Those are the public issues and those of its own repository, unless deleted or retracted. Without
    `settings`, a repository counts as public even if GitHub has not confirmed that recently.
    """
    # A mention shows on the other issue, which shadow mode is to leave untouched.
    in_public_repository = is_public(settings) if settings else ~RepositoryRow.private & ~is_quiet()
    public = in_public_repository & ~is_withheld()
    own = IssueRow.repository_id == issue.repository_id if issue else false()
    if not (isinstance(issue, IssueRow) and issue.shadowed):  # only the operator reads a shadow verdict
        own &= ~IssueRow.shadowed
    return (IssueRow.state != "gone") & ~IssueRow.retracted & (public | own)


def may_mention(
    session: Session, source: str, issue: IssueRow, found_at: datetime, settings: ServerSettings
) -> bool:
    """Return whether a comment on `issue` may still name `source`, a duplicate found at `found_at`."""
    name, _, number = source.rpartition("#")
    repository = find_repository(session, name)
    if repository is None:
        return False
    # An issue that was stored after `found_at` belongs to another repository, which has taken the name.
    named = (
        RepositoryRow.id == repository.id,
        cast(IssueRow.number, Text) == number,
        IssueRow.created_at <= found_at,
    )
    query = select(IssueRow.id).join(RepositoryRow).where(*named, mentionable_on(issue, settings))
    return session.scalar(query) is not None


def candidates(
    session: Session, findings: Findings, among: ColumnElement[bool]
) -> Iterator[tuple[str, Findings]]:
    """Yield the name and the findings of each possible duplicate that meets `among`, oldest first.

    Those are reproduced issues of the same kind and package that share last_good, first_bad or fixed_in.
    """
    ends = {name: getattr(findings, name) for name in ("last_good", "first_bad", "fixed_in")}
    query = (
        select(IssueRow)
        .join(RepositoryRow)
        .join(SummaryRow, SummaryRow.issue_id == IssueRow.id)
        .filter_by(status="reproduced", kind=findings.kind, package=findings.package)
        .where(among, or_(false(), *(getattr(SummaryRow, name) == end for name, end in ends.items() if end)))
        .order_by(IssueRow.opened_at.desc(), IssueRow.id.desc())
    )
    for issue in session.scalars(query.limit(MOST_CANDIDATES)).all()[::-1]:
        if (row := verdict_job(session, issue.id)) and row.text_state != "removed":
            yield issue.source, Findings.model_validate(row.findings)


def withdraw_mentions(session: Session, repository: RepositoryRow) -> None:
    """Ask for each of our comments that names an issue of this repository to be written again.

    Call it when the repository may have stopped being public, so that the new comments leave its issues out.
    """
    named = cast(JobRow.findings["duplicates"], Text)
    naming = or_(*(named.icontains(f"{name}#", autoescape=True) for name in names_of(session, repository)))
    mentioning = select(JobRow.issue_id).where(JobRow.follows.is_not(None), naming)
    request_publishing_where(session, IssueRow.id.in_(mentioning), IssueRow.state != "shadow")
    checked = select(PullCheckRow.pull_request_id).join(JobRow).join(IssueRow)
    request_pull_comments(
        session, PullRequestRow.id.in_(checked.where(IssueRow.repository_id == repository.id))
    )


def last_follow_up(session: Session, verdict: JobRow, *states: JobState) -> JobRow | None:
    query = select(JobRow).filter_by(issue_id=verdict.issue_id, follows=verdict.id)
    if states:
        query = query.where(JobRow.state.in_(states))
    return session.scalar(query.order_by(JobRow.id.desc()).limit(1))


def last_answered_command(session: Session, verdict: JobRow) -> int:
    """Return the id of the last command that a follow-up of this verdict has answered, or 0."""
    row = last_follow_up(session, verdict, "done", "failed")
    return (row and row.heard) or 0


def follow_up_result_of(session: Session, verdict: JobRow) -> FollowUpResult:
    row = last_follow_up(session, verdict, "done")
    return FollowUpResult.model_validate(row.findings) if row else FollowUpResult()


def follow_up_of(session: Session, row: JobRow) -> FollowUp | None:
    """Return the extra input that a runner needs for a follow-up job, or None for an ordinary job."""
    if row.follows is None:
        return None
    verdict = session.get_one(JobRow, row.follows)
    return FollowUp(
        request=FollowUpRequest.model_validate(row.wishes),
        verdict=Findings.model_validate(verdict.findings),
        so_far=follow_up_result_of(session, verdict),
    )


def follow_up_state_of(
    session: Session, issue: IssueRow, accepted_commands: Sequence[AcceptedCommand], settings: ServerSettings
) -> FollowUpState:
    verdict = verdict_job(session, issue.id)
    if verdict is None:
        return FollowUpState(awaited=requested_follow_ups(accepted_commands))
    if verdict.text_state == "removed":  # its follow-ups were deleted with the script
        return FollowUpState()
    ended = last_follow_up(session, verdict, "done", "failed")
    result = follow_up_result_of(session, verdict)
    awaited = requested_follow_ups(accepted_commands, last_answered_command(session, verdict))
    failed = FollowUpRequest()
    if ended and ended.state == "failed" and not awaited:
        failed = FollowUpRequest.model_validate(ended.wishes)
    # An issue may have been deleted since, or its repository made private.
    named = [
        duplicate
        for duplicate in result.duplicates
        if ended and may_mention(session, duplicate.source, issue, ended.created_at, settings)
    ]
    return FollowUpState(
        result=result.model_copy(update={"duplicates": named}),
        awaited=awaited,
        given_up=failed.model_copy(update={"unasked": []}),
    )
