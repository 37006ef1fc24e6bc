"""The geometry of the chart of regressions: bars up for those opened, down for those fixed."""

from dataclasses import dataclass

from bot.store.views.regressions import Release

STEP = 56  # wide enough for a version's name
PLOT_HEIGHT = 220
MARGIN = 24  # holds a bar's number


@dataclass(frozen=True)
class Bar:
    release: Release
    x: int  # of its middle
    up: float
    down: float


@dataclass(frozen=True)
class Chart:
    width: int
    height: int
    axis: float
    bars: list[Bar]


def chart_of(releases: list[Release]) -> Chart:
    most_opened, most_fixed = max(each.opened for each in releases), max(each.fixed for each in releases)
    scale = PLOT_HEIGHT / max(most_opened + most_fixed, 4)
    bars = [
        Bar(each, STEP * place + STEP // 2, round(each.opened * scale, 1), round(each.fixed * scale, 1))
        for place, each in enumerate(releases)
    ]
    height = round((most_opened + most_fixed) * scale) + 3 * MARGIN
    return Chart(STEP * len(releases), height, round(MARGIN + most_opened * scale, 1), bars)
