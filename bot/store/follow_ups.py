"""The jobs that follow a verdict. Each hands in all that has been found so far, so the last one tells all.

Finding an issue's likely duplicates among those that may be named on it.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime

from sqlalchemy import ColumnElement, Text, cast, false, or_, select
from sqlalchemy.orm import Session

from bot.commands.state import AcceptedCommand, requested_follow_ups
from bot.settings import ServerSettings
from bot.store.issues import is_withheld, request_publishing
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
    request_comments,
)
from bot.writing.comment_context import FollowUpState
from workers.schema.follow_up import FollowUp, FollowUpRequest, FollowUpResult
from workers.schema.triage import Findings

# A release brings a few dozen regressions of one kind. Beyond these, the oldest are left out.
MOST_CANDIDATES = 200


def nameable_on(
    issue: IssueRow | PullRequestRow | None, settings: ServerSettings | None
) -> ColumnElement[bool]:
    """Those of its own repository, and the public ones. Two private repositories have different readers."""
    # A mention shows on the other issue, which shadow mode is to leave untouched.
    public = (is_public(settings) if settings else ~RepositoryRow.private & ~is_quiet()) & ~is_withheld()
    own = IssueRow.repository_id == issue.repository_id if issue else false()
    if not (isinstance(issue, IssueRow) and issue.shadowed):  # only the operator reads a shadow verdict
        own &= ~IssueRow.shadowed
    return (IssueRow.state != "gone") & ~IssueRow.retracted & (public | own)


def may_be_named(
    session: Session, source: str, issue: IssueRow, found_at: datetime, settings: ServerSettings
) -> bool:
    name, _, number = source.rpartition("#")
    repository = find_repository(session, name)
    if repository is None:
        return False
    # A younger issue at this address is another repository's, which has taken the name.
    named = (
        RepositoryRow.id == repository.id,
        cast(IssueRow.number, Text) == number,
        IssueRow.created_at <= found_at,
    )
    query = select(IssueRow.id).join(RepositoryRow).where(*named, nameable_on(issue, settings))
    return session.scalar(query) is not None


def candidates(
    session: Session, findings: Findings, among: ColumnElement[bool]
) -> Iterator[tuple[str, Findings]]:
    """The verdicts that share an end of the bad run with this one, oldest first."""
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
    """Has each comment that names an issue of this repository written again."""
    named = cast(JobRow.findings["duplicates"], Text)
    naming = or_(*(named.icontains(f"{name}#", autoescape=True) for name in names_of(session, repository)))
    query = select(JobRow.issue_id).join(IssueRow).distinct()
    query = query.where(JobRow.follows.is_not(None), IssueRow.state != "shadow", naming)
    for issue_id in session.scalars(query).all():
        request_publishing(session, issue_id)
    theirs = select(PullCheckRow.pull_request_id).join(JobRow).join(IssueRow)
    request_comments(session, PullRequestRow.id.in_(theirs.where(IssueRow.repository_id == repository.id)))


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
