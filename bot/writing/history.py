"""Groups trials by release, and lays them out as the comment's tables and the dashboard's grids."""

import re
from collections import defaultdict
from dataclasses import dataclass

from packaging.version import InvalidVersion, Version
from pydantic import BaseModel

from bot.reading.report import Report
from bot.writing.markdown import folded, paragraphs, span, table
from bot.writing.reasons import reason_text
from workers.schema.channels import channel_of
from workers.schema.observation import Error
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Findings, History, Outcome, Result, Trial, form_of_reproducer
from workers.verdict.judge import error_in_eager

CONCLUSIVE_STATUSES = ("reproduced", "known-failure", "not-reproduced")
MOST_UNRELEASED = 10  # nightlies and commits in the heat map, which would otherwise grow every night
MOST_NOTES = 12
MOST_UNTRIED = 12
# The sandbox's part of an absolute path: everything before the package, or else before the file's name.
SANDBOX_FOLDERS = re.compile(r"(?<![\w.:/])/(?:(?:[\w.+-]+/)*site-packages/|(?:[\w.+-]+/)+)")


@dataclass(frozen=True)
class ReleaseTrials:
    """The trials of the verdict's script on one release."""

    version: str
    trials: list[Trial]
    is_unedited: bool  # the runner ran the reporter's script without changing it
    plain_run: Trial | None = None  # the run of the reproducer without the harness

    @property
    def fails(self) -> bool:
        return any(trial.outcome == "bad" for trial in self.trials)

    @property
    def word(self) -> str:
        """Return what the table shows for this release, such as 'pass' or 'FAIL'."""
        word = _result_word(self.trials, is_unedited=self.is_unedited)
        return "no answer" if word == "pass" and self.plain_run_failed else word

    @property
    def plain_run_failed(self) -> bool:
        """Whether the reproducer was run on this release without the harness, and didn't pass."""
        return self.plain_run is not None and self.plain_run.outcome != "good"


class GridCell(BaseModel):
    result: Result | None  # None if nothing was tried
    word: str
    note: str = ""  # qualifies a pass, such as "with a graph break"
    trial: int | None  # the trial that the square links to, as an index into the page's trials


class GridRow(BaseModel):
    label: str  # a second package's release; empty in a grid of one package
    squares: list[GridCell]


class Grid(BaseModel):
    """A table of results on an issue's page, with one column for each version of `package`."""

    package: str
    versions: list[str]
    rows: list[GridRow]


def version_key(version: str) -> tuple[bool, Version, str]:
    """Return a key that sorts versions oldest first, and invalid ones last."""
    try:
        return False, Version(version), version
    except InvalidVersion:
        return True, Version("0"), version


def torch_first(package: str) -> tuple[bool, str]:
    return package != "torch", package


def trials_in(cell: Cell | None, findings: Findings) -> list[Trial]:
    """Return the trials that ran the verdict's script in this environment, with no override."""
    return [trial for trial in _trials_without_override(findings) if trial.cell == cell]


def baseline_trials(findings: Findings) -> list[Trial]:
    return trials_in(findings.baseline, findings)


def first_failure_or_first(trials: list[Trial]) -> Trial:
    return next((trial for trial in trials if trial.outcome == "bad"), trials[0])


def releases_tried(history: History, findings: Findings) -> list[ReleaseTrials]:
    """Group the trials by the release of `history.package`, oldest first. Leave out untried releases.

    If the releases were searched, only the trials in that search's own environments count.
    """
    package, cells = history.package or "", history.cells
    if not cells and findings.failure_rate and findings.baseline:  # too rare to search the releases
        cells = [findings.baseline]
    trials = [trial for trial in _trials_without_override(findings) if not cells or trial.cell in cells]
    reproducer = form_of_reproducer(findings.reproducer or "")
    plain_runs = {
        trial.packages.get(package): trial
        for trial in findings.trials
        if trial.form == reproducer and trial.cell in cells
    }
    return [
        ReleaseTrials(version, of_release, _is_unedited(findings), plain_runs.get(version))
        for version in history.releases
        if (of_release := [trial for trial in trials if trial.packages.get(package) == version])
    ]


def untested(history: History, findings: Findings) -> list[str]:
    """Return the releases that were skipped between the oldest and the newest one tried."""
    tried = [entry.version for entry in releases_tried(history, findings)]
    if not tried:
        return []
    between = history.releases[history.releases.index(tried[0]) : history.releases.index(tried[-1])]
    return [version for version in between if version not in tried]


def outcome_on_the_newest(findings: Findings) -> Outcome | None:
    """Return the outcome that the table shows for the matrix's newest release, or None if nothing ran.

    It is "other" if that release wasn't tried, or if the verdict is inconclusive.
    """
    entries = releases_tried(findings, findings)
    if not entries:
        return None
    newest = entries[-1]
    is_conclusive = findings.status in CONCLUSIVE_STATUSES or findings.reproducer
    if newest.version != findings.releases[-1] or not is_conclusive:
        return "other"
    if newest.fails:
        return "bad"
    return "good" if newest.word == "pass" else "other"


