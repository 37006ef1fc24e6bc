"""compile-triage scrub"""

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
        Literal["open", "closed", "all"] | None, typer.Option(help="Default: open, and all of a file.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Only so many: the newest, or a file's first.")
    ] = None,
    again: Annotated[bool, typer.Option("--again", help="Don't resume: run everything anew.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each issue.")] = False,
    as_comment: Annotated[bool, typer.Option("--comment", help="Print each comment, as Markdown.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the result as one page.")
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
    from bot.cli.scrub_io import (
        load_backlog,
        print_backlog,
        print_table,
        showing_progress,
        write_backlog_page,
    )
    from bot.cli.scrubbing import (
        Scrub,
        ScrubState,
        drop_unwritable,
        follow_up_all,
        has_failed,
        stopping_at_a_full_disk,
    )
    from bot.cli.triage_io import EarlierVerdicts, check_place, pull_requests_in, repositories_in
    from bot.jobs import default_matrix
    from bot.settings import LabelSettings
    from bot.writing.backlog import BacklogEntry
    from bot.writing.labels import PROFILES
    from workers.environments.interpreters import inspect_interpreter
    from workers.execution.runner import Runner
    from workers.link import LinkSettings
    from workers.schema.follow_up import FollowUpRequest
    from workers.settings import RunnerSettings

    check_place("--html", html, source)
    matrix, repositories = default_matrix(device, python, versions or ()), repositories_in(repository or ())
    archive = EarlierVerdicts(duplicates_in, use_database=duplicates)
    profile = PROFILES[labels or LabelSettings.load().labels]
    pull_requests_in(pull_requests or (), None)  # a mistake in them is told before the work
    asked = triage.steps_in(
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
        check_place("--junit", junit, source)
        own = inspect_interpreter(interpreter) if interpreter else None
        with closing(Runner(RunnerSettings.load(), own=own, repositories=repositories)) as runner:
            suite = in_project.scrub_project(in_project.job_for(test, matrix), runner)
            output = in_project.SuiteOutput(profile, as_json, as_comment, junit)
            in_project.finish(suite, FollowUpRequest(asked=asked), runner, output)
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
            relatives=archive.relatives(entry.findings, entry.issue.name),
        )

    with stopping_at_a_full_disk(), ExitStack() as stack:
        kept = ScrubState(LinkSettings.load().private_folder("scrub"), is_fresh=again)
        display = stack.enter_context(showing_progress())
        entries = load_backlog(source, label or [], state, limit, matrix, kept, display.on_step)
        work = None
        if runnable := [entry for entry in entries if entry.job]:
            own = inspect_interpreter(interpreter) if interpreter else None
            runner = Runner(RunnerSettings.load(), own=own, repositories=repositories, parks=True)
            stack.enter_context(closing(runner)).prepare_for(matrix, continues=not again)
            display.begin(len(runnable), len(entries))
            work = Scrub(runner, kept, display.on_step, display.on_done)
            work.investigate(runnable)
        follow_up_all(entries, request_for, work)
    drop_unwritable(entries)
    with stopping_at_a_full_disk():
        if as_json or as_comment:
            print_backlog(entries, source, profile, "json" if as_json else "comment")
        else:
            print_table(entries)
        if html:
            write_backlog_page(entries, source, html)
    raise typer.Exit(has_failed(entries))
