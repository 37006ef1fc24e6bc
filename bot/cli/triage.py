"""compile-triage triage"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from bot.cli import flags
from bot.writing.labels import PROFILES
from workers.errors import UnusableInputError


def triage(
    source: Annotated[
        str,
        typer.Argument(
            help="A file, - for standard input, an issue's URL or owner/repo#123. With --project: a test."
        ),
    ],
    arguments: flags.Arguments = None,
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
    project: flags.Project = None,
    extras: flags.Extras = None,
    requirements: flags.Requirements = None,
    variables: flags.Variables = None,
    device: flags.Device = None,
    python: flags.Python = None,
    versions: flags.Versions = None,
    labels: flags.Labels = None,
    interpreter: flags.Interpreter = None,
    no_sandbox: Annotated[
        bool, typer.Option("--no-sandbox", help="Run a local file that you trust with no protection at all.")
    ] = False,
    repository: flags.Repository = None,
    cause: flags.Cause = False,
    commit: flags.Commit = False,
    suspects: flags.Suspects = False,
    pull_requests: flags.PullRequests = None,
    minimise: flags.Minimise = False,
    duplicates: flags.Duplicates = False,
    duplicates_in: flags.DuplicatesIn = None,
    upstream: flags.Upstream = False,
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
    from bot.writing.suite import REPORT
    from workers.environments.interpreters import inspect_interpreter
    from workers.execution.runner import Runner
    from workers.follow_ups.steps import skip_reason, unanswered
    from workers.schema.follow_up import FollowUp, FollowUpRequest, FollowUpResult
    from workers.schema.triage import Findings
    from workers.settings import RunnerSettings

    test = in_project.named_test(source, arguments, project, extras, requirements, variables)
    if test:
        flags.refuse_given({"--no-sandbox": no_sandbox, "--script": script}, "can't go with --project")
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
        asked=flags.steps_in(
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
