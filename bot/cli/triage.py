"""The command `triage`, and the flags that it shares with `scrub`."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from bot.writing.labels import PROFILES, ProfileName
from workers.errors import UnusableInputError

if TYPE_CHECKING:
    from workers.schema.follow_up import Step


def _follow_up_option(meaning: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=meaning, metavar=metavar, rich_help_panel="After the verdict")


def _project_option(meaning: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=meaning, metavar=metavar, rich_help_panel="A project's tests")


ExitCode = Annotated[
    bool, _project_option("Exit with status 3 if a test does not pass on the newest release.", "--exit-code")
]
JUnit = Annotated[
    Path | None,
    _project_option(
        "Also write the result as JUnit XML.", "--junit", "--junit-xml", "--junitxml", metavar="FILE"
    ),
]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Default: cpu.")]
Python = Annotated[
    str | None,
    typer.Option(
        metavar="3.X", help="Default: the reporter's Python, unless another supports more releases."
    ),
]
Versions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PACKAGE=V,V", help="Limit a package to these releases; one pins it. May be repeated."
    ),
]
Labels = Annotated[
    ProfileName | None, typer.Option(help="Which set of label names to use. Default: neutral.")
]
Interpreter = Annotated[
    str | None,
    typer.Option(metavar="PYTHON", help="Try the torch installed in this Python, and any --versions."),
]
Project = Annotated[str | None, _project_option("The checkout in which SOURCE is a test.", metavar="DIR")]
Extras = Annotated[
    list[str] | None,
    _project_option(
        "An extra, dependency group or requirements file to install. May be repeated.",
        "--extra",
        metavar="NAME",
    ),
]
Requirements = Annotated[
    list[str] | None,
    _project_option("Another package to install. May be repeated.", "--with", metavar="REQUIREMENT"),
]
Variables = Annotated[
    list[str] | None,
    _project_option("An environment variable for the tests. May be repeated.", "--env", metavar="NAME=VALUE"),
]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(help="With --project: more tests, or after -- a script's or pytest's arguments."),
]
Repository = Annotated[
    list[str] | None,
    _follow_up_option(
        "A package's git repository. Without --try it implies --commit, or for torch --suspects.",
        metavar="PACKAGE=URL",
    ),
]
Cause = Annotated[
    bool,
    _follow_up_option("Find the functions whose change broke it or fixed it, and give a patch.", "--cause"),
]
Commit = Annotated[bool, _follow_up_option("Find the commits that broke it and fixed it.", "--commit")]
Suspects = Annotated[
    bool,
    _follow_up_option(
        "Test the torch commits that touch the functions at fault, and list other suspects.", "--suspects"
    ),
]
PullRequests = Annotated[
    list[str] | None,
    _follow_up_option(
        "Run the script on a pull request's head and base. Up to five.", "--try", metavar="NUMBER"
    ),
]
Minimise = Annotated[
    bool, _follow_up_option("Shrink the script, and offer it as a test.", "--minimise", "--minimize")
]
Duplicates = Annotated[
    bool, _follow_up_option("Look for the same bug in the App's database.", "--duplicates")
]
DuplicatesIn = Annotated[
    Path | None, _follow_up_option("Look for the same bug in saved outputs of --json.", metavar="FOLDER")
]
Upstream = Annotated[bool, _follow_up_option("Draft a report for PyTorch's tracker.", "--upstream")]


def requested_steps(
    repositories: Collection[str], pull_requests: Sequence[str] | None, **flags: object
) -> list["Step"]:
    """Return the follow-up steps to run. `flags` maps each step's name to its flag's value.

    Without `--try`, `--repository` implies `suspects` for torch and `commit` for any other package.
    """
    from workers.schema.follow_up import Step

    implied = set() if pull_requests else set(repositories)
    flags["suspects"] = flags["suspects"] or "torch" in implied
    flags["commit"] = flags["commit"] or implied - {"torch"}
    return [step for step in get_args(Step) if flags[step]]


def refuse_given(flags: Mapping[str, object], why: str) -> None:
    """Raise UnusableInputError if any of the flags has a value. The message is its name followed by `why`."""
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
            metavar="FILE", help="Run this script instead of the issue's, and look for the issue's error."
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
        check_output_path,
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
        raise UnusableInputError(f"--no-sandbox is for a local file alone, and {source} is not one")
    # These steps run code that the user has not read: even a shortened script could do harm.
    if no_sandbox and (pull_requests or repository or cause or commit or suspects or minimise or upstream):
        raise UnusableInputError(
            "commits, patches and minimised scripts run in the sandbox only: leave out --no-sandbox"
        )
    check_output_path("--html", html, source)
    check_output_path("--trace", trace, source)
    check_output_path("--reproducer", reproducer, source)
    matrix = default_matrix(device, python, versions or ())
    repositories = repositories_in(repository or ())
    earlier_verdicts = EarlierVerdicts(duplicates_in, use_database=duplicates)
    profile = PROFILES[labels or LabelSettings.load().labels]
    issue = Issue(title=source, report=REPORT) if project else load_issue(source)
    requested = FollowUpRequest(
        asked=requested_steps(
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
    output = Output(issue, source, report, profile, as_json, as_comment, html, trace, reproducer)
    job = in_project.job_for(test, matrix) if test else plan(report, matrix)
    if isinstance(job, Findings):
        output.print_verdict(job, is_last=not requested)
        output.finish(job, unanswered(requested, FollowUpResult(), skip_reason(job) or ""))
        return

    if no_sandbox:
        job = job.without_unseen_scripts()
    own = inspect_interpreter(interpreter) if interpreter else None
    followed = FollowUpResult()
    runner = Runner(
        RunnerSettings.load(),
        own=own,
        confined=not no_sandbox,
        repositories=repositories,
        keeps_traces=bool(trace),
        parks=not project,
    )
    with closing(runner):
        job = in_project.register_checkout(job, runner) if project else job
        with showing_progress() as show:
            findings = runner.investigate(job, show)
        in_project.refuse_what_cannot_run(findings)
        output.print_verdict(findings, is_last=not requested)
        try:
            if requested:
                relatives = earlier_verdicts.relatives(findings, issue.name)
                requested = requested.model_copy(update={"relatives": relatives})
                with showing_progress() as show:
                    followed = runner.follow_up(FollowUp(request=requested, verdict=findings), job, show)
        finally:  # write the verdict even if a follow-up fails
            output.finish(findings, followed)
