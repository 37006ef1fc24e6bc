"""compile-triage doctor"""

from itertools import chain
from typing import Annotated

import typer

from bot.cli.accounts import SHARED_ACCOUNT, shares_the_bots_account


def doctor(
    device: Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Default: cpu.")] = None,
    interpreter: Annotated[
        str | None,
        typer.Option(metavar="PYTHON", help="Also run trials and a whole triage on this Python's own torch."),
    ] = None,
) -> None:
    """Check that this machine can be a runner, and say how to mend what it lacks."""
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
    if shares_the_bots_account(LinkSettings.load()):
        account = DoctorCheck("account", "warn", f"with `serve`, {SHARED_ACCOUNT}")
    failed = False
    for check in chain([account], run_checks(runner, matrix)):
        line = Text.assemble((f"{check.state:6}", styles[check.state]), f"{check.name:10}{check.detail}")
        Console().print(line, soft_wrap=True)
        failed |= check.state == "FAIL"
    raise typer.Exit(failed)
