"""Words the verdict on a project's test, where it differs from the verdict on a standalone script."""

import shlex

from bot.writing.history import error_summary, releases_tried
from bot.writing.markdown import block, folded, span
from bot.writing.reasons import reason_text
from workers.schema.triage import Cell, Findings, ProjectTest

COMMAND_LENGTH, REPRODUCER_LENGTH = 3000, 6000


def command_of(test: ProjectTest) -> str:
    """Return the shell command that runs the test from the checkout's root, without compile-triage."""
    launch = test.launch
    if launch.pytest:
        words = ["pytest", *launch.pytest, *launch.options]
    else:
        words = launch.command or ["python", *launch.script]
    variables = {**test.project.variables, **launch.variables}
    return " ".join(
        [*(f"{name}={shlex.quote(value)}" for name, value in variables.items()), shlex.join(words)]
    )


def repeating_test_command(test: ProjectTest, cell: Cell, versions: dict[str, str]) -> str:
    """Return the `compile-triage triage` command that repeats the triage of this test."""
    project, launch = test.project, test.launch
    needs_whole_command = launch.pytest and (launch.options or launch.variables)
    without_variables = test.model_copy(update={"project": project.model_copy(update={"variables": {}})})
    command = ["compile-triage", "triage", command_of(without_variables) if needs_whole_command else test.id]
    command += ["--project", project.folder or ".", "--device", cell.device, "--python", cell.python]
    command += [word for name in project.extras for word in ("--extra", name)]
    command += [word for line in project.requirements for word in ("--with", line)]
    command += [word for name, value in project.variables.items() for word in ("--env", f"{name}={value}")]
    command += [word for name, listed in versions.items() for word in ("--versions", f"{name}={listed}")]
    where = f"# In a checkout of {project.commit}:\n" if project.commit else ""
    return where + shlex.join(command)


def passing_lines(findings: Findings) -> tuple[str, str]:
    """Return the headline and the second line for a test that passes."""
    passed = [entry.version for entry in releases_tried(findings, findings) if entry.word == "pass"]
    return f"**The test passes** on {findings.package} {', '.join(passed)}.", "Its own checks are the judge."


def lines_without_a_verdict(findings: Findings) -> tuple[str, str]:
    why = findings.why
    words = "it passes, but compiles nothing" if findings.status == "needs-repro" else reason_text(why)
    advice = f"Tried on {findings.baseline}." if findings.baseline else ""
    if why and why.code == "missing-package":
        words = f"the test imports {span(why.subject, 80)}, which is not among the project's requirements"
        advice += " Add it to them, or in a terminal name it with `--with` or `--extra`."
    return f"**No verdict**: {words}.", advice


def other_failure(findings: Findings) -> str:
    """Return a sentence if a test's error on the first bad release differs from the baseline's, or ''.

    This can happen because any failure of a test makes a release bad.
    """
    if not findings.test:
        return ""
    errors = {
        entry.version: run.error
        for entry in releases_tried(findings, findings)
        for trial in entry.trials[:1]
        if trial.outcome == "bad" and (run := trial.observation.compiled) and run.error
    }
    first, shown = errors.get(findings.first_bad or ""), errors.get(findings.baseline_release or "")
    if not (first and shown) or (first.type, first.user_line) == (shown.type, shown.user_line):
        return ""
    release = f"{findings.package} {findings.first_bad}"
    return f"On {release} the test fails in another way, with {error_summary(first)}."


def fold_for_test(test: ProjectTest, findings: Findings) -> str:
    commit = f" at {span(test.project.commit)}" if test.project.commit else ""
    paragraphs = [f"In the project's root{commit}:", block(command_of(test), COMMAND_LENGTH, "shell")]
    if findings.reproducer:
        paragraphs += [
            "This script runs it for `git bisect run`:",
            block(findings.reproducer, REPRODUCER_LENGTH, "python"),
        ]
    return folded("The test as run", *paragraphs)
