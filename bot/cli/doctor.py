"""compile-triage doctor"""

from typing import Annotated

import typer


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
    from workers.environments.own_build import inspect_interpreter
    from workers.health import examine
    from workers.runner import Runner
    from workers.settings import RunnerSettings

    styles = {"ok": "green", "warn": "yellow", "FAIL": "bold red"}
    runner = Runner(RunnerSettings.load(), own=inspect_interpreter(interpreter) if interpreter else None)
    failed = False
    for check in examine(runner, default_matrix(device)):
        line = Text.assemble((f"{check.state:6}", styles[check.state]), f"{check.name:10}{check.detail}")
        Console().print(line, soft_wrap=True)
        failed |= check.state == "FAIL"
    raise typer.Exit(failed)
