"""The comment's tables: the releases of each package that was varied, and a grid where two matter."""

from packaging.version import Version

from bot.reading.report import Report
from bot.writing.history import entries_of, trials_in, untested, word_for
from bot.writing.markdown import folded, span, table
from workers.schema.triage import Cell, Findings, History, Trial

MOST_NOTES = 12
MOST_UNTRIED = 12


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
    for entry in entries:
        trial = next((each for each in entry.trials if each.outcome == "bad"), entry.trials[0])
        if trial.outcome != "bad" and trial.reason:
            # What follows a colon is uv's or the sandbox's own text, with the runner's paths in it.
            reason = trial.reason.partition(":")[0]
            note = f"passes, {reason}" if trial.outcome == "good" else _obstacle(trial) or span(reason)
            notes.setdefault(note, []).append(entry.version)
        if (
            findings.baseline
            and trial.packages != findings.baseline.with_release(package, entry.version).packages
        ):
            notes.setdefault("with the libraries of its own date", []).append(entry.version)
    lines = [f"- {', '.join(listed)}: {note}" for note, listed in notes.items()][:MOST_NOTES]
    if history.nightlies:
        nights = (f"{name.replace('_', ' ')} {version}" for name, version in history.nightlies.items())
        lines.append(f"- Nightlies: {', '.join(nights)}")
    if skipped := untested(history, findings):
        named = (
            ", ".join(skipped) if len(skipped) <= MOST_UNTRIED else f"{len(skipped)} releases between these"
        )
        lines.append(f"- Not tried: {named}")
    row = table([package, *versions], ["", *(entry.word for entry in entries)])
    return "\n\n".join([row, "\n".join(lines)]).strip()


def _obstacle(trial: Trial) -> str:
    """The error that kept a trial from an answer."""
    plain, compiled = trial.observation.plain, trial.observation.compiled
    uncompiled = plain if plain and not plain.unrecorded else None
    for run, how in ((uncompiled, "without torch.compile it stops with"), (compiled, "stops with")):
        if run and run.error and (run is compiled or run.error.stage == "script"):
            headline = run.error.message.strip().partition("\n")[0]
            return f"{how} {span(f'{run.error.type}: {headline}', 120)}"
    return ""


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
