"""Assembles an issue's verdict comment: the headline, the tables of releases, and the folded evidence."""

import json
import re
import shlex

from packaging.version import Version

from bot.reading.report import Report
from bot.writing.advice import workaround_heading, workaround_status
from bot.writing.follow_ups import CODE_LENGTH, follow_up_paragraphs, minimal_script_fold, patch_folds
from bot.writing.history import (
    baseline_trials,
    error_summary,
    release_tables,
    releases_tried,
    reported_versions,
    untested,
    version_key,
)
from bot.writing.markdown import block, bullets, folded, paragraphs, span, table, with_variables
from bot.writing.project import fold_for_test, other_failure, repeating_test_command
from bot.writing.reasons import reason_text
from bot.writing.transitions import transition_lines
from bot.writing.upstream import draft_fold, upstream_draft
from bot.writing.verdict import diagnosis, verdict
from workers.schema.follow_up import FollowUpResult
from workers.schema.kinds import KINDS
from workers.schema.observation import CompileEvent
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Findings

# These limits keep a comment well under GitHub's 65,536 characters.
COMMENT_LENGTH = 58_000
SCRIPT_LENGTH = 20_000
EVIDENCE_LENGTH = 6_000
REPORT_LENGTH = 10_000  # of the report that the command to repeat a verdict carries
COMMAND_LENGTH = REPORT_LENGTH + 3000
MOST_LINES = 20
FAILING_STATUSES = ("reproduced", "known-failure", "not-a-compile-bug")
# torch adds this advice to every error. Following it only hides the failure, so the bot leaves it out.
SUPPRESS_ERRORS = re.compile(
    r"(?<!\n)\n*You can suppress this exception and fall back to eager.*\n.*\n.*suppress_errors.*"
)
TRY_OUTCOMES = {"good": "**passes**", "bad": "**still fails**"}


def write_comment(
    report: Report,
    findings: Findings,
    source: str,
    followed: FollowUpResult | None = None,
    public_name: str | None = None,
) -> str:
    """Return the whole verdict comment as Markdown, or '' if the issue is not about the compiler.

    `source` is the argument with which `compile-triage triage` finds the issue again. `followed` is what the
    follow-ups have found. `public_name` is the issue's `owner/repo#123`, or None unless it is public.
    """
    if findings.status == "ignored":
        return ""
    followed = followed or FollowUpResult()
    before_patches = [
        "  \n".join([*verdict(report, findings), *transition_lines(findings)]),
        *follow_up_paragraphs(followed, source),
        _later_failure(findings),
        other_failure(findings),
        diagnosis(findings),
        try_results(findings),
        release_tables(report, findings),
        _workarounds(findings),
    ]
    draft = upstream_draft(report, findings, followed, public_name)
    after_patches = [
        minimal_script_fold(findings, followed),
        draft_fold(draft, findings, is_public=bool(public_name)) if draft else "",
    ]
    if findings.baseline:
        # A minimal script and its test take their room from the full script.
        script_room = SCRIPT_LENGTH - 2 * CODE_LENGTH if followed.minimal else SCRIPT_LENGTH
        after_patches += [
            _evidence(findings),
            _events(findings),
            _script(report, findings, script_room),
            _environments(report, findings, findings.baseline, source),
        ]
    room = COMMENT_LENGTH - sum(map(len, before_patches + after_patches))
    return paragraphs(*before_patches, *patch_folds(followed, room), *after_patches) + "\n"


def _later_failure(findings: Findings) -> str:
    """Describe a second failure, which shows only on the releases that get past the reported call."""
    errors = [
        (trial.packages.get(findings.package or "", ""), run.error)
        for trial in findings.trials
        if trial.why == Reason("fails-later") and trial.form == findings.form and not trial.override
        if (run := trial.observation.compiled) and run.error
    ]
    if not errors:
        return ""
    _, last = errors[-1]
    releases = {release for release, error in errors if error.user_line == last.user_line}
    listed = ", ".join(sorted(releases, key=version_key))
    return (
        f"**A second failure**: where the reported call passes ({listed}), "
        f"the script stops later, at {span(last.user_code or '', 100)}, with {error_summary(last)}."
    )


