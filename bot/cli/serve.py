"""The long-running commands: `serve`, and `web`, `control`, `clock` and `worker`, which it runs together."""

import logging
import os
import sys
from typing import Annotated

import typer

from bot.cli import triage
from bot.cli.processes import (
    alone_in_home,
    command_line,
    require_a_separate_account,
    require_shared,
    runner_environment,
    start_log,
)
from workers.link import LinkSettings, find_link
from workers.schema.triage import Device
from workers.settings import PREFIX, RunnerSettings

Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")]
Host = Annotated[str, typer.Option(envvar=f"{PREFIX}HOST", help="The address to listen on.")]

log = logging.getLogger(__name__)


def serve(port: Port = 8000, host: Host = "127.0.0.1") -> None:
    """Run the bot: web, control and clock, and a runner too unless a broker is set."""
    from bot.cli.processes import Child, supervise
    from bot.jobs import default_matrix
    from bot.settings import ServerSettings
    from bot.store.database import open_database
    from bot.web.listening import listen
    from workers.sandbox.supervision import parent_cgroup

    start_log("serve")
    # What would stop a child is found here, and said once.
    settings = ServerSettings.load()
    default_matrix()
    if not settings.broker_url:
        RunnerSettings.load()
        require_a_separate_account(settings)
    listen(host, port).close()
    with alone_in_home(settings):
        open_database(settings)
        others = [Child(name, command_line(name)) for name in ("control", "clock")]
        if not settings.broker_url:
            parent_cgroup()  # under cgroup v2 it can be had only while this process has no children
            # If its sandbox is broken we serve on, as GitHub sends no event twice. Jobs wait for the mending.
            others.append(Child("the runner", command_line("worker"), runner_environment()))
        leader = Child("web", command_line("web", "--host", host, "--port", str(port)))
        raise typer.Exit(supervise(leader, others))


def web(port: Port = 8000, host: Host = "127.0.0.1") -> None:
    """Run the bot's web process alone."""
    from bot.settings import ServerSettings
    from bot.web.app import run_web

    start_log("web")
    settings = ServerSettings.load()
    require_shared(settings, "broker_url", "database_url")
    run_web(settings, host, port)


def control() -> None:
    """Run the bot's control worker alone: it reads issues, queues jobs and posts verdicts."""
    from bot.settings import ServerSettings
    from bot.tasks.worker import run_control

    start_log("control")
    settings = ServerSettings.load()
    require_shared(settings, "broker_url", "database_url")
    if not settings.served_owners:
        log.warning("%sOWNERS is not set, so every issue is ignored", PREFIX)
    raise typer.Exit(run_control(settings))


def clock() -> None:
    """Run the bot's clock alone: it starts retries and scheduled tasks."""
    from bot.settings import ServerSettings
    from bot.tasks.worker import run_clock

    start_log("clock")
    settings = ServerSettings.load()
    require_shared(settings, "broker_url")
    run_clock(settings)


def worker(
    device: Annotated[Device | None, typer.Option(help="Whose queue to serve. Default: cpu.")] = None,
    interpreter: triage.Interpreter = None,
) -> None:
    """Run a runner: it takes jobs for its device and runs their scripts in the sandbox."""
    if device:
        os.environ[f"{PREFIX}DEVICE"] = device
    settings = LinkSettings.load()
    require_a_separate_account(settings)  # before the exec below hides that we were given the key
    environment = runner_environment()
    if len(environment) < len(os.environ):
        # A Procfile gives all its lines one environment. Only exec takes the secrets out of /proc.
        os.execve(
            sys.executable,
            command_line("worker", *(["--interpreter", interpreter] if interpreter else [])),
            environment,
        )

    from workers.daemon.attempt import Sweeper
    from workers.daemon.bot_client import BotClient
    from workers.daemon.loop import work
    from workers.environments.interpreters import inspect_interpreter
    from workers.execution.doctor import fallbacks
    from workers.execution.runner import Runner

    start_log("runner")
    own = inspect_interpreter(interpreter) if interpreter else None
    runner = Runner(
        RunnerSettings.load(),
        own=own,
        keeps_traces=True,
        git_source=lambda name: BotClient(*find_link(settings)).git_source(name),
    )
    runner.own_alone = bool(own)  # until a job names releases, it needs no disk
    runner.check(settings.device)  # or it would use up the attempts of jobs that another runner could do
    require_shared(settings, "broker_url")
    for fallback in fallbacks(runner):
        log.warning(fallback)
    raise typer.Exit(work(settings, runner.investigate, runner.follow_up, runner.interrupt, Sweeper(runner)))
