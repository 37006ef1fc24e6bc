"""The command that repeats a verdict. It carries the report, as the issue may be private or edited since."""

import json
import shlex

from packaging.version import Version

from bot.reading.report import Report
from bot.writing.history import entries_of, trials_in, untested
from bot.writing.project import repeating_test_command
from workers.schema.triage import Cell, Findings

# A longer report would crowd the script and the evidence out of the comment.
REPORT_LENGTH = 10_000
COMMAND_LENGTH = REPORT_LENGTH + 3000


def repeating_command(report: Report, findings: Findings, cell: Cell, source: str) -> str:
    if findings.test:
        return repeating_test_command(findings.test, cell, _versions(findings, cell))
    fields = report.model_dump(mode="json", exclude={"issue_text"}, exclude_defaults=True)
    saved = json.dumps({"report": fields}).replace("`", r"\u0060")
    fits = len(saved) <= REPORT_LENGTH
    command = [
        "compile-triage",
        "triage",
        "-" if fits else source,
        "--device",
        cell.device,
        "--python",
        cell.python,
    ]
    command += ["--comment"]
    command += ["--interpreter", findings.interpreter] if findings.interpreter else []
    for name, listed in _versions(findings, cell).items():
        command += ["--versions", f"{name}={listed}"]
    line = " ".join([*_settings(findings, cell), shlex.join(command)])
    if fits:
        return f"{line} <<'EOF'\n{saved}\nEOF"
    return f"# The script is too long to go with this command, which reads the issue as it is now.\n{line}"


def _settings(findings: Findings, cell: Cell) -> list[str]:
    runs = [trial.observation.compiled for trial in trials_in(cell, findings)]
    limit = next((run.limit for run in runs if run and run.limit), None)
    return [f"COMPILE_TRIAGE_TRIAL_SECONDS={limit:.0f}"] if limit else []


def _versions(findings: Findings, cell: Cell) -> dict[str, str]:
    # Untried releases stay in the matrix: only neighbours in it make a boundary.
    versions = {name: [version] for name, version in cell.packages.items()}
    for history in [findings, *findings.others]:
        spanned = {*(entry.version for entry in entries_of(history, findings)), *untested(history, findings)}
        versions[history.package or ""] = [release for release in history.releases if release in spanned]
    # No index lists a local build, and the reporter's nightly joins the matrix by itself.
    indexed = {
        name: [
            release for release in listed if not (Version(release).local or Version(release).is_devrelease)
        ]
        for name, listed in versions.items()
    }
    if findings.interpreter and not indexed["torch"]:  # it brings its own libraries too
        return {}
    # A pin would hold a library that the search has moved along with another.
    moved = _moved_along(findings, cell)
    return {name: ",".join(listed) for name, listed in indexed.items() if listed and name not in moved}


def _moved_along(findings: Findings, baseline: Cell) -> set[str]:
    return {
        name
        for history in [findings, *findings.others]
        for cell in history.cells
        for name, version in cell.packages.items()
        if name != history.package and version != baseline.packages[name]
    }
