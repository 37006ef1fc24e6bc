"""The long-running commands: `web`, `control`, `clock` and `worker`, and `serve`, which runs them all."""

import logging
import os
import sys
from typing import Annotated

import typer

from bot.cli import triage
from bot.cli.processes import (
    Child,
    command_line,
    lock_home,
    require_a_separate_account,
    require_shared,
    runner_environment,
    start_log,
    supervise,
)
from workers.link import LinkSettings, find_link
from workers.schema.triage import Device
from workers.settings import PREFIX, RunnerSettings

Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")]
Host = Annotated[str, typer.Option(envvar=f"{PREFIX}HOST", help="The address to listen on.")]

log = logging.getLogger(__name__)


def serve(port: Port = 8000, host: Host = "127.0.0.1") -> None:
    """Run the whole bot: web, control and clock, and also a runner unless a broker is set."""
    from bot.jobs import default_matrix
    from bot.settings import ServerSettings
    from bot.store.database import open_database
    from bot.web.listening import listen
    from workers.sandbox.supervision import parent_cgroup

    start_log("serve")
    # Check the settings and the port here, so that a mistake is reported once and not by each child.
    settings = ServerSettings.load()
    default_matrix()
    if not settings.broker_url:
        RunnerSettings.load()
        require_a_separate_account(settings)
    listen(host, port).close()
    with lock_home(settings):
        open_database(settings)
        others = [Child(name, command_line(name)) for name in ("control", "clock")]
        if not settings.broker_url:
            parent_cgroup()  # cgroup v2 lets us set this up only while this process has no children
            # Keep serving even if the runner fails, because GitHub never resends an event. Jobs can wait.
            others.append(Child("the runner", command_line("worker"), runner_environment()))
        leader = Child("web", command_line("web", "--host", host, "--port", str(port)))
        raise typer.Exit(supervise(leader, others))


def web(port: Port = 8000, host: Host = "127.0.0.1") -> None:
    """Run only the bot's web process, which receives webhooks and serves the dashboard."""
    from bot.settings import ServerSettings
    from bot.web.app import run_web

    start_log("web")
    settings = ServerSettings.load()
    require_shared(settings, "broker_url", "database_url")
    run_web(settings, host, port)


def control() -> None:
    """Run only the bot's control worker, which reads issues, queues jobs and posts verdicts."""
    from bot.settings import ServerSettings
    from bot.tasks.worker import run_control

    start_log("control")
    settings = ServerSettings.load()
    require_shared(settings, "broker_url", "database_url")
    if not settings.served_owners:
        log.warning("%sOWNERS is not set, so every issue is ignored", PREFIX)
    raise typer.Exit(run_control(settings))


def clock() -> None:
    """Run only the bot's clock, which starts retries and scheduled tasks."""
    from bot.settings import ServerSettings
    from bot.tasks.worker import run_clock

    start_log("clock")
    settings = ServerSettings.load()
    require_shared(settings, "broker_url")
    run_clock(settings)


def worker(
    device: Annotated[
        Device | None, typer.Option(help="Take the jobs for this device. Default: cpu.")
    ] = None,
    interpreter: triage.Interpreter = None,
) -> None:
    """Start a runner, which takes the jobs for its device and runs their scripts in the sandbox."""
    if device:
        os.environ[f"{PREFIX}DEVICE"] = device
    settings = LinkSettings.load()
    require_a_separate_account(settings)  # check first, as the exec below hides that we had the key
    environment = runner_environment()
    if len(environment) < len(os.environ):
        # A Procfile gives every process the bot's secrets. Only an exec removes them from /proc/PID/environ.
        flags = ["--interpreter", interpreter] if interpreter else []
        os.execve(sys.executable, command_line("worker", *flags), environment)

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
    runner.local_torch_only = bool(own)  # use only that interpreter, unless a job names releases
    runner.check(settings.device)  # fail now, rather than use up the attempts of other runners' jobs
    require_shared(settings, "broker_url")
    for fallback in fallbacks(runner):
        log.warning(fallback)
    raise typer.Exit(work(settings, runner.investigate, runner.follow_up, runner.interrupt, Sweeper(runner)))
