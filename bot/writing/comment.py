"""The one comment of an issue: the verdict, the table, and the evidence folded away.

The command that repeats a verdict. It carries the report, as the issue may be private or edited since.
"""

import json
import re
import shlex

from packaging.version import Version

from bot.reading.report import Report
from bot.writing.advice import workaround_heading, workaround_status
from bot.writing.follow_ups import CODE_LENGTH, follow_up_paragraphs, minimal_folds, patch_folds
from bot.writing.history import (
    entries_of,
    gist,
    in_order,
    release_tables,
    reported_versions,
    trials_in,
    untested,
)
from bot.writing.markdown import block, folded, span, table
from bot.writing.project import fold_for_test, other_failure, repeating_test_command
from bot.writing.reasons import reason_text
from bot.writing.releases import transition_lines
from bot.writing.upstream import draft_fold, upstream_draft
from bot.writing.verdict import diagnosis, verdict
from workers.schema.follow_up import FollowUpResult
from workers.schema.kinds import KINDS
from workers.schema.observation import CompileEvent
from workers.schema.reasons import Reason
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


# With these, a comment stays well under GitHub's 65,536 characters.
COMMENT_LENGTH = 58_000
SCRIPT_LENGTH = 20_000
EVIDENCE_LENGTH = 6_000
MOST_LINES = 20
FAILURES = ("reproduced", "known-failure", "not-a-compile-bug")
# torch adds this to every error. It hides the failure, so the bot doesn't pass it on.
SUPPRESS_ERRORS = re.compile(
    r"(?<!\n)\n*You can suppress this exception and fall back to eager.*\n.*\n.*suppress_errors.*"
)
ANSWERS = {"good": "**passes**", "bad": "**still fails**"}


def write_comment(
    report: Report,
    findings: Findings,
    source: str,
    followed: FollowUpResult | None = None,
    public_name: str | None = None,
) -> str:
    """`source` is what `compile-triage triage` takes to find the issue again.

    `public_name` is its `owner/repo#123`, if anyone may read it.
    """
    if findings.status == "ignored":
        return ""
    followed = followed or FollowUpResult()
    parts = [
        "  \n".join([*verdict(report, findings), *transition_lines(findings)]),
        *follow_up_paragraphs(followed, source),
        _later_failure(findings),
        other_failure(findings),
        diagnosis(findings),
        answers(findings),
    ]
    parts += release_tables(report, findings, findings.baseline) if findings.baseline else []
    draft = upstream_draft(report, findings, followed, public_name)
    parts.append(_workarounds(findings))
    before_patches = len(parts)
    parts += [
        *minimal_folds(findings, followed),
        draft_fold(draft, findings, is_public=bool(public_name)) if draft else "",
    ]
    if findings.baseline:
        parts += [
            folded(
                "What went wrong" if findings.status in FAILURES else "What was seen",
                block(SUPPRESS_ERRORS.sub("", findings.evidence), EVIDENCE_LENGTH),
            )
            if findings.evidence
            else "",
            _events(findings, findings.baseline),
            _script(report, findings, SCRIPT_LENGTH - 2 * CODE_LENGTH * bool(followed.minimal)),
            _environment(report, findings, findings.baseline, source),
        ]
    parts[before_patches:before_patches] = patch_folds(followed, COMMENT_LENGTH - sum(map(len, parts)))
    return "\n\n".join(filter(None, parts)) + "\n"


def _later_failure(findings: Findings) -> str:
    """Tell of a second failure, which shows in the releases that get past the reported call."""
    later = [
        trial
        for trial in findings.trials
        if trial.why == Reason("fails-later") and trial.form == findings.form
    ]
    errors = [
        (trial, run.error)
        for trial in later
        if not trial.override and (run := trial.observation.compiled) and run.error
    ]
    if not errors:
        return ""
    error = errors[-1][1]
    releases = {
        trial.packages.get(findings.package or "", "")
        for trial, each in errors
        if each.user_line == error.user_line
    }
    listed = ", ".join(sorted(releases, key=in_order))
    return (
        f"**A second failure**: where the reported call passes ({listed}), "
        f"the script stops later, at {span(error.user_code or '', 100)}, with {gist(error)}."
    )