def results_of(findings: Findings) -> dict[str, dict[str, Result]]:
    """Return the result on each version that was tried, by package, the oldest version first."""
    found = {}
    for history in [findings, *findings.others]:
        if history.package:
            results = dict(findings.earlier_nights.get(history.package, {}))
            for entry in _entries_with_unreleased(history, findings):
                results[entry.version] = _combined_result(entry.trials)
            found[history.package] = {each: results[each] for each in sorted(results, key=version_key)}
    return found


def with_earlier_nightlies(findings: Findings, before: Findings) -> Findings:
    """Copy the results on the last ten nightlies and commits from `before`, as a sweep drops their trials."""
    kept = {}
    for package, results in results_of(before).items():
        unreleased = [version for version in results if channel_of(version) != "release"]
        kept[package] = {version: results[version] for version in unreleased[-MOST_UNRELEASED:]}
    return findings.model_copy(update={"earlier_nights": kept})


def _trials_without_override(findings: Findings) -> list[Trial]:
    return [trial for trial in findings.trials if trial.form == findings.form and not trial.override]


def _is_unedited(findings: Findings) -> bool:
    return not (findings.changes or findings.moved_to_cpu or findings.status == "known-failure")


def _entries_with_unreleased(history: History, findings: Findings) -> list[ReleaseTrials]:
    """Return `releases_tried`, plus the nightlies and commits that the comment's table leaves out."""
    tried = (cell.packages.get(history.package or "") for cell in history.cells)
    versions = sorted({*history.releases, *filter(None, tried)}, key=version_key)
    return releases_tried(history.model_copy(update={"releases": versions}), findings)


def _combined_result(trials: list[Trial]) -> Result:
    outcomes = {trial.outcome for trial in trials}
    if "bad" in outcomes:
        return "flaky" if "good" in outcomes else "bad"
    return "good" if outcomes == {"good"} else "other"


def _result_word(trials: list[Trial], *, is_unedited: bool) -> str:
    """Sum up one release's trials. Say 'fails in eager' only if no edit of ours can be the reason."""
    outcomes = [trial.outcome for trial in trials]
    if "bad" in outcomes and "good" in outcomes:
        return f"FAIL {outcomes.count('bad')} of {len(outcomes) - outcomes.count('other')}"
    if "bad" in outcomes:
        return "FAIL"
    if outcomes[0] == "good":
        return "pass" if outcomes.count("good") >= outcomes.count("other") else "unsteady"
    return "fails in eager" if is_unedited and error_in_eager(trials[0].observation) else "no answer"


def grids_of(findings: Findings) -> list[Grid]:
    """Return a grid for each package that was varied, and a two-way grid if a second has a good release."""
    grids = [_release_grid(history, findings) for history in [findings, *findings.others]]
    second = next((history for history in findings.others if history.good_releases), None)
    if second and findings.baseline:
        grids.append(_two_package_grid(findings, second, findings.baseline))
    return [grid for grid in grids if grid.versions]


def grids_so_far(trials: list[Trial], page_trials: list[Trial]) -> list[Grid]:
    """Return the grids of an unfinished job. Each varies one package from the first failing trial.

    Until a trial fails, the first trial takes its place. The squares link into `page_trials`.
    """
    plain = [trial for trial in trials if not trial.override]
    if not plain:
        return []
    centre = first_failure_or_first(plain)
    grids = []
    for package, release in centre.packages.items():
        by_version = defaultdict(list)
        for trial in plain:
            if trial.form == centre.form and trial.packages | {package: release} == centre.packages:
                by_version[trial.packages.get(package, release)].append(trial)
        if package == "torch" or len(by_version) > 1:
            grids.append(_one_row_grid(package, by_version, page_trials))
    return grids


def _release_grid(history: History, findings: Findings) -> Grid:
    by_version: dict[str, list[Trial]] = {version: [] for version in untested(history, findings)}
    by_version |= {entry.version: entry.trials for entry in _entries_with_unreleased(history, findings)}
    package = history.package or ""
    return _one_row_grid(package, by_version, findings.trials, is_unedited=_is_unedited(findings))


def _one_row_grid(
    package: str, by_version: dict[str, list[Trial]], page_trials: list[Trial], *, is_unedited: bool = False
) -> Grid:
    versions = sorted(by_version, key=version_key)
    squares = [_square(by_version[version], page_trials, is_unedited=is_unedited) for version in versions]
    return Grid(package=package, versions=versions, rows=[GridRow(label="", squares=squares)])


