"""The `action` commands, one for each step of the GitHub Actions workflow."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from bot.cli import machine

action = typer.Typer(help="Run a step of the GitHub Actions workflow.", no_args_is_help=True)
Folder = Annotated[Path, typer.Argument(metavar="FOLDER", help="The folder that the steps share.")]

CACHED_MINORS = 4  # how many minor releases of torch `prepare` installs


@action.command("read")
def read_step(folder: Folder) -> None:
    """Read the workflow's event, and save the work that it calls for in FOLDER."""
    from bot.action.read import read_event
    from bot.action.workflow import WorkFolder, load_event

    read_event(load_event(), WorkFolder(folder))


@action.command("run")
def run_step(folder: Folder) -> None:
    """Run the scripts in the sandbox. Needs no token."""
    from bot.action.workflow import WorkFolder

    files = WorkFolder(folder)
    work = files.work()
    if not work.assignments:
        print("There is nothing to run.")
        return

    from bot.cli.action_run import AssignmentRunner, without_workflow_commands
    from workers.execution.runner import Runner
    from workers.settings import RunnerSettings

    runner = Runner(RunnerSettings.load(), keeps_traces=True, git_source=files.git_source)
    with closing(runner), without_workflow_commands():
        AssignmentRunner(runner, files).run_all(work)


@action.command("post")
def post_step(
    folder: Folder,
    under_way: Annotated[
        bool, typer.Option("--under-way", help="Answer commands and edits while `run` is still busy.")
    ] = False,
) -> None:
    """Post the comment and the labels, and write the summary and the artifacts."""
    from bot.action.post import post_results
    from bot.action.workflow import WorkFolder, load_event
    from bot.writing.issue_page import IssuePage

    def render_page(page: IssuePage) -> bytes:
        from bot.web.dashboard.rendering import render

        return render("file", view=page)

    post_results(load_event(), WorkFolder(folder), render_page, is_under_way=under_way)


@action.command("prepare")
def prepare_step(folder: Folder) -> None:
    """Install the four newest minor releases of torch for the CPU, to fill the cache. Runs no script."""
    from packaging.version import Version

    from bot.action.workflow import WorkFolder
    from workers.execution.runner import Runner
    from workers.settings import RunnerSettings

    matrix = WorkFolder(folder).work().matrix.model_copy(update={"device": "cpu"})
    with closing(Runner(RunnerSettings.load())) as runner:
        runner.prepare_for(matrix)
        releases = matrix.versions.get("torch") or [release.version for release in runner.releases("torch")]
    last_patches = {Version(release).release[:2]: release for release in sorted(releases, key=Version)}
    newest = list(last_patches.values())[-CACHED_MINORS:]
    machine.prepare([f"torch={','.join(newest)}"], matrix.python, "cpu")
