"""compile-triage triage"""

import json
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from bot.writing.labels import PROFILES, ProfileName, labels_for
from workers.errors import UnusableInputError


def triage(
    source: Annotated[
        str, typer.Argument(help="A file, - for standard input, an issue's URL or owner/repo#123.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    as_comment: Annotated[bool, typer.Option("--comment", help="Print the comment, as Markdown.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the issue's page, as a single file.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Default: cpu.")] = None,
    python: Annotated[
        str | None,
        typer.Option(metavar="3.X", help="Default: the reporter's, or one that runs more releases."),
    ] = None,
    versions: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PACKAGE=V,V", help="Limit a package to these releases; one pins it. May be repeated."
        ),
    ] = None,
    labels: Annotated[
        ProfileName | None, typer.Option(help="Whose names the labels have. Default: neutral.")
    ] = None,
    interpreter: Annotated[
        str | None, typer.Option(metavar="PYTHON", help="Try this Python's own torch, beside any --versions.")
    ] = None,
    no_sandbox: Annotated[
        bool, typer.Option("--no-sandbox", help="Run a local file that you trust with no protection at all.")
    ] = False,
) -> None:
    """Investigate an issue on this machine. Posts nothing."""
    from rich.console import Console

    from bot.cli.page import check_place, write_page
    from bot.cli.progress import showing_progress
    from bot.jobs import default_matrix, plan
    from bot.reading.reader import read_issue
    from bot.settings import LabelSettings
    from bot.sources import load_issue
    from bot.writing.account import account_of
    from bot.writing.comment import write_comment
    from bot.writing.terminal import summary
    from workers.environments.own_build import inspect_interpreter
    from workers.messages import Job
    from workers.runner import Runner
    from workers.settings import RunnerSettings

    if no_sandbox and not Path(source).is_file():
        raise UnusableInputError(f"--no-sandbox is for a local file alone, and {source} is none")
    if html:
        check_place(html, source)
    matrix = default_matrix(device, python, versions or ())
    profile = PROFILES[labels or LabelSettings.load().labels]
    issue = load_issue(source)
    report = read_issue(issue)
    findings = plan(report, matrix)
    if isinstance(findings, Job):
        own = inspect_interpreter(interpreter) if interpreter else None
        runner = Runner(RunnerSettings.load(), own=own, confined=not no_sandbox)
        with closing(runner), showing_progress() as show:
            findings = runner.investigate(findings, show)
    comment = write_comment(report, findings, source)
    if as_json:
        result = {
            **findings.model_dump(mode="json"),
            "labels": labels_for(report, findings, profile),
            "comment": comment,
        }
        print(json.dumps(result, indent=2))
    elif as_comment:
        print(comment, end="")
    else:
        Console().print(summary(report, findings, labels_for(report, findings, profile)))
    if html:
        write_page(
            html, account_of(issue.title, source, report, findings, labels_for(report, findings, profile))
        )