def try_results(findings: Findings) -> str:
    """Return one bullet for each `/triage try`, which says whether the script passes with that change."""
    lines = []
    scripts = [answer.attempt.script for answer in findings.answers if answer.attempt.script]
    for answer in findings.answers:
        script, changes = answer.attempt.script, [span(str(answer.attempt.override or ""))]
        if script and len(scripts) > 1:
            changes.insert(0, f"changed script {scripts.index(script) + 1}")
        elif script:
            changes.insert(0, "the changed script")
        if answer.outcome in TRY_OUTCOMES:
            result = f"{TRY_OUTCOMES[answer.outcome]} on {findings.baseline}"
        else:
            result = f"gives no answer: {reason_text(answer.why)}"
        lines.append(f"- With {' and '.join(filter(None, changes))} it {result}.")
    return "\n".join(lines)


def _workarounds(findings: Findings) -> str:
    parts = []
    for workaround in findings.workarounds:
        language = "shell" if workaround.changes_release else "python"
        code, diff = block(workaround.code, 1000, language), block(workaround.diff or "", 1000, "diff")
        parts.append(f"{workaround_heading(workaround)} ({workaround_status(workaround)}):")
        if workaround.diff and findings.status == "known-failure":
            parts += [code, "As it was tried on the template:", diff]
        else:
            parts.append(diff if workaround.diff else code)
    failed = [trial.override for trial in findings.trials if trial.override and trial.outcome == "bad"]
    if tried := list(dict.fromkeys(str(override) for override in failed if not override.subsystem)):
        parts.append(f"It still fails with: {', '.join(map(span, tried[:MOST_LINES]))}.")
    return folded("Workarounds", *parts) if parts else ""


def _evidence(findings: Findings) -> str:
    if not findings.evidence:
        return ""
    title = "What went wrong" if findings.status in FAILING_STATUSES else "What was seen"
    return folded(title, evidence_block(findings))


def evidence_block(findings: Findings) -> str:
    """Return the failure's traceback or description as a code block, without torch's hint to suppress it."""
    return block(SUPPRESS_ERRORS.sub("", findings.evidence or ""), EVIDENCE_LENGTH)


def _events(findings: Findings) -> str:
    run = next((trial.observation.compiled for trial in baseline_trials(findings)), None)
    if not (run and run.events):
        return ""
    lines = [_event_line(event) for event in run.events]
    rest = "more, which the issue's page and the JSON list"
    return folded("Graph breaks and recompiles", bullets(lines, MOST_LINES, rest))


def _event_line(event: CompileEvent) -> str:
    if event.place:
        where = f" at {span(event.place.code, 100)}"
    else:
        where = f" at line {event.line}" if event.line else ""
    reason = (event.advice and event.advice.explanation) or event.reason
    return f"{KINDS[event.kind].title}{where}: {span(reason, 300)}"


def _script(report: Report, findings: Findings, room: int) -> str:
    """Return the folded section with our changes and the reproducer, or the script if that exceeds `room`."""
    if findings.test:
        return fold_for_test(findings.test, findings)
    script = block(findings.script or "", room, "python")
    if findings.status == "known-failure":
        return folded("The template as run", *map(span, findings.changes), script)
    changes = bullets([span(change) for change in [*findings.changes, *report.repairs]], MOST_LINES)
    if findings.reproducer and len(findings.reproducer) <= room:
        title = "The reproducer, and what was changed in the script" if changes else "The reproducer"
        return folded(title, changes, _how_to_run(findings), block(findings.reproducer, room, "python"))
    title = "The script as run, and what was changed" if changes else "The script as run"
    return folded(title, changes, with_variables(report.variables), script)


