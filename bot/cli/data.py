"""`erase`, `backup` and `restore`."""

from pathlib import Path
from typing import Annotated

import typer

from bot.cli.record import opened_record
from workers.errors import UnusableInputError


def erase(issue: Annotated[str, typer.Argument(help="The issue's URL, or owner/repo#123.")]) -> None:
    """Erase all that is stored of an issue. Its comment on GitHub stays."""
    from bot.github.public import parse_reference
    from bot.settings import GitHubSettings, StoreSettings
    from bot.store import journal, journal_replay

    repository, number = parse_reference(issue.strip(), GitHubSettings.load().github_url)
    with opened_record() as database:
        erased = journal_replay.erase(database, repository, number) if number < 2**31 else None
        if erased is None:
            raise UnusableInputError(f"nothing is stored of {repository}#{number}")
        journal.record(database, StoreSettings.load(), erased)
    print(f"Erased {repository}#{number}.")


def backup(file: Annotated[Path, typer.Argument(help="The file to make.")]) -> None:
    """Copy the database into one file, as it is. The bot may be running, and of an earlier release."""
    from bot.settings import StoreSettings
    from bot.store.backup import back_up

    if not file.parent.is_dir():
        raise UnusableInputError(f"{file.parent}: no such folder")
    with opened_record(upgrade=False) as database:
        back_up(database, StoreSettings.load(), file)
    print(f"Backed up to {file}.")


def restore(file: Annotated[Path, typer.Argument(help="A file made by `backup`.")]) -> None:
    """Fill an empty database, SQLite or PostgreSQL, from a backup. Stop the bot first."""
    from bot.settings import StoreSettings
    from bot.store import backup

    with opened_record(may_be_new=True) as database:
        restored = backup.restore(database, StoreSettings.load(), file)
    print(f"Restored from {file}.")
    if not restored.has_journal:
        print("No journal tells what was revoked or erased since the backup, so posting is paused.")
        print("Repeat each `erase` since then before the bot starts, and run: compile-triage resume")
    for name in restored.suspended_tokens:
        print(f"The token {name} is suspended. Unless it was revoked: compile-triage tokens confirm {name}")
