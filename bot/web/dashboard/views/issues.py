"""Builds the two views of many issues: the list of verdicts, and the heat map of releases."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import dropwhile, pairwise

from pydantic import BaseModel, TypeAdapter
from sqlalchemy import Text, cast, func, select

from bot.store.tables import IssueRow, JobRow, JobState, SummaryRow
from bot.web.dashboard.views.search import Paged, Search, ShownStatus, find
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.history import MOST_UNRELEASED, torch_first, version_key
from bot.writing.transitions import is_released
from workers.schema.channels import channel_of
from workers.schema.kinds import Kind
from workers.schema.triage import Layer, Result, Transition

REPRODUCED = SummaryRow.status.in_(["reproduced", "known-failure"])
HISTORY = TypeAdapter(list[Transition])


class ListedIssue(BaseModel):
    repository: str
    number: int
    title: str
    is_open: bool
    opened_at: datetime
    status: ShownStatus
    job: JobState  # the state of its latest job
    kind: Kind | None
    layer: Layer | None
    package: str | None
    last_good: str | None
    first_bad: str | None
    fixed_in: str | None
    is_fixed: bool  # in a release
    is_fixed_ahead: bool  # in a nightly, or on a main branch
    history: list[Transition]  # each version at which the outcome changed
    turns: list[Transition] | None = None  # the part of `history` in releases after the first fix
    has_workaround: bool


class Listing(Paged):
    issues: list[ListedIssue]
    repositories: list[str]


def listing(viewer: Viewer, search: Search) -> Listing:
    """Return one page of the issues that match the search."""
    found = find(viewer, search)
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
        row.id: ListedIssue(repository=viewer.repositories[row.repository_id], **row._asdict())
        for row in viewer.session.execute(query)
    }
    for issue in rows.values():
        issue.turns = _after_the_first_fix(issue) or None
    return Listing(
        **dict(found.paging),
        issues=[rows[issue_id] for issue_id in found.ids if issue_id in rows],
        repositories=list(viewer.repositories.values()),
    )


def _after_the_first_fix(issue: ListedIssue) -> list[Transition]:
    released = [change for change in issue.history if change.package == issue.package and is_released(change)]
    return list(dropwhile(lambda change: not change.passes, released))[1:]


class HeatMapRow(BaseModel):
    repository: str
    number: int
    title: str
    results: dict[str, Result]  # by version, for the versions tried


class ReleaseTotal(BaseModel):
    """The numbers of repros by their result on one version."""

    failing: int = 0
    between: int = 0  # not tried, but between two failures
    passing: int = 0
    broke: int = 0  # repros that fail here and pass on the version before
    broke_by: int = 0  # repros that broke somewhere in a range of versions that ends here


@dataclass(frozen=True)
class ReproGroup:
    """`count` repros that have the same results and the same history."""

    results: dict[str, dict[str, Result]]
    history: list[Transition]
    count: int


class PackageHeatMap(BaseModel):
    versions: list[str]  # the oldest first
    repros: list[HeatMapRow]
    totals: dict[str, ReleaseTotal]  # by version, counted over all pages


class HeatMap(Paged):
    packages: dict[str, PackageHeatMap]
    totalled: int  # how many repros the totals cover: the newest matches, or all if there are few
    repositories: list[str]


def heat_map(viewer: Viewer, search: Search) -> HeatMap:
    """Return one page of the reproduced issues that match the search, with their result on each version."""
    found = find(viewer, search, REPRODUCED)
    issue = (IssueRow.id, IssueRow.repository_id, IssueRow.number, IssueRow.title)
    query = (
        select(*issue, SummaryRow.results).join_from(IssueRow, SummaryRow).where(IssueRow.id.in_(found.ids))
    )
    by_package: dict[str, list[HeatMapRow]] = {}
    for row in sorted(viewer.session.execute(query), key=lambda row: found.ids.index(row.id)):
        repository = viewer.repositories[row.repository_id]
        for package, results in row.results.items():
            repro = HeatMapRow(repository=repository, number=row.number, title=row.title, results=results)
            by_package.setdefault(package, []).append(repro)
    newest = found if search.page == 1 else find(viewer, search.model_copy(update={"page": 1}), REPRODUCED)
    texts = cast(SummaryRow.results, Text), cast(SummaryRow.history, Text)
    counts = select(*texts, func.count()).where(SummaryRow.issue_id.in_(newest.counted_ids)).group_by(*texts)
    groups = [
        ReproGroup(json.loads(results), HISTORY.validate_json(history), count)
        for results, history, count in viewer.session.execute(counts)
    ]
    return HeatMap(
        totalled=len(newest.counted_ids),
        **dict(found.paging),
        packages={
            name: _package_heat_map(name, by_package[name], groups)
            for name in sorted(by_package, key=torch_first)
        },
        repositories=list(viewer.repositories.values()),
    )


def _package_heat_map(package: str, repros: list[HeatMapRow], groups: list[ReproGroup]) -> PackageHeatMap:
    """Lay out one package's heat map. `repros` are this page's rows; `groups` give the totals."""
    every = [*(repro.results for repro in repros), *(group.results.get(package, {}) for group in groups)]
    tried = sorted(set().union(*every), key=version_key)
    old = [version for version in tried if channel_of(version) != "release"][:-MOST_UNRELEASED]
    versions = [version for version in tried if version not in old]
    counts: Counter[tuple[str, str | None]] = Counter()
    for group in groups:
        for cell in heat_map_row(group.results.get(package, {}), versions):
            counts[cell] += group.count
        for change in group.history:
            if change.package == package and not change.passes:
                counts[change.version, "broke" if change.sharp else "broke_by"] += group.count
    totals = {
        version: ReleaseTotal(
            failing=counts[version, "bad"] + counts[version, "flaky"],
            between=counts[version, "between"],
            passing=counts[version, "good"],
            broke=counts[version, "broke"],
            broke_by=counts[version, "broke_by"],
        )
        for version in versions
    }
    return PackageHeatMap(versions=versions, repros=repros, totals=totals)


def heat_map_row(results: Mapping[str, str], versions: list[str]) -> list[tuple[str, str | None]]:
    """Pair each version with its result, or None. An untried version between two failures is 'between'."""
    row: list[tuple[str, str | None]] = [(version, results.get(version)) for version in versions]
    tried = [index for index, (_, result) in enumerate(row) if result]
    for left, right in pairwise(tried):
        if right - left > 1 and row[left][1] == row[right][1] == "bad":
            row[left + 1 : right] = [(version, "between") for version in versions[left + 1 : right]]
    return row
