"""compile-triage doctor"""

import typer


def doctor() -> None:
    """Check that this machine can be a runner, and say how to mend what it lacks."""
    from rich.console import Console
    from rich.text import Text

    from bot.jobs import default_matrix
    from workers.health import examine
    from workers.runner import Runner
    from workers.settings import RunnerSettings

    styles = {"ok": "green", "warn": "yellow", "FAIL": "bold red"}
    checks = examine(Runner(RunnerSettings.load()), default_matrix())
    for check in checks:
        line = Text.assemble((f"{check.state:6}", styles[check.state]), f"{check.name:10}{check.detail}")
        Console().print(line, soft_wrap=True)
    if any(check.state == "FAIL" for check in checks):
        raise typer.Exit(1)
