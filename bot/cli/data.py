"""`erase`, `backup` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from bot.cli.record import opened_record
from workers.errors import UnusableInputError


def erase(issue: Annotated[str, typer.Argument(help="The issue's URL, or owner/repo#123.")]) -> None:
    """Erase all that is stored of an issue. Its comment on GitHub stays."""
    from bot.github.public import parse_reference
    from bot.settings import GitHubSettings
    from bot.store.erasing import erase_issue

    repository, number = parse_reference(issue.strip(), GitHubSettings.load().github_url)
    with opened_record() as database:
        if number >= 2**31 or not erase_issue(database, repository, number):
            raise UnusableInputError(f"nothing is stored of {repository}#{number}")
    print(f"Erased {repository}#{number}.")


def backup(file: Annotated[Path, typer.Argument(help="The file to make.")]) -> None:
    """Copy the database into one file. The bot may be running."""
    from bot.store.backup import back_up

    if not file.parent.is_dir():
        raise UnusableInputError(f"{file.parent}: no such folder")
    with opened_record() as database:
        back_up(database, file)
    print(f"Backed up to {file}.")


def restore(file: Annotated[Path, typer.Argument(help="A file made by `backup`.")]) -> None:
    """Fill an empty database, SQLite or PostgreSQL, from a backup. Stop the bot first."""
    from bot.store import backup

    with opened_record(may_be_new=True) as database:
        backup.restore(database, file)
    print(f"Restored from {file}.")
