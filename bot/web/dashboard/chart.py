"""The geometry of the chart of regressions: those opened rise from the axis, and those fixed hang from it."""

from dataclasses import dataclass

from bot.web.dashboard.views.stats import ReleaseRegressions

STEP = 56  # wide enough for a version's name
PLOT_HEIGHT = 220
MARGIN = 24  # holds a bar's number


@dataclass(frozen=True)
class BarPart:
    style: str
    y: float
    height: float


@dataclass(frozen=True)
class Bar:
    filter: str  # the parameter that lists its issues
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
    most_opened = max(release.opened + release.opened_by for release in releases)
    most_fixed = max(release.fixed + release.fixed_by for release in releases)
    scale = PLOT_HEIGHT / max(most_opened + most_fixed, 4)
    axis = round(MARGIN + most_opened * scale, 1)
    columns = []
    for place, release in enumerate(releases):
        bars = [
            _bar("opened", release.version, release.opened, release.opened_by, axis, -scale),
            _bar("fixed", release.version, release.fixed, release.fixed_by, axis, scale),
        ]
        columns.append(ChartColumn(release, STEP * place + STEP // 2, [bar for bar in bars if bar.parts]))
    height = round((most_opened + most_fixed) * scale) + 3 * MARGIN
    return Chart(STEP * len(releases), height, axis, columns)


def _bar(verb: str, version: str, exact: int, ranges: int, axis: float, step: float) -> Bar:
    """Stack the boundaries that are known only as ranges on the exact ones. A negative `step` goes up."""
    middle, end = axis + exact * step, axis + (exact + ranges) * step
    parts, titles = [], []
    if exact:
        parts.append(_part(verb, axis, middle))
        titles.append(f"{exact} {verb} in {version}")
    if ranges:
        parts.append(_part(f"{verb} range", middle, end))
        titles.append(f"{ranges} {verb} in {version} or earlier")
    return Bar(
        filter="first_bad" if verb == "opened" else "fixed_in",
        title=", and ".join(titles),
        label=f"{exact or ''}+{ranges}" if ranges else str(exact),
        label_y=round(end - 6 if step < 0 else end + 15, 1),
        parts=parts,
    )


def _part(style: str, start: float, end: float) -> BarPart:
    return BarPart(style, round(min(start, end), 1), round(abs(end - start), 1))