def _two_package_grid(findings: Findings, second: History, baseline: Cell) -> Grid:
    """Return a grid with the verdict's package across and `second` down: baseline and good releases only."""

    def versions(history: History) -> list[str]:
        return sorted([baseline.packages[history.package or ""], *history.good_releases], key=version_key)

    def square(column: str, row: str) -> GridCell:
        cell = baseline.with_release(findings.package or "", column).with_release(second.package or "", row)
        return _square(trials_in(cell, findings), findings.trials)

    columns = versions(findings)
    rows = [
        GridRow(label=f"{second.package} {row}", squares=[square(column, row) for column in columns])
        for row in versions(second)
    ]
    return Grid(package=findings.package or "", versions=columns, rows=rows)


def _square(trials: list[Trial], page_trials: list[Trial], *, is_unedited: bool = False) -> GridCell:
    if not trials:
        return GridCell(result=None, word="not tried", trial=None)
    linked = first_failure_or_first(trials)
    return GridCell(
        result=_combined_result(trials),
        word=_result_word(trials, is_unedited=is_unedited),
        note=reason_text(linked.why) if linked.outcome == "good" else "",
        trial=page_trials.index(linked),
    )


def reported_versions(report: Report) -> dict[str, str | None]:
    return {**report.environment.packages, "torch": report.environment.torch}


def release_tables(report: Report, findings: Findings) -> str:
    """Return the comment's tables as Markdown. Those of other packages that never pass are folded away."""
    if not findings.baseline:
        return ""
    relevant = [history for history in findings.others if history.good_releases]
    tables = [_release_table(report, history, findings) for history in [findings, *relevant]]
    if relevant:
        tables.append(_as_table(_two_package_grid(findings, relevant[0], findings.baseline)))
    if rest := [_release_table(report, each, findings) for each in findings.others if each not in relevant]:
        tables.append(folded("Other packages: no release that was tried passes", *rest))
    return paragraphs(*tables)


def _release_table(report: Report, history: History, findings: Findings) -> str:
    """Return the table of one package's releases, with the notes under it."""
    entries, package = releases_tried(history, findings), history.package or ""
    reported = (reported_versions(report).get(package) or "").partition("+")[0]
    versions = [entry.version + (" (reported)" if entry.version == reported else "") for entry in entries]
    notes, obstacles, baseline = defaultdict(list), defaultdict(list), findings.baseline
    for entry in entries:
        trial = first_failure_or_first(entry.trials)
        if trial.outcome == "good" and entry.plain_run_failed:
            obstacles[reason_text(Reason("differs-in-plain-run"))].append(entry.version)
        elif trial.outcome == "good" and trial.why:
            notes[f"passes, {reason_text(trial.why)}"].append(entry.version)
        elif trial.outcome == "other":
            obstacles[_obstacle(trial)].append(entry.version)
        if baseline and trial.packages != baseline.with_release(package, entry.version).packages:
            notes["with the libraries of its own date"].append(entry.version)
    lines = _note_lines(notes)
    if history.nightlies:
        nightlies = (f"{name.replace('_', ' ')} {version}" for name, version in history.nightlies.items())
        lines.append(f"- Nightlies: {', '.join(nightlies)}")
    skipped = untested(history, findings)
    if len(skipped) > MOST_UNTRIED:
        lines.append(f"- Not tried: {len(skipped)} releases between these")
    elif skipped:
        lines.append(f"- Not tried: {', '.join(skipped)}")
    return paragraphs(
        table([package, *versions], ["", *(entry.word for entry in entries)]),
        "\n".join(lines),
        folded("Why some releases gave no answer", "\n".join(_note_lines(obstacles))) if obstacles else "",
    )


def _note_lines(versions_by_note: dict[str, list[str]]) -> list[str]:
    return [f"- {', '.join(versions)}: {note}" for note, versions in versions_by_note.items()][:MOST_NOTES]


def _obstacle(trial: Trial) -> str:
    """Say why a trial gave no answer: quote the error that stopped it, or else give the trial's reason."""
    plain, compiled = trial.observation.plain, trial.observation.compiled
    if plain and not plain.unrecorded and plain.error and plain.error.stage == "script":
        return f"without torch.compile it stops with {error_summary(plain.error)}"
    if compiled and compiled.error:
        return f"stops with {error_summary(compiled.error)}"
    return reason_text(trial.why)


def error_summary(error: Error) -> str:
    """Return an error's class and its most useful line, as inline code without the sandbox's paths."""
    # The first line of torch's message is often only a category, so prefer its explanation.
    message = error.message.partition("from user code:")[0].strip()
    line = (error.advice and error.advice.explanation) or message.partition("\n")[0][:500]
    return span(f"{error.type}: {SANDBOX_FOLDERS.sub('', line)}".removesuffix(": "), 300)


def _as_table(grid: Grid) -> str:
    rows = ([row.label, *(each.word if each.result else "" for each in row.squares)] for row in grid.rows)
    return table(["", *(f"{grid.package} {version}" for version in grid.versions)], *rows)
