"""The command `scrub` and its flags. `scrubbing` and `project` do the work."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, Literal

import typer

from bot.cli import triage
from workers.errors import UnusableInputError


def scrub(
    source: Annotated[
        str, typer.Argument(help="owner/repo, a repository's URL, or a .jsonl file. With --project: tests.")
    ],
    arguments: triage.Arguments = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only issues with this label. May be repeated.")
    ] = None,
    state: Annotated[
        Literal["open", "closed", "all"] | None,
        typer.Option(help="Default: open for a repository, all for a file."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Only N issues: the newest, or the first in a file.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Don't resume: run everything again.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each issue.")] = False,
    as_comment: Annotated[bool, typer.Option("--comment", help="Print each comment, as Markdown.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the result as one HTML page.")
    ] = None,
    project: triage.Project = None,
    extras: triage.Extras = None,
    requirements: triage.Requirements = None,
    variables: triage.Variables = None,
    exit_code: triage.ExitCode = False,
    junit: triage.JUnit = None,
    device: triage.Device = None,
    python: triage.Python = None,
    versions: triage.Versions = None,
    labels: triage.Labels = None,
    interpreter: triage.Interpreter = None,
    repository: triage.Repository = None,
    cause: triage.Cause = False,
    commit: triage.Commit = False,
    suspects: triage.Suspects = False,
    pull_requests: triage.PullRequests = None,
    minimise: triage.Minimise = False,
    duplicates: triage.Duplicates = False,
    duplicates_in: triage.DuplicatesIn = None,
    upstream: triage.Upstream = False,
) -> None:
    """Triage a whole backlog, or a project's tests, on this machine. Posts nothing."""
    from bot.cli import project as in_project
    from bot.cli import scrubbing
    from bot.cli.triage_io import EarlierVerdicts, check_output_path, pull_requests_in, repositories_in
    from bot.jobs import default_matrix
    from bot.settings import LabelSettings
    from bot.writing.backlog import BacklogEntry
    from bot.writing.labels import PROFILES
    from workers.environments.interpreters import inspect_interpreter
    from workers.execution.runner import Runner
    from workers.link import LinkSettings
    from workers.schema.follow_up import FollowUpRequest
    from workers.settings import RunnerSettings

    check_output_path("--html", html, source)
    matrix, repositories = default_matrix(device, python, versions or ()), repositories_in(repository or ())
    earlier_verdicts = EarlierVerdicts(duplicates_in, use_database=duplicates)
    profile = PROFILES[labels or LabelSettings.load().labels]
    pull_requests_in(pull_requests or (), None)  # only to report a mistake before the long work starts
    asked = triage.requested_steps(
        repositories,
        pull_requests,
        duplicates=duplicates or duplicates_in,
        cause=cause,
        suspects=suspects,
        commit=commit,
        minimise=minimise,
        upstream=upstream,
    )

    if test := in_project.named_test(source, arguments, project, extras, requirements, variables):
        for_issues = {
            "--label": label,
            "--state": state,
            "--limit": limit,
            "--html": html,
            "--try": pull_requests,
            "--duplicates": duplicates or duplicates_in,
        }
        triage.refuse_given(for_issues, "can't go with --project")
        check_output_path("--junit", junit, source)
        own = inspect_interpreter(interpreter) if interpreter else None
        with closing(Runner(RunnerSettings.load(), own=own, repositories=repositories)) as runner:
            suite = in_project.scrub_project(in_project.job_for(test, matrix), runner)
            output = in_project.SuiteOutput(profile, as_json, as_comment, junit)
            in_project.follow_up_and_write(suite, FollowUpRequest(asked=asked), runner, output)
        raise typer.Exit(in_project.TESTS_FAIL if exit_code and suite.not_passing else 0)
    if Path(source).is_dir() and any(Path(source).glob("*.py")):
        raise UnusableInputError(
            f"{source} is a folder: to scrub its tests, name their checkout with --project"
        )
    triage.refuse_given({"--exit-code": exit_code, "--junit": junit}, "needs --project")

    def request_for(entry: BacklogEntry) -> FollowUpRequest:
        assert entry.issue and entry.findings
        return FollowUpRequest(
            asked=asked,
            pull_requests=pull_requests_in(pull_requests or (), entry.issue.name),
            relatives=earlier_verdicts.relatives(entry.findings, entry.issue.name),
        )

    with scrubbing.stopping_at_a_full_disk(), ExitStack() as stack:
        saved = scrubbing.ScrubState(LinkSettings.load().private_folder("scrub"), is_fresh=again)
        display = stack.enter_context(scrubbing.showing_progress())
        entries = scrubbing.load_backlog(source, label or [], state, limit, matrix, saved, display.on_step)
        work = None
        if runnable := [entry for entry in entries if entry.job]:
            own = inspect_interpreter(interpreter) if interpreter else None
            runner = Runner(RunnerSettings.load(), own=own, repositories=repositories, parks=True)
            stack.enter_context(closing(runner)).prepare_for(matrix, continues=not again)
            display.begin(len(runnable), len(entries))
            work = scrubbing.Scrub(runner, saved, display.on_step, display.on_done)
            work.investigate(runnable)
        scrubbing.follow_up_all(entries, request_for, work)
    scrubbing.drop_unwritable(entries)
    with scrubbing.stopping_at_a_full_disk():
        if as_json or as_comment:
            scrubbing.print_backlog(entries, source, profile, as_json=as_json)
        else:
            scrubbing.print_table(entries)
        if html:
            scrubbing.write_backlog_page(entries, source, html)
    raise typer.Exit(scrubbing.has_failed(entries))
