"""`worker`: a runner."""

import logging
import os
import sys
from typing import Annotated

import typer

from bot.cli.accounts import SHARED_ACCOUNT, shares_the_bots_account
from bot.cli.processes import command_line, runner_environment, start_log
from workers.schema.triage import Device
from workers.settings import PREFIX, RunnerSettings

log = logging.getLogger(__name__)


def worker(
    device: Annotated[Device | None, typer.Option(help="Whose queue to serve. Default: cpu.")] = None,
) -> None:
    """Run a runner: it takes jobs for its device and runs their scripts in the sandbox."""
    if device:
        os.environ[f"{PREFIX}DEVICE"] = device
    environment = runner_environment()
    if len(environment) < len(os.environ):
        # A Procfile gives all its lines one environment. Only exec takes the secrets out of /proc.
        os.execve(sys.executable, command_line("worker"), environment)

    from workers.daemon.loop import work
    from workers.daemon.round import Sweeper
    from workers.execution.doctor import fallbacks
    from workers.execution.runner import Runner
    from workers.link import LinkSettings

    start_log("runner")
    settings = LinkSettings.load()
    runner = Runner(RunnerSettings.load())
    runner.check(settings.device)  # or it would use up the attempts of jobs that another runner could do
    if shares_the_bots_account(settings):
        log.warning(SHARED_ACCOUNT)
    for fallback in fallbacks(runner):
        log.warning(fallback)
    raise typer.Exit(work(settings, runner.investigate, runner.follow_up, runner.interrupt, Sweeper(runner)))
