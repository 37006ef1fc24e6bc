"""The one comment of an issue: the verdict, the table, and the evidence folded away."""

import shlex

from bot.reading.report import Report
from bot.writing.history import history, untested
from bot.writing.markdown import block, folded, span, table
from bot.writing.verdict import verdict
from workers.messages import Cell, Findings

# With these, a comment stays well under GitHub's 65,536 characters.
SCRIPT_LENGTH = 20_000
EVIDENCE_LENGTH = 6_000
MOST_LINES = 20


def write_comment(report: Report, findings: Findings, source: str) -> str:
    """`source` is what `compile-triage triage` takes to find the issue again."""
    if findings.status == "ignored":
        return ""
    parts = ["  \n".join(verdict(report, findings))]
    if findings.baseline:
        parts += [
            _releases(report, findings),
            _workarounds(findings),
            folded("What went wrong", block(findings.evidence, EVIDENCE_LENGTH)) if findings.evidence else "",
            _script(report, findings),
            _environment(report, findings, findings.baseline, source),
        ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _releases(report: Report, findings: Findings) -> str:
    entries = history(findings)
    reported = (_reported_versions(report).get(findings.package or "") or "").partition("+")[0]
    versions = [entry.version + (" (reported)" if entry.version == reported else "") for entry in entries]
    notes: dict[str, list[str]] = {}
    for entry in entries:
        trial = entry.trials[0]
        if trial.outcome != "bad" and trial.reason:
            # What follows a colon is uv's or the sandbox's own text, with the runner's paths in it.
            notes.setdefault(trial.reason.partition(":")[0], []).append(entry.version)
    lines = [f"- {', '.join(listed)}: {span(reason)}" for reason, listed in notes.items()][:MOST_LINES]
    if findings.nightlies:
        nights = (f"{name.replace('_', ' ')} {version}" for name, version in findings.nightlies.items())
        lines.append(f"- Nightlies: {', '.join(nights)}")
    if skipped := untested(findings):
        lines.append(f"- Not tried: {', '.join(skipped)}")
    grid = table([findings.package or "", *versions], ["", *(entry.word for entry in entries)])
    return "\n\n".join([grid, "\n".join(lines)]).strip()


def _workarounds(findings: Findings) -> str:
    paragraphs = []
    for workaround in findings.workarounds:
        status = f"verified on {workaround.verified_on}" if workaround.verified else "untested"
        language = "shell" if workaround.code.startswith("pip ") else "python"
        title = workaround.title[:1].upper() + workaround.title[1:]
        paragraphs += [f"{title} ({status}):", block(workaround.code, 1000, language)]
    failed = [trial.override for trial in findings.trials if trial.override and trial.outcome == "bad"]
    tried = [str(override) for override in failed if not override.subsystem]
    if tried:
        paragraphs.append(f"It still fails with: {', '.join(map(span, tried[:MOST_LINES]))}.")
    return folded("Workarounds", *paragraphs) if paragraphs else ""


def _script(report: Report, findings: Findings) -> str:
    changes = [*findings.changes, *report.repairs]
    lines = [f"- {span(change)}" for change in changes[:MOST_LINES]]
    if len(changes) > MOST_LINES:
        lines.append(f"- and {len(changes) - MOST_LINES} more")
    variables = " ".join(f"{name}={value}" for name, value in report.variables.items())
    return folded(
        "The script as run" + (", and what was changed" if changes else ""),
        "\n".join(lines),
        f"With {span(variables, 1000)}:" if variables else "",
        block(findings.script or "", SCRIPT_LENGTH, "python"),
    )


def _environment(report: Report, findings: Findings, cell: Cell, source: str) -> str:
    theirs = {
        **_reported_versions(report),
        "Python": report.environment.python,
        "device": report.environment.gpu,
    }
    ours = {**dict(sorted(cell.packages.items())), "Python": cell.python, "device": cell.device}
    rows = [[name, span(theirs.get(name) or "", 80) or "not given", value] for name, value in ours.items()]
    rows.append(["system", span(report.environment.os or "", 80) or "not given", "Linux"])
    # Untried releases stay in the matrix: only neighbours in it make a boundary.
    spanned = {*(entry.version for entry in history(findings)), *untested(findings)}
    versions = cell.packages | {
        findings.package or "": ",".join(v for v in findings.releases if v in spanned)
    }
    command = ["compile-triage", "triage", source, "--device", cell.device, "--python", cell.python]
    command += [part for name, listed in versions.items() for part in ("--versions", f"{name}={listed}")]
    return folded(
        "Runner against reporter, and how to repeat this",
        table(["", "reporter", "runner"], *rows),
        block(shlex.join(command), 5000, "shell"),
    )


def _reported_versions(report: Report) -> dict[str, str | None]:
    return {**report.environment.packages, "torch": report.environment.torch}
