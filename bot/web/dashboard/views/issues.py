"""Many issues at once: the list with their verdicts, and the heat map of their releases."""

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
from bot.writing.releases import is_released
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
    job: JobState  # of its latest
    kind: Kind | None
    layer: Layer | None
    package: str | None
    last_good: str | None
    first_bad: str | None
    fixed_in: str | None
    is_fixed: bool  # in a release
    is_fixed_ahead: bool  # in a nightly, or on a main branch
    history: list[Transition]  # each version at which the outcome changed
    turns: list[Transition] | None = None  # of those, the ones in releases after the first fix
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
    for issue in rows.values():
        issue.turns = _after_the_first_fix(issue) or None
    return Listing(
        **dict(found.paging),
        issues=[rows[issue_id] for issue_id in found.ids if issue_id in rows],
        repositories=list(audience.repositories.values()),
    )


def _after_the_first_fix(issue: ListedIssue) -> list[Transition]:
    released = [turn for turn in issue.history if turn.package == issue.package and is_released(turn)]
    return list(dropwhile(lambda turn: not turn.passes, released))[1:]


class HeatMapRow(BaseModel):
    repository: str
    number: int
    title: str
    results: dict[str, Result]  # by version, of those tried


class ReleaseTotal(BaseModel):
    failing: int = 0
    between: int = 0  # not tried, but between two failures
    passing: int = 0
    broke: int = 0  # they pass on the version before
    broke_by: int = 0  # they broke in a range of versions that ends here


@dataclass(frozen=True)
class AlikeRepros:
    """So many repros have the same results and the same history."""

    results: dict[str, dict[str, Result]]
    history: list[Transition]
    count: int


class PackageHeatMap(BaseModel):
    versions: list[str]  # the oldest first
    repros: list[HeatMapRow]
    totals: dict[str, ReleaseTotal]  # by version, of all pages


class HeatMap(Paged):
    packages: dict[str, PackageHeatMap]
    totalled: int  # the newest repros that match, which is all of them unless `total` is more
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
    newest = found if search.page == 1 else find(audience, search.model_copy(update={"page": 1}), REPRODUCED)
    texts = cast(SummaryRow.results, Text), cast(SummaryRow.history, Text)
    counts = select(*texts, func.count()).where(SummaryRow.issue_id.in_(newest.counted_ids)).group_by(*texts)
    groups = [
        AlikeRepros(json.loads(results), HISTORY.validate_json(history), count)
        for results, history, count in audience.session.execute(counts)
    ]
    return HeatMap(
        totalled=len(newest.counted_ids),
        **dict(found.paging),
        packages={name: _map(name, by_package[name], groups) for name in sorted(by_package, key=torch_first)},
        repositories=list(audience.repositories.values()),
    )


def _map(package: str, repros: list[HeatMapRow], groups: list[AlikeRepros]) -> PackageHeatMap:
    """`repros` are this page's, and `groups` those of all pages."""
    every = [*(repro.results for repro in repros), *(group.results.get(package, {}) for group in groups)]
    tried = sorted(set().union(*every), key=version_key)
    old = [version for version in tried if channel_of(version) != "release"][:-MOST_UNRELEASED]
    versions = [version for version in tried if version not in old]
    counts: Counter[tuple[str, str | None]] = Counter()
    for group in groups:
        for cell in across(group.results.get(package, {}), versions):
            counts[cell] += group.count
        for turn in group.history:
            if turn.package == package and not turn.passes:
                counts[turn.version, "broke" if turn.sharp else "broke_by"] += group.count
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


def across(results: Mapping[str, str], versions: list[str]) -> list[tuple[str, str | None]]:
    """A row of the heat map. What wasn't tried is marked where its neighbours on both sides fail."""
    row: list[tuple[str, str | None]] = [(version, results.get(version)) for version in versions]
    tried = [place for place, (_, result) in enumerate(row) if result]
    for left, right in pairwise(tried):
        if right - left > 1 and row[left][1] == row[right][1] == "bad":
            row[left + 1 : right] = [(version, "between") for version in versions[left + 1 : right]]
    return row