def _how_to_run(findings: Findings) -> str:
    cell = findings.baseline
    assert cell
    launcher = "PYTHONPATH=path/to/compile-triage " if findings.models else ""
    pins = [*(f"{name}=={version}" for name, version in cell.packages.items()), *cell.companions]
    return (
        f"Save it as `repro.py`. With {span(' '.join(pins), 400)}, `{launcher}python repro.py` exits 1. "
        "It exits 0 where the bug is absent, so you can use it with `git bisect run`."
    )


def _environments(report: Report, findings: Findings, cell: Cell, source: str) -> str:
    """Return the folded table of the reporter's and the runner's environments.

    If there is no reproducer, add the command that repeats the triage.
    """
    given = report.environment
    reporter = {**reported_versions(report), "Python": given.python, "device": given.gpu, "system": given.os}
    runner = dict(sorted(cell.packages.items()), Python=cell.python, device=cell.device, system="Linux")
    if findings.gpu:
        runner["device"] += f", {span(findings.gpu, 80)}"
    rows = [[name, span(reporter.get(name) or "", 80) or "not given", runner[name]] for name in runner]
    environments = table(["", "reporter", "runner"], *rows)
    if findings.reproducer:
        return folded("The two environments", environments)
    command = block(repeating_command(report, findings, cell, source), COMMAND_LENGTH, "shell")
    return folded("The two environments, and how to repeat this", environments, command)


def repeating_command(report: Report, findings: Findings, cell: Cell, source: str) -> str:
    """Return the shell command that repeats this triage.

    It carries the report on standard input if that fits, as the issue may be private or get edited.
    """
    if findings.test:
        return repeating_test_command(findings.test, cell, _versions_to_repeat(findings, cell))
    fields = report.model_dump(mode="json", exclude={"issue_text"}, exclude_defaults=True)
    saved = json.dumps({"report": fields}).replace("`", r"\u0060")
    fits = len(saved) <= REPORT_LENGTH
    command = ["compile-triage", "triage", "-" if fits else source]
    command += ["--device", cell.device, "--python", cell.python, "--comment"]
    if findings.interpreter:
        command += ["--interpreter", findings.interpreter]
    for name, listed in _versions_to_repeat(findings, cell).items():
        command += ["--versions", f"{name}={listed}"]
    line = _time_limit_setting(findings) + shlex.join(command)
    if fits:
        return f"{line} <<'EOF'\n{saved}\nEOF"
    return f"# The script is too long to go with this command, which reads the issue as it is now.\n{line}"


def _time_limit_setting(findings: Findings) -> str:
    """Return the shell assignment of the time limit that a baseline trial hit, or '' if none did."""
    runs = [trial.observation.compiled for trial in baseline_trials(findings)]
    limit = next((run.limit for run in runs if run and run.limit), None)
    return f"COMPILE_TRIAGE_TRIAL_SECONDS={limit:.0f} " if limit else ""


def _versions_to_repeat(findings: Findings, cell: Cell) -> dict[str, str]:
    """Return the value of `--versions` for each package that needs one to repeat the search."""
    versions = {name: [version] for name, version in cell.packages.items()}
    for history in [findings, *findings.others]:
        # Keep the skipped releases too, because only neighbours in the matrix count as a boundary.
        spanned = {
            *(entry.version for entry in releases_tried(history, findings)),
            *untested(history, findings),
        }
        versions[history.package or ""] = [release for release in history.releases if release in spanned]
    indexed = {name: list(filter(_is_in_index, listed)) for name, listed in versions.items()}
    if findings.interpreter and not indexed["torch"]:  # the interpreter brings its own libraries too
        return {}
    # Don't pin a library that the search had to change along with another package.
    moved = {
        name
        for history in [findings, *findings.others]
        for searched in history.cells
        for name, version in searched.packages.items()
        if name != history.package and version != cell.packages[name]
    }
    return {name: ",".join(listed) for name, listed in indexed.items() if listed and name not in moved}


def _is_in_index(release: str) -> bool:
    # No index lists a local build, and the reporter's nightly joins the matrix without being named.
    return not (Version(release).local or Version(release).is_devrelease)
