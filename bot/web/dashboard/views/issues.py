"""Many issues at once: the list with their verdicts, and the heat map of their releases."""

from datetime import datetime

from pydantic import BaseModel
from sqlalchemy import select

from bot.store.tables import IssueRow, JobRow, JobState, SummaryRow
from bot.web.dashboard.views.search import Paged, Search, ShownStatus, find
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.grids import Result, in_order, torch_first
from workers.schema.channels import channel_of
from workers.schema.kinds import Kind
from workers.schema.triage import Layer

REPRODUCED = SummaryRow.status.in_(["reproduced", "known-failure"])
MOST_UNRELEASED = 10  # each night brings another


class ListedIssue(BaseModel):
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
    issues: list[ListedIssue]
    repositories: list[str]


def listing(audience: Viewer, search: Search) -> Listing:
    found = find(audience, search)
    latest = (
        select(JobRow.state).filter_by(issue_id=IssueRow.id, follows=None).order_by(JobRow.id.desc()).limit(1)
    )
    summary = (column for column in SummaryRow.__table__.c if column.name in ListedIssue.model_fields)
    query = (
        select(IssueRow.id, IssueRow.repository_id, IssueRow.number, IssueRow.title, *summary)
        .add_columns(latest.scalar_subquery().label("job"))
        .join_from(IssueRow, SummaryRow)
        .where(IssueRow.id.in_(found.ids))
    )
    rows = {
        row.id: ListedIssue(repository=audience.repositories[row.repository_id], **row._asdict())
        for row in audience.session.execute(query)
    }
    return Listing(
        **dict(found.paging),
        issues=[rows[issue_id] for issue_id in found.ids if issue_id in rows],
        repositories=list(audience.repositories.values()),
    )


class HeatMapRow(BaseModel):
    repository: str
    number: int
    title: str
    results: dict[str, Result]  # by version, of those tried


class PackageHeatMap(BaseModel):
    versions: list[str]  # the oldest first
    repros: list[HeatMapRow]


class HeatMap(Paged):
    packages: dict[str, PackageHeatMap]
    repositories: list[str]


def heat_map(audience: Viewer, search: Search) -> HeatMap:
    found = find(audience, search, REPRODUCED)
    issue = (IssueRow.id, IssueRow.repository_id, IssueRow.number, IssueRow.title)
    query = (
        select(*issue, SummaryRow.results).join_from(IssueRow, SummaryRow).where(IssueRow.id.in_(found.ids))
    )
    by_package: dict[str, list[HeatMapRow]] = {}
    for row in sorted(audience.session.execute(query), key=lambda row: found.ids.index(row.id)):
        repository = audience.repositories[row.repository_id]
        for package, results in row.results.items():
            repro = HeatMapRow(repository=repository, number=row.number, title=row.title, results=results)
            by_package.setdefault(package, []).append(repro)
    return HeatMap(
        **dict(found.paging),
        packages={name: _map(by_package[name]) for name in sorted(by_package, key=torch_first)},
        repositories=list(audience.repositories.values()),
    )


def _map(repros: list[HeatMapRow]) -> PackageHeatMap:
    tried = sorted({version for repro in repros for version in repro.results}, key=in_order)
    old = [version for version in tried if channel_of(version) != "release"][:-MOST_UNRELEASED]
    return PackageHeatMap(versions=[version for version in tried if version not in old], repros=repros)
