"""compile-triage triage

The flags that `triage` and `scrub` share.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from bot.writing.labels import PROFILES, ProfileName
from workers.errors import UnusableInputError

if TYPE_CHECKING:
    from workers.schema.follow_up import Step


def _after(meaning: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=meaning, metavar=metavar, rich_help_panel="After the verdict")


def _of_project(meaning: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=meaning, metavar=metavar, rich_help_panel="A project's tests")


ExitCode = Annotated[
    bool, _of_project("Exit with status 3 if a test does not pass on the newest release.", "--exit-code")
]
JUnit = Annotated[
    Path | None,
    _of_project(
        "Also write the result as JUnit XML.", "--junit", "--junit-xml", "--junitxml", metavar="FILE"
    ),
]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Default: cpu.")]
Python = Annotated[
    str | None,
    typer.Option(
        metavar="3.X", help="Default: the reporter's, unless another supports more of the releases."
    ),
]
Versions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PACKAGE=V,V", help="Limit a package to these releases; one pins it. May be repeated."
    ),
]
Labels = Annotated[ProfileName | None, typer.Option(help="Whose names the labels have. Default: neutral.")]
Interpreter = Annotated[
    str | None, typer.Option(metavar="PYTHON", help="Try this Python's own torch, beside any --versions.")
]
Project = Annotated[str | None, _of_project("The checkout in which SOURCE is a test.", metavar="DIR")]
Extras = Annotated[
    list[str] | None,
    _of_project(
        "An extra, dependency group or requirements file to install. May be repeated.",
        "--extra",
        metavar="NAME",
    ),
]
Requirements = Annotated[
    list[str] | None,
    _of_project("A further package to install. May be repeated.", "--with", metavar="REQUIREMENT"),
]
Variables = Annotated[
    list[str] | None, _of_project("A variable for the tests. May be repeated.", "--env", metavar="NAME=VALUE")
]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(help="With --project: more tests, or after -- a script's or pytest's arguments."),
]
Repository = Annotated[
    list[str] | None,
    _after(
        "A package's git repository. Without --try it implies --commit, or for torch --suspects.",
        metavar="PACKAGE=URL",
    ),
]
Cause = Annotated[
    bool, _after("Find the functions whose change broke it or fixed it, and give a patch.", "--cause")
]
Commit = Annotated[bool, _after("Find the commits that broke it and fixed it.", "--commit")]
Suspects = Annotated[
    bool, _after("Test the commits of torch that change the cause, and list the rest.", "--suspects")
]
PullRequests = Annotated[
    list[str] | None,
    _after("Run the script on a pull request's head and base. Up to five.", "--try", metavar="NUMBER"),
]
Minimise = Annotated[bool, _after("Shrink the script, and offer it as a test.", "--minimise", "--minimize")]
Duplicates = Annotated[bool, _after("Look for the same bug in the App's database.", "--duplicates")]
DuplicatesIn = Annotated[Path | None, _after("Look for it among saved outputs of --json.", metavar="FOLDER")]
Upstream = Annotated[bool, _after("Draft a report for PyTorch's tracker.", "--upstream")]


def steps_in(
    repositories: Collection[str], pull_requests: Sequence[str] | None, **flags: object
) -> list["Step"]:
    """`flags` are by the names of their steps."""
    from workers.schema.follow_up import Step

    implied = set() if pull_requests else set(repositories)
    flags["suspects"] = flags["suspects"] or "torch" in implied
    flags["commit"] = flags["commit"] or implied - {"torch"}
    return [step for step in get_args(Step) if flags[step]]


def refuse_given(flags: Mapping[str, object], why: str) -> None:
    """`flags` are the values by name."""
    if given := [name for name, value in flags.items() if value]:
        raise UnusableInputError(f"{given[0]} {why}")


def triage(
    source: Annotated[
        str,
        typer.Argument(
            help="A file, - for standard input, an issue's URL or owner/repo#123. With --project: a test."
        ),
    ],
    arguments: Arguments = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    as_comment: Annotated[bool, typer.Option("--comment", help="Print the comment, as Markdown.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the issue's page, as a single file.")
    ] = None,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write the TORCH_TRACE log and tlparse's report, zipped."),
    ] = None,
    reproducer: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Also write the reproducer: a script that exits 1 while the bug is there."
        ),
    ] = None,
    script: Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="Run this script in place of the issue's, against its quoted error."
        ),
    ] = None,
    project: Project = None,
    extras: Extras = None,
    requirements: Requirements = None,
    variables: Variables = None,
    device: Device = None,
    python: Python = None,
    versions: Versions = None,
    labels: Labels = None,
    interpreter: Interpreter = None,
    no_sandbox: Annotated[
        bool, typer.Option("--no-sandbox", help="Run a local file that you trust with no protection at all.")
    ] = False,
    repository: Repository = None,
    cause: Cause = False,
    commit: Commit = False,
    suspects: Suspects = False,
    pull_requests: PullRequests = None,
    minimise: Minimise = False,
    duplicates: Duplicates = False,
    duplicates_in: DuplicatesIn = None,
    upstream: Upstream = False,
) -> None:
    """Investigate an issue on this machine. Posts nothing."""
    from bot.cli import project as in_project
    from bot.cli.triage_io import (
        EarlierVerdicts,
        Output,
        check_place,
        pull_requests_in,
        repositories_in,
        showing_progress,
    )
    from bot.jobs import default_matrix, plan
    from bot.reading.reader import read_issue
    from bot.reading.report import Issue
    from bot.settings import LabelSettings
    from bot.sources import load_issue, load_script
    from bot.writing.backlog import REPORT
    from workers.environments.interpreters import inspect_interpreter
    from workers.execution.runner import Runner
    from workers.follow_ups.steps import skip_reason, unanswered
    from workers.schema.follow_up import FollowUp, FollowUpRequest, FollowUpResult
    from workers.schema.triage import Findings
    from workers.settings import RunnerSettings

    test = in_project.named_test(source, arguments, project, extras, requirements, variables)
    if test:
        refuse_given({"--no-sandbox": no_sandbox, "--script": script}, "can't go with --project")
    if no_sandbox and not Path(source).is_file():
        raise UnusableInputError(f"--no-sandbox is for a local file alone, and {source} is none")
    # A cut could turn a script that was trusted into one that does harm.
    if no_sandbox and (pull_requests or repository or cause or commit or suspects or minimise or upstream):
        raise UnusableInputError(
            "commits, patches and cut scripts run in the sandbox only: leave out --no-sandbox"
        )
    check_place("--html", html, source)
    check_place("--trace", trace, source)
    check_place("--reproducer", reproducer, source)
    matrix = default_matrix(device, python, versions or ())
    repositories = repositories_in(repository or ())
    archive = EarlierVerdicts(duplicates_in, use_database=duplicates)
    profile = PROFILES[labels or LabelSettings.load().labels]
    issue = Issue(title=source, report=REPORT) if project else load_issue(source)
    requested = FollowUpRequest(
        asked=steps_in(
            repositories,
            pull_requests,
            duplicates=duplicates or duplicates_in,
            cause=cause,
            suspects=suspects,
            commit=commit,
            minimise=minimise,
            upstream=upstream,
        ),
        pull_requests=pull_requests_in(pull_requests or (), issue.name),
    )
    report = read_issue(issue)
    if script:
        report = report.model_copy(update={"given_script": load_script(script)})
    output = Output(
        issue,
        source,
        report,
        profile,
        "json" if as_json else "comment" if as_comment else "table",
        html,
        trace,
        reproducer,
    )
    job = in_project.job_for(test, matrix) if test else plan(report, matrix)
    if isinstance(job, Findings):
        output.verdict(job, is_last=not requested)
        output.finish(job, unanswered(requested, FollowUpResult(), skip_reason(job) or ""))
        return

    if no_sandbox:
        job = job.without_unseen_scripts()
    own = inspect_interpreter(interpreter) if interpreter else None
    settings, followed = RunnerSettings.load(), FollowUpResult()
    with closing(
        Runner(
            settings,
            own=own,
            confined=not no_sandbox,
            repositories=repositories,
            keeps_traces=bool(trace),
            parks=not project,
        )
    ) as runner:
        job = in_project.completed(job, runner) if project else job
        with showing_progress() as show:
            findings = runner.investigate(job, show)
        in_project.refuse_what_cannot_run(findings)
        output.verdict(findings, is_last=not requested)
        try:
            if requested:
                requested = requested.model_copy(
                    update={"relatives": archive.relatives(findings, issue.name)}
                )
                with showing_progress() as show:
                    followed = runner.follow_up(FollowUp(wishes=requested, verdict=findings), job, show)
        finally:  # whatever becomes of a follow-up, the verdict is not lost
            output.finish(findings, followed)
