"""Finding an issue's likely duplicates among those that may be named on it."""

from collections.abc import Iterator
from datetime import datetime

from sqlalchemy import ColumnElement, Text, cast, false, or_, select
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store.issues import is_withheld, request_publishing
from bot.store.jobs import verdict_job
from bot.store.pull_request_tables import PullCheckRow, PullRequestRow, request_comments
from bot.store.repositories import find_repository, is_public, is_quiet, names_of
from bot.store.tables import IssueRow, JobRow, RepositoryRow, SummaryRow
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
