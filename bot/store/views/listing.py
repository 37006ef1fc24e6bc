"""The list of issues with their verdicts."""

from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import select

from bot.store.tables import IssueRow, JobRow, JobState, SummaryRow
from bot.store.views.audience import Audience
from bot.store.views.search import Paged, Search, ShownStatus, find
from workers.schema.triage import Kind, Layer


class Listed(BaseModel):
    repository: str
    number: int
    title: str
    is_open: bool
    opened_at: datetime
    status: ShownStatus
    job: JobState  # of its latest
    kind: Kind | None
    layer: Layer | None
    package: str | None
    last_good: str | None
    first_bad: str | None
    fixed_in: str | None
    is_fixed: bool
    has_workaround: bool


class Listing(Paged):
    issues: list[Listed]
    repositories: list[str]


def listing(audience: Audience, search: Search) -> Listing:
    found = find(audience, search)
    latest = (
        select(JobRow.state).filter_by(issue_id=IssueRow.id, follows=None).order_by(JobRow.id.desc()).limit(1)
    )
    summary = (column for column in SummaryRow.__table__.c if column.name in Listed.model_fields)
    query = (
        select(IssueRow.id, IssueRow.repository_id, IssueRow.number, IssueRow.title, *summary)
        .add_columns(latest.scalar_subquery().label("job"))
        .join_from(IssueRow, SummaryRow)
        .where(IssueRow.id.in_(found.ids))
    )
    rows = {
        row.id: Listed(repository=audience.repositories[row.repository_id], **row._asdict())
        for row in audience.session.execute(query)
    }
    return Listing(
        **dict(found.paging),
        issues=[rows[each] for each in found.ids if each in rows],
        repositories=list(audience.repositories.values()),
    )
