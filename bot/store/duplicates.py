"""Finding an issue's likely duplicates among those that may be named on it."""

from collections.abc import Iterator

from sqlalchemy import ColumnElement, Text, cast, false, or_, select
from sqlalchemy.orm import Session

from bot.settings import ServerSettings
from bot.store.issues import is_served, request_publishing
from bot.store.jobs import verdict_job
from bot.store.tables import IssueRow, JobRow, RepositoryRow, SummaryRow
from workers.messages import Findings

# A release brings a few dozen regressions of one kind. Beyond these, the oldest are left out.
MOST_CANDIDATES = 200


def nameable_on(issue: IssueRow | None, settings: ServerSettings | None) -> ColumnElement[bool]:
    """Those of its own repository, and the public ones. Two private repositories have different readers."""
    # A mention shows on the other issue, which shadow mode is to leave untouched.
    in_shadow = or_(RepositoryRow.config["shadow"].as_boolean().is_(True), IssueRow.state == "shadow")
    public = ~RepositoryRow.private & ~in_shadow
    if (
        settings
    ):  # of an owner who is no longer served, we would not hear that a repository has turned private
        public &= is_served(settings)
    own = IssueRow.repository_id == issue.repository_id if issue else false()
    return (IssueRow.state != "gone") & ~IssueRow.retracted & (public | own)


def may_be_named(session: Session, source: str, issue: IssueRow, settings: ServerSettings) -> bool:
    repository, _, number = source.rpartition("#")
    named = RepositoryRow.key == repository.lower(), cast(IssueRow.number, Text) == number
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
        if row := verdict_job(session, issue.id):
            yield issue.source, Findings.model_validate(row.findings)


def withdraw_mentions(session: Session, repository: str) -> None:
    """Has each comment that names an issue of this repository written again."""
    naming = cast(JobRow.findings["duplicates"], Text).icontains(f"{repository}#", autoescape=True)
    query = select(JobRow.issue_id).where(JobRow.follows.is_not(None), naming).distinct()
    for issue_id in session.scalars(query).all():
        request_publishing(session, issue_id)
