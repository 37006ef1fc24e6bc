"""The comment's tables: the releases of each package that was varied, and a grid where two matter."""

import re

from packaging.version import Version

from bot.reading.report import Report
from bot.writing.history import entries_of, trials_in, untested, word_for
from bot.writing.markdown import folded, span, table
from bot.writing.reasons import reason_text
from workers.schema.observation import Error
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Findings, History, Trial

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
