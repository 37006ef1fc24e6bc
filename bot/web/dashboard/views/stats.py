"""Builds the views of totals: the bot's track record, and the chart of regressions by release."""

from collections import Counter
from dataclasses import dataclass
from math import ceil
from statistics import median

from pydantic import BaseModel
from sqlalchemy import func, select

from bot.store.tables import BoundaryRow, IssueRow, SummaryRow
from bot.web.dashboard.views.viewer import Viewer
from bot.writing.history import torch_first, version_key

TIMED_COMMENTS = 200
# The field that counts a boundary, by whether it is a fix, and whether its exact release is known.
COUNTED_AS = {
    (False, True): "opened",
    (False, False): "opened_by",
    (True, True): "fixed",
    (True, False): "fixed_by",
}
RAN_A_SCRIPT = ("reproduced", "not-reproduced", "not-a-compile-bug", "inconclusive")
# The chart's sizes, in pixels.
COLUMN_WIDTH = 56  # wide enough for a version's name
PLOT_HEIGHT = 220
MARGIN = 24  # leaves room for a bar's number


class CommentTimes(BaseModel):
    """How long the latest issues waited from being taken up to getting the bot's first comment."""

    comments: int
    median_seconds: float
    ninth_decile_seconds: float


class TrackRecord(BaseModel):
    issues: int
    statuses: dict[str, int]  # the commonest first
    scripts_run: int
    reproduced: int
    answered: int  # those whose verdict was posted
    unposted: int
    retracted: int
    time_to_comment: CommentTimes | None


def record(viewer: Viewer) -> TrackRecord:
    """Count the issues by verdict, and how many were answered or retracted."""
    keys = (SummaryRow.was_retracted, SummaryRow.status)
    statuses: Counter[str] = Counter()
    retracted = 0
    for was_retracted, status, count in viewer.session.execute(
        select(*keys, func.count()).where(viewer.summaries).group_by(*keys).order_by(*keys)
    ):
        statuses[status] += count
        if was_retracted:
            retracted += count
    silent = select(IssueRow.id).where(IssueRow.commented_at.is_(None), IssueRow.taken_up_at.is_not(None))
    owed = select(func.count()).where(SummaryRow.issue_id.in_(silent), SummaryRow.status != "pending")
    unposted = viewer.session.execute(owed.where(viewer.summaries)).scalar_one()
    return TrackRecord(
        issues=statuses.total(),
        statuses=dict(statuses.most_common()),
        scripts_run=sum(statuses[status] for status in RAN_A_SCRIPT),
        reproduced=statuses["reproduced"],
        answered=statuses.total() - statuses["pending"] - unposted,
        unposted=unposted,
        retracted=retracted,
        time_to_comment=_comment_times(viewer),
    )


def _comment_times(viewer: Viewer) -> CommentTimes | None:
    # Skip comments that came before any job, such as the answer to `/triage help`.
    timed = select(IssueRow.taken_up_at, IssueRow.commented_at).where(
        IssueRow.commented_at.is_not(None), IssueRow.commented_at >= IssueRow.taken_up_at, viewer.issues
    )
    latest = viewer.session.execute(timed.order_by(IssueRow.commented_at.desc()).limit(TIMED_COMMENTS))
    seconds = sorted((end - start).total_seconds() for start, end in latest if start and end)
    if not seconds:
        return None
    return CommentTimes(
        comments=len(seconds),
        median_seconds=median(seconds),
        ninth_decile_seconds=seconds[ceil(0.9 * len(seconds)) - 1],
    )


class ReleaseRegressions(BaseModel):
    version: str
    opened: int = 0
    fixed: int = 0
    # These changed in this release or an earlier one: the releases between were untried or gave no answer.
    opened_by: int = 0
    fixed_by: int = 0


class Regressions(BaseModel):
    packages: dict[str, list[ReleaseRegressions]]  # the oldest release first


def regressions(viewer: Viewer) -> Regressions:
    """Count the regressions that each release opened and fixed. A bug that comes back opens one more."""
    keys = (BoundaryRow.package, BoundaryRow.version, BoundaryRow.passes, BoundaryRow.sharp)
    is_seen = viewer.shows(BoundaryRow.repository_id, BoundaryRow.issue_id)
    query = select(*keys, func.count()).where(BoundaryRow.is_regression.is_(True), is_seen).group_by(*keys)
    found: dict[str, dict[str, ReleaseRegressions]] = {}
    for package, version, passes, sharp, count in viewer.session.execute(query):
        release = found.setdefault(package, {}).setdefault(version, ReleaseRegressions(version=version))
        setattr(release, COUNTED_AS[passes, sharp], count)
    return Regressions(
        packages={
            name: [found[name][version] for version in sorted(found[name], key=version_key)]
            for name in sorted(found, key=torch_first)
        }
    )


@dataclass(frozen=True)
class BarPart:
    style: str
    y: float
    height: float


@dataclass(frozen=True)
class Bar:
    filter: str  # the search parameter that lists the bar's issues
    title: str
    label: str
    label_y: float
    parts: list[BarPart]


@dataclass(frozen=True)
class ChartColumn:
    release: ReleaseRegressions
    x: int  # of its middle
    bars: list[Bar]


@dataclass(frozen=True)
class Chart:
    width: int
    height: int
    axis: float
    columns: list[ChartColumn]


def chart_of(releases: list[ReleaseRegressions]) -> Chart:
    """Lay out the bar chart: regressions opened rise from the axis, and those fixed hang below it."""
    most_opened = max(release.opened + release.opened_by for release in releases)
    most_fixed = max(release.fixed + release.fixed_by for release in releases)
    scale = PLOT_HEIGHT / max(most_opened + most_fixed, 4)
    axis = round(MARGIN + most_opened * scale, 1)
    columns = []
    for index, release in enumerate(releases):
        bars = [
            _bar("opened", release.version, release.opened, release.opened_by, axis, -scale),
            _bar("fixed", release.version, release.fixed, release.fixed_by, axis, scale),
        ]
        middle = COLUMN_WIDTH * index + COLUMN_WIDTH // 2
        columns.append(ChartColumn(release, middle, [bar for bar in bars if bar.parts]))
    height = round((most_opened + most_fixed) * scale) + 3 * MARGIN
    return Chart(COLUMN_WIDTH * len(releases), height, axis, columns)


def _bar(verb: str, version: str, exact: int, inexact: int, axis: float, step: float) -> Bar:
    """Return a bar with the inexact count stacked on the exact one. `step` is one regression's height.

    A negative `step` makes the bar go up.
    """
    middle, end = axis + exact * step, axis + (exact + inexact) * step
    parts, titles = [], []
    if exact:
        parts.append(_part(verb, axis, middle))
        titles.append(f"{exact} {verb} in {version}")
    if inexact:
        parts.append(_part(f"{verb} range", middle, end))
        titles.append(f"{inexact} {verb} in {version} or earlier")
    return Bar(
        filter="first_bad" if verb == "opened" else "fixed_in",
        title=", and ".join(titles),
        label=f"{exact or ''}+{inexact}" if inexact else str(exact),
        label_y=round(end - 6 if step < 0 else end + 15, 1),
        parts=parts,
    )


def _part(style: str, start: float, end: float) -> BarPart:
    return BarPart(style, round(min(start, end), 1), round(abs(end - start), 1))
