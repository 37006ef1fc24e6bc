"""What the trials say of each release.

Trials laid out by release, for the pages: of finished findings, or of an investigation under way.

The comment's tables: the releases of each package that was varied, and a grid where two matter.
"""

import re
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel

from bot.reading.report import Report
from bot.writing.markdown import folded, span, table
from bot.writing.reasons import reason_text
from workers.schema.channels import channel_of
from workers.schema.observation import Error
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Findings, History, Outcome, Result, Trial, form_of_reproducer
from workers.verdict.judge import error_in_eager

JUDGED = ("reproduced", "known-failure", "not-reproduced")


@dataclass(frozen=True)
class ReleaseTrials:
    version: str
    trials: list[Trial]
    is_unedited: bool
    plain_run: Trial | None = None  # of the reproducer

    @property
    def fails(self) -> bool:
        return any(trial.outcome == "bad" for trial in self.trials)

    @property
    def word(self) -> str:
        word = word_for(self.trials, is_unedited=self.is_unedited)
        return "no answer" if word == "pass" and self.fails_by_itself else word

    @property
    def fails_by_itself(self) -> bool:
        """Whether the reproducer was run in this release, and didn't pass."""
        return self.plain_run is not None and self.plain_run.outcome != "good"


def word_for(trials: list[Trial], *, is_unedited: bool = False) -> str:
    """`is_unedited`: nothing that the runner changed in the script can have made it fail."""
    outcomes = [trial.outcome for trial in trials]
    if not outcomes:
        return ""
    if "bad" in outcomes and "good" in outcomes:
        return f"FAIL {outcomes.count('bad')} of {len(outcomes) - outcomes.count('other')}"
    if "bad" in outcomes:
        return "FAIL"
    if outcomes[0] == "good":
        return "pass" if outcomes.count("good") >= outcomes.count("other") else "unsteady"
    return "fails in eager" if is_unedited and error_in_eager(trials[0].observation) else "no answer"


def is_unedited(findings: Findings) -> bool:
    return not (findings.changes or findings.moved_to_cpu or findings.status == "known-failure")


def trials_in(cell: Cell, findings: Findings) -> list[Trial]:
    return [trial for trial in _unchanged(findings) if trial.cell == cell]


def entries_of(history: History, findings: Findings) -> list[ReleaseTrials]:
    """The releases that were tried, oldest first; in the search's own cells where a bug was followed."""
    cells = history.cells or ([findings.baseline] if findings.failure_rate and findings.baseline else [])
    trials = [trial for trial in _unchanged(findings) if not cells or trial.cell in cells]
    form = form_of_reproducer(findings.reproducer or "")
    plain_runs = {
        trial.packages.get(history.package or ""): trial
        for trial in findings.trials
        if trial.form == form and trial.cell in cells
    }
    entries = [
        ReleaseTrials(
            version,
            [trial for trial in trials if trial.packages.get(history.package or "") == version],
            is_unedited(findings),
            plain_runs.get(version),
        )
        for version in history.releases
    ]
    return [entry for entry in entries if entry.trials]


def outcome_on_the_newest(findings: Findings) -> Outcome | None:
    """Return what the table shows for the matrix's newest release, or None if nothing was run."""
    entries = entries_of(findings, findings)
    if not entries:
        return None
    newest = entries[-1]
    if newest.version != findings.releases[-1] or not (findings.status in JUDGED or findings.reproducer):
        return "other"
    if newest.fails:
        return "bad"
    return "good" if newest.word == "pass" else "other"


def untested(history: History, findings: Findings) -> list[str]:
    """The releases that lie between those tried."""
    tried = [entry.version for entry in entries_of(history, findings)]
    if not tried:
        return []
    between = history.releases[history.releases.index(tried[0]) : history.releases.index(tried[-1])]
    return [version for version in between if version not in tried]


def _unchanged(findings: Findings) -> list[Trial]:
    return [trial for trial in findings.trials if trial.form == findings.form and not trial.override]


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
    grids = [_grid_releases(history, findings) for history in [findings, *findings.others]]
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


def _grid_releases(history: History, findings: Findings) -> Grid:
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