def answers(findings: Findings) -> str:
    lines = []
    scripts = [answer.attempt.script for answer in findings.answers if answer.attempt.script]
    for answer in findings.answers:
        script = answer.attempt.script
        named = (
            f"changed script {scripts.index(script) + 1}" if script and scripts[1:] else "the changed script"
        )
        changes = [
            named if script else "",
            span(str(answer.attempt.override or "")),
        ]
        result = ANSWERS.get(answer.outcome) or f"gives no answer: {reason_text(answer.why)}"
        where = f" on {findings.baseline}" if answer.outcome in ANSWERS else ""
        lines.append(f"- With {' and '.join(filter(None, changes))} it {result}{where}.")
    return "\n".join(lines)


def _workarounds(findings: Findings) -> str:
    paragraphs = []
    for workaround in findings.workarounds:
        language = "shell" if workaround.changes_release else "python"
        code, diff = block(workaround.code, 1000, language), block(workaround.diff or "", 1000, "diff")
        paragraphs.append(f"{workaround_heading(workaround)} ({workaround_status(workaround)}):")
        if workaround.diff and findings.status == "known-failure":
            paragraphs += [code, "As it was tried on the template:", diff]
        else:
            paragraphs.append(diff if workaround.diff else code)
    failed = [trial.override for trial in findings.trials if trial.override and trial.outcome == "bad"]
    tried = list(dict.fromkeys(str(override) for override in failed if not override.subsystem))
    if tried:
        paragraphs.append(f"It still fails with: {', '.join(map(span, tried[:MOST_LINES]))}.")
    return folded("Workarounds", *paragraphs) if paragraphs else ""


def _events(findings: Findings, baseline: Cell) -> str:
    runs = [trial.observation.compiled for trial in trials_in(baseline, findings)]
    events = runs[0].events if runs and runs[0] else []
    lines = [_event_line(event) for event in events[:MOST_LINES]]
    if len(events) > MOST_LINES:
        lines.append(f"- and {len(events) - MOST_LINES} more, which the issue's page and the JSON list")
    return folded("Graph breaks and recompiles", "\n".join(lines)) if lines else ""


def _event_line(event: CompileEvent) -> str:
    where = f" at line {event.line}" if event.line else ""
    where = f" at {span(event.place.code, 100)}" if event.place else where
    reason = (event.advice and event.advice.explanation) or event.reason
    return f"- {KINDS[event.kind].title}{where}: {span(reason, 300)}"


def _script(report: Report, findings: Findings, room: int) -> str:
    if findings.test:
        return fold_for_test(findings.test, findings)
    if findings.status == "known-failure":
        return folded(
            "The template as run",
            *map(span, findings.changes),
            block(findings.script or "", room, "python"),
        )
    changes = [*findings.changes, *report.repairs]
    lines = [f"- {span(change)}" for change in changes[:MOST_LINES]]
    if len(changes) > MOST_LINES:
        lines.append(f"- and {len(changes) - MOST_LINES} more")
    if findings.reproducer and len(findings.reproducer) <= room:
        return folded(
            "The reproducer" + (", and what was changed in the script" if changes else ""),
            "\n".join(lines),
            _how_to_run(findings),
            block(findings.reproducer, room, "python"),
        )
    variables = " ".join(f"{name}={value}" for name, value in report.variables.items())
    return folded(
        "The script as run" + (", and what was changed" if changes else ""),
        "\n".join(lines),
        f"With {span(variables, 1000)}:" if variables else "",
        block(findings.script or "", room, "python"),
    )


def _how_to_run(findings: Findings) -> str:
    launcher = "PYTHONPATH=path/to/compile-triage " if findings.models else ""
    cell = findings.baseline
    pins = (
        [*(f"{name}=={version}" for name, version in cell.packages.items()), *cell.companions] if cell else []
    )
    return (
        f"Save it as `repro.py`. With {span(' '.join(pins), 400)}, `{launcher}python repro.py` exits 1. "
        "It exits 0 where this does not happen, so `git bisect run` takes it."
    )


def _environment(report: Report, findings: Findings, cell: Cell, source: str) -> str:
    theirs = {
        **reported_versions(report),
        "Python": report.environment.python,
        "device": report.environment.gpu,
    }
    ours = {**dict(sorted(cell.packages.items())), "Python": cell.python, "device": cell.device}
    if findings.gpu:
        ours["device"] += f", {span(findings.gpu, 80)}"
    rows = [[name, span(theirs.get(name) or "", 80) or "not given", value] for name, value in ours.items()]
    rows.append(["system", span(report.environment.os or "", 80) or "not given", "Linux"])
    environments = table(["", "reporter", "runner"], *rows)
    if findings.reproducer:
        return folded("The two environments", environments)
    return folded(
        "The two environments, and how to repeat this",
        environments,
        block(repeating_command(report, findings, cell, source), COMMAND_LENGTH, "shell"),
    )
