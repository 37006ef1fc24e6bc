"""Trials laid out by release, for the pages: of finished findings, or of an investigation under way."""

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel

from bot.writing.history import ReleaseTrials, entries_of, is_unedited, trials_in, untested, word_for
from bot.writing.reasons import reason_text
from workers.schema.channels import channel_of
from workers.schema.triage import Cell, Findings, History, Outcome, Result, Trial

MOST_UNRELEASED = 10  # of the nightlies and commits in the heat map, as each night brings another


class GridCell(BaseModel):
    result: Result | None  # None where nothing was tried
    word: str
    note: str = ""  # on a pass, as in the comment: "with a graph break"
    trial: int | None  # the place among all trials of the first that fails, or else of the first


class GridRow(BaseModel):
    label: str  # another package's release, or nothing
    squares: list[GridCell]


class Grid(BaseModel):
    package: str
    versions: list[str]
    rows: list[GridRow]


def result_of(outcomes: set[Outcome]) -> Result | None:
    if len(outcomes) > 1:
        return "other" if "bad" not in outcomes else "flaky" if "good" in outcomes else "bad"
    return next(iter(outcomes), None)


def in_order(version: str) -> tuple[bool, Version, str]:
    """A sort key. What is no version comes last."""
    try:
        return False, Version(version), version
    except InvalidVersion:
        return True, Version("0"), version


def torch_first(package: str) -> tuple[bool, str]:
    return package != "torch", package


def results_of(findings: Findings) -> dict[str, dict[str, Result]]:
    """Return the result on each version that was tried, by package, the oldest version first."""
    found = {}
    for history in [findings, *findings.others]:
        if history.package:
            results = dict(findings.earlier_nights.get(history.package, {}))
            for entry in _entries(history, findings):
                results[entry.version] = result_of({trial.outcome for trial in entry.trials}) or "other"
            found[history.package] = {version: results[version] for version in sorted(results, key=in_order)}
    return found


def with_earlier_nights(findings: Findings, before: Findings) -> Findings:
    """A sweep drops the trials of older nightlies. Keep the results of as many as the heat map shows."""
    nights = {}
    for package, results in results_of(before).items():
        unreleased = [version for version in results if channel_of(version) != "release"]
        nights[package] = {version: results[version] for version in unreleased[-MOST_UNRELEASED:]}
    return findings.model_copy(update={"earlier_nights": nights})


def grids_of(findings: Findings) -> list[Grid]:
    grids = [_releases(history, findings) for history in [findings, *findings.others]]
    second = next((history for history in findings.others if history.good_releases), None)
    if second and findings.baseline:
        grids.append(_crossing(findings, second, findings, findings.baseline))
    return [grid for grid in grids if grid.versions]


def grids_so_far(trials: list[Trial], every: list[Trial]) -> list[Grid]:
    """Round the first failure, or the first trial while there is none. `every` is the page's list."""
    plain = [trial for trial in trials if not trial.override]
    if not plain:
        return []
    centre = next((trial for trial in plain if trial.outcome == "bad"), plain[0])
    grids = []
    for package, release in centre.packages.items():
        by_version: dict[str, list[Trial]] = {}
        for trial in plain:
            if trial.form == centre.form and trial.packages | {package: release} == centre.packages:
                by_version.setdefault(trial.packages.get(package, release), []).append(trial)
        if package == "torch" or len(by_version) > 1:
            grids.append(_strip(package, by_version, every))
    return grids


def _entries(history: History, findings: Findings) -> list[ReleaseTrials]:
    """With the nightlies and commits that were tried, which the comment's table leaves out."""
    tried = (cell.packages.get(history.package or "") for cell in history.cells)
    versions = sorted({*history.releases, *filter(None, tried)}, key=in_order)
    return entries_of(history.model_copy(update={"releases": versions}), findings)


def _releases(history: History, findings: Findings) -> Grid:
    by_version: dict[str, list[Trial]] = {version: [] for version in untested(history, findings)}
    by_version |= {entry.version: entry.trials for entry in _entries(history, findings)}
    return _strip(history.package or "", by_version, findings.trials, is_unedited=is_unedited(findings))


def _strip(
    package: str, by_version: dict[str, list[Trial]], every: list[Trial], *, is_unedited: bool = False
) -> Grid:
    versions = sorted(by_version, key=in_order)
    squares = [_square(by_version[version], every, is_unedited=is_unedited) for version in versions]
    return Grid(package=package, versions=versions, rows=[GridRow(label="", squares=squares)])


def _crossing(across: History, down: History, findings: Findings, baseline: Cell) -> Grid:
    def versions(history: History) -> list[str]:
        return sorted([baseline.packages[history.package or ""], *history.good_releases], key=in_order)

    def square(column: str, row: str) -> GridCell:
        cell = baseline.with_release(across.package or "", column).with_release(down.package or "", row)
        return _square(trials_in(cell, findings), findings.trials)

    columns = versions(across)
    rows = [
        GridRow(label=f"{down.package} {row}", squares=[square(column, row) for column in columns])
        for row in versions(down)
    ]
    return Grid(package=across.package or "", versions=columns, rows=rows)


def _square(trials: list[Trial], every: list[Trial], *, is_unedited: bool = False) -> GridCell:
    telling = next((trial for trial in trials if trial.outcome == "bad"), trials[0]) if trials else None
    return GridCell(
        result=result_of({trial.outcome for trial in trials}),
        word=word_for(trials, is_unedited=is_unedited) or "not tried",
        note=reason_text(telling.why) if telling and telling.outcome == "good" else "",
        trial=every.index(telling) if telling else None,
    )