MOST_NOTES = 12
MOST_UNTRIED = 12
# An absolute path, up to its package or else its file's name. The rest is the sandbox's own.
FOLDERS = re.compile(r"(?<![\w.:/])/(?:(?:[\w.+-]+/)*site-packages/|(?:[\w.+-]+/)+)")


def reported_versions(report: Report) -> dict[str, str | None]:
    return {**report.environment.packages, "torch": report.environment.torch}


def release_tables(report: Report, findings: Findings, baseline: Cell) -> list[str]:
    mattering = [history for history in findings.others if history.good_releases]
    rest = [_releases(report, history, findings) for history in findings.others if history not in mattering]
    return [
        *(_releases(report, history, findings) for history in [findings, *mattering]),
        _grid(findings, mattering[0], findings, baseline) if mattering else "",
        folded("Other packages: no release that was tried passes", *rest) if rest else "",
    ]


def _releases(report: Report, history: History, findings: Findings) -> str:
    entries, package = entries_of(history, findings), history.package or ""
    reported = (reported_versions(report).get(package) or "").partition("+")[0]
    versions = [entry.version + (" (reported)" if entry.version == reported else "") for entry in entries]
    notes: dict[str, list[str]] = {}
    obstacles: dict[str, list[str]] = {}
    for entry in entries:
        trial = next((trial for trial in entry.trials if trial.outcome == "bad"), entry.trials[0])
        if trial.outcome == "good" and entry.fails_by_itself:
            obstacles.setdefault(reason_text(Reason("differs-in-plain-run")), []).append(entry.version)
        elif trial.outcome == "good" and trial.why:
            notes.setdefault(f"passes, {reason_text(trial.why)}", []).append(entry.version)
        if trial.outcome == "other":
            obstacles.setdefault(_obstacle(trial) or reason_text(trial.why), []).append(entry.version)
        if (
            findings.baseline
            and trial.packages != findings.baseline.with_release(package, entry.version).packages
        ):
            notes.setdefault("with the libraries of its own date", []).append(entry.version)
    lines = _listed(notes)
    if history.nightlies:
        nights = (f"{name.replace('_', ' ')} {version}" for name, version in history.nightlies.items())
        lines.append(f"- Nightlies: {', '.join(nights)}")
    if skipped := untested(history, findings):
        named = (
            ", ".join(skipped) if len(skipped) <= MOST_UNTRIED else f"{len(skipped)} releases between these"
        )
        lines.append(f"- Not tried: {named}")
    row = table([package, *versions], ["", *(entry.word for entry in entries)])
    fold = folded("Why some releases gave no answer", "\n".join(_listed(obstacles))) if obstacles else ""
    return "\n\n".join(filter(None, [row, "\n".join(lines), fold]))


def _listed(versions_by_note: dict[str, list[str]]) -> list[str]:
    return [f"- {', '.join(versions)}: {note}" for note, versions in versions_by_note.items()][:MOST_NOTES]


def _obstacle(trial: Trial) -> str:
    """The error that kept a trial from an answer."""
    plain, compiled = trial.observation.plain, trial.observation.compiled
    uncompiled = plain if plain and not plain.unrecorded else None
    for run, how in ((uncompiled, "without torch.compile it stops with"), (compiled, "stops with")):
        if run and run.error and (run is compiled or run.error.stage == "script"):
            return f"{how} {gist(run.error)}"
    return ""


def gist(error: Error) -> str:
    """Return the class and the most useful line of an error. torch's first line is often only a category."""
    line = (error.advice and error.advice.explanation) or error.message.strip().partition("\n")[0][:500]
    return span(f"{error.type}: {FOLDERS.sub('', line)}", 300)


def _grid(across: History, down: History, findings: Findings, baseline: Cell) -> str:
    def versions(history: History) -> list[str]:
        return sorted([baseline.packages[history.package or ""], *history.good_releases], key=Version)

    def word(column: str, row: str) -> str:
        cell = baseline.with_release(across.package or "", column).with_release(down.package or "", row)
        return word_for(trials_in(cell, findings))

    columns = versions(across)
    return table(
        ["", *(f"{across.package} {column}" for column in columns)],
        *([f"{down.package} {row}", *(word(column, row) for column in columns)] for row in versions(down)),
    )
