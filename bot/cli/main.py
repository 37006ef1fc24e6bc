"""The entry point of `compile-triage`.

Each command imports its heavy dependencies inside its function, so that light commands start quickly.
"""

import sys
from typing import Annotated

import typer

from bot.cli.action import action
from bot.cli.admin import backfill, backup, check, erase, pause, restore, resume, retry, status, sweep, tokens
from bot.cli.machine import doctor, environments
from bot.cli.read import read
from bot.cli.scrub import scrub
from bot.cli.serve import clock, control, serve, web, worker
from bot.cli.setup import check_config, setup
from bot.cli.triage import triage
from workers.errors import InfrastructureError, UnusableInputError

app = typer.Typer(
    help="Reproduce a torch.compile issue, find its first bad release and verify a workaround.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(read)
app.command()(triage)
app.command()(scrub)
app.command()(doctor)
app.add_typer(environments, name="environments")
app.add_typer(action, name="action")
for command in (setup, serve, worker, web, control, clock):
    app.command(rich_help_panel="Running the App")(command)
for operation in (status, sweep, check, retry, pause, resume, backfill, check_config, erase, backup, restore):
    app.command(rich_help_panel="Operating the App")(operation)
app.add_typer(tokens, name="tokens", rich_help_panel="Operating the App")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print(f"compile-triage {version('compile-triage')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    """Declare the options that come before a command."""


def main() -> None:
    try:
        app()
    except (UnusableInputError, InfrastructureError) as error:
        print(f"compile-triage: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UnusableInputError) else 1)
