"""The commands that check and prepare this machine as a runner: `doctor` and `environments`."""

from datetime import datetime
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Annotated

import typer

from bot.cli.processes import SHARED_ACCOUNT, shares_the_bots_account
from workers.errors import UnusableInputError

if TYPE_CHECKING:
    from workers.execution.runner import Runner

environments = typer.Typer(
    help="List, prepare and prune the environments on this machine.", no_args_is_help=True
)


def doctor(
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Default: cpu.")] = None,
    interpreter: Annotated[
        str | None,
        typer.Option(metavar="PYTHON", help="Also run trials and a whole triage on this Python's own torch."),
    ] = None,
) -> None:
    """Check that this machine can be a runner, and say how to fix what it lacks."""
    from rich.console import Console
    from rich.text import Text

    from bot.jobs import default_matrix
    from workers.environments.interpreters import inspect_interpreter
    from workers.execution.doctor import DoctorCheck, run_checks
    from workers.execution.runner import Runner
    from workers.link import LinkSettings
    from workers.settings import RunnerSettings

    styles = {"ok": "green", "warn": "yellow", "FAIL": "bold red"}
    runner = Runner(RunnerSettings.load(), own=inspect_interpreter(interpreter) if interpreter else None)
    matrix = default_matrix(device)
    account = DoctorCheck("account", "ok", "scripts run under an account that is not the bot's")
    link = LinkSettings.load()
    if shares_the_bots_account(link):
        detail = f"`serve` and `worker` won't start: {SHARED_ACCOUNT}"
        if link.trust_scripts:
            detail = "COMPILE_TRIAGE_TRUST_SCRIPTS lets scripts run under the bot's own account"
        account = DoctorCheck("account", "warn", detail)
    failed = False
    for check in chain([account], run_checks(runner, matrix)):
        line = Text.assemble((f"{check.state:6}", styles[check.state]), f"{check.name:10}{check.detail}")
        Console().print(line, soft_wrap=True)
        failed |= check.state == "FAIL"
    raise typer.Exit(failed)


@environments.command("list")
def list_environments() -> None:
    """List the installed environments, least recently used first."""
    runner = _runner()
    for folder, cell in runner.store.cells().items():
        used = datetime.fromtimestamp(runner.disk.last_use(folder))
        packages = ", ".join([str(cell), *cell.companions])
        print(f"{used:%Y-%m-%d %H:%M}  Python {cell.python:5} {cell.device:5} {packages}")
    print(runner.disk.account())


@environments.command()
def prepare(
    versions: Annotated[
        list[str] | None,
        typer.Option(metavar="PACKAGE=V,V", help="The releases to install. May be repeated."),
    ] = None,
    python: Annotated[str | None, typer.Option(metavar="3.X")] = None,
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda")] = None,
) -> None:
    """Install releases and warm their compile caches, so that their first job starts quickly."""
    from bot.jobs import default_matrix
    from workers.environments.installer import InstallError
    from workers.schema.triage import Job
    from workers.search.plan import make_plan

    matrix, runner = default_matrix(device, python, versions or ()), _runner()
    if "torch" not in matrix.versions:
        raise UnusableInputError(
            "name the releases to install (about 4 GB each), such as --versions torch=2.5.1,2.6.0"
        )
    runner.prepare_for(matrix)
    imports = "".join(f"import {name}\n" for name in matrix.versions if name.isidentifier())
    plan, failed = make_plan(imports, Job(snippet=imports, matrix=matrix), runner), False
    for version in plan.versions:
        cell = plan.cell(version, plan.pythons_for(version)[0])
        try:
            with runner.environment(cell, partial(print, end=f" {cell}\n"), inductor=True):
                print(f"Ready: {cell} on Python {cell.python}")
        except InstallError as error:
            print(f"Not ready: {cell}: {error}")
            failed = True
    raise typer.Exit(failed)


@environments.command()
def prune(
    keep_gb: Annotated[
        float | None,
        typer.Option(min=0, help="Shrink to this size. Default: the disk budget. 0 removes all."),
    ] = None,
) -> None:
    """End idle warm processes, then remove unused wheels and the least recently used environments.

    Environments that a job is using are kept.
    """
    from workers.environments.disk_cache import GB

    runner = _runner()
    disk = runner.disk
    runner.trials.pool.adopt_all(disk.parked)  # idle warm processes keep environments in use, so end them
    runner.close()
    if keep_gb is not None:
        disk.budget = keep_gb * GB
    with disk.building():
        disk.drop_unused_wheels()
        disk.sizes.unlink(missing_ok=True)
        disk.make_room(free=0)
    print(disk.account())


def _runner() -> "Runner":
    from workers.execution.runner import Runner
    from workers.settings import RunnerSettings

    runner = Runner(RunnerSettings.load())
    runner.disk.create()
    return runner
