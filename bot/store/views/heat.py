"""The heat map: what each reproduced issue does on each version."""

from pydantic import BaseModel
from sqlalchemy import select

from bot.store.tables import IssueRow, SummaryRow
from bot.store.views.audience import Audience
from bot.store.views.search import Paged, Search, find
from bot.writing.grids import Result, in_order, torch_first
from workers.schema.channels import channel_of

REPRODUCED = SummaryRow.status.in_(["reproduced", "known-failure"])
MOST_UNRELEASED = 10  # each night brings another


class Repro(BaseModel):
    repository: str
    number: int
    title: str
    results: dict[str, Result]  # by version, of those tried


class Map(BaseModel):
    versions: list[str]  # the oldest first
    repros: list[Repro]


class HeatMap(Paged):
    packages: dict[str, Map]
    repositories: list[str]


def heat_map(audience: Audience, search: Search) -> HeatMap:
    found = find(audience, search, REPRODUCED)
    issue = (IssueRow.id, IssueRow.repository_id, IssueRow.number, IssueRow.title)
    query = (
        select(*issue, SummaryRow.results).join_from(IssueRow, SummaryRow).where(IssueRow.id.in_(found.ids))
    )
    by_package: dict[str, list[Repro]] = {}
    for row in sorted(audience.session.execute(query), key=lambda row: found.ids.index(row.id)):
        repository = audience.repositories[row.repository_id]
        for package, results in row.results.items():
            repro = Repro(repository=repository, number=row.number, title=row.title, results=results)
            by_package.setdefault(package, []).append(repro)
    return HeatMap(
        **dict(found.paging),
        packages={name: _map(by_package[name]) for name in sorted(by_package, key=torch_first)},
        repositories=list(audience.repositories.values()),
    )


def _map(repros: list[Repro]) -> Map:
    tried = sorted({version for repro in repros for version in repro.results}, key=in_order)
    old = [version for version in tried if channel_of(version) != "release"][:-MOST_UNRELEASED]
    return Map(versions=[version for version in tried if version not in old], repros=repros)
