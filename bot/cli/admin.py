"""The operator's commands: status, retry, pause, resume, erase, backup, restore, backfill and sweep."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from workers.errors import InfrastructureError, UnusableInputError
from workers.settings import PREFIX

if TYPE_CHECKING:
    from bot.store.database import Database


@contextmanager
def open_for_writing(*, may_be_new: bool = False, upgrade: bool = True) -> Iterator["Database"]:
    from sqlalchemy.exc import DBAPIError

    from bot.settings import StoreSettings
    from bot.store.database import SQLITE_FILE, cause_of, open_database

    settings = StoreSettings.load()
    # In a shell without the bot's settings, `pause` would pause a database that nobody uses.
    if not (
        may_be_new or settings.database_url or (settings.home.expanduser() / "store" / SQLITE_FILE).exists()
    ):
        raise UnusableInputError(
            f"no bot has run in {settings.home}: set {PREFIX}HOME or {PREFIX}DATABASE_URL as the bot has them"
        )
    try:
        yield open_database(settings, upgrade=upgrade)
    except DBAPIError as error:
        raise InfrastructureError(f"the database failed: {cause_of(error)}") from None
    except OSError as error:
        raise UnusableInputError(f"{error.filename}: {error.strerror}") from None


@contextmanager
def open_for_reading() -> Iterator["Database"]:
    """For a command that only looks. It never migrates, as an earlier release may still be at work."""
    from bot.store.copying import readable

    with open_for_writing(upgrade=False) as database, readable(database) as current:
        yield current


def repository_in(text: str) -> str:
    from bot.settings import repository_named

    name = repository_named(text)
    if not name:
        raise UnusableInputError(f"{text}: neither a repository's URL nor owner/repo")
    return name


def status(as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False) -> None:
    """Show the runners, why each job waits, and all that has failed."""
    from bot.cli.status import print_status
    from bot.settings import StoreSettings

    with open_for_reading() as database:
        print_status(database, StoreSettings.load(), as_json=as_json)


def retry() -> None:
    """Retry the events, jobs and comments that failed."""
    from bot.store.maintenance import revive

    with open_for_writing() as database, database.begin() as session:
        revived = revive(session)
    print(f"Owed again: {', '.join(f'{name} {count}' for name, count in revived.items())}.")


def pause() -> None:
    """Stop writing to GitHub, except to withdraw removed text. Events are stored, and jobs still run."""
    _set_paused(True)
    print("Posting is paused.")


def resume() -> None:
    """Write to GitHub again, beginning with what was held back."""
    _set_paused(False)
    print("Posting is on.")


def _set_paused(paused: bool) -> None:
    from bot.settings import StoreSettings
    from bot.store import journal
    from bot.store.columns import now
    from bot.store.marks import PAUSED, clear_mark, set_mark

    with open_for_writing() as database:
        with database.begin() as session:
            if paused:
                set_mark(session, PAUSED, now())
            else:
                clear_mark(session, PAUSED)
        journal.record(database, StoreSettings.load(), journal.PauseChanged(paused=paused))


def erase(issue: Annotated[str, typer.Argument(help="The issue's URL, or owner/repo#123.")]) -> None:
    """Erase all that is stored of an issue. Its comment stays, until text that it quotes is removed."""
    from bot.github.public import parse_reference
    from bot.settings import GitHubSettings, StoreSettings
    from bot.store import journal, journal_replay

    repository, number = parse_reference(issue.strip(), GitHubSettings.load().github_url)
    with open_for_writing() as database:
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
    with open_for_writing(upgrade=False) as database:
        back_up(database, StoreSettings.load(), file)
    print(f"Backed up to {file}.")


def restore(file: Annotated[Path, typer.Argument(help="A file made by `backup`.")]) -> None:
    """Fill an empty database, SQLite or PostgreSQL, from a backup. Stop the bot first."""
    from bot.settings import StoreSettings
    from bot.store import backup

    with open_for_writing(may_be_new=True) as database:
        restored = backup.restore(database, StoreSettings.load(), file)
    print(f"Restored from {file}.")
    if not restored.has_journal:
        print("No journal tells what was revoked or erased since the backup, so posting is paused.")
        print("Repeat each `erase` since then before the bot starts, and run: compile-triage resume")
    for name in restored.suspended_tokens:
        print(f"The token {name} is suspended. Unless it was revoked: compile-triage tokens confirm {name}")


def backfill(
    repository: Annotated[str, typer.Argument(help="Its URL, or owner/repo.")],
    state: Annotated[Literal["open", "closed", "all"], typer.Option(case_sensitive=False)] = "open",
    label: Annotated[
        list[str] | None, typer.Option(help="Only issues with this label. May be repeated.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most so many, newest first.")] = None,
    # A verdict is two writes, and GitHub allows 500 an hour.
    per_hour: Annotated[int, typer.Option(min=1, max=200, help="The pace.")] = 60,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List them, and schedule nothing.")] = False,
) -> None:
    """Schedule a repository's existing torch.compile issues. The running bot takes them up in turn."""
    from bot.github.api import GitHubError
    from bot.github.app import GitHubApp
    from bot.settings import ServerSettings
    from bot.tasks.backfill import Backfill

    name, settings = repository_in(repository), ServerSettings.load()
    if not settings.serves(name):
        raise UnusableInputError(f"{name}: its owner is not in {PREFIX}OWNERS")
    count, wait = 0, 0.0
    with open_for_writing(may_be_new=True) as database:
        work = Backfill(database, GitHubApp(settings))
        try:
            for event in islice(work.candidates(name, state, label or []), limit):
                wait = 0 if dry_run else work.schedule(event, per_hour)
                count += 1
                print(event.source)
        except GitHubError as error:
            if error.status == 404:
                raise UnusableInputError(
                    f"{name}: no such repository, or the App is not installed on it"
                ) from None
            raise InfrastructureError(f"{error}; run it again later, and it goes on from there") from None
    print(
        f"{count} would be scheduled."
        if dry_run
        else f"{count} scheduled, the last in {wait / 60:.0f} minutes."
    )


def sweep() -> None:
    """Try each reproduced issue on the versions that are new, tell what changed, and wait for the end."""
    from bot.cli.sweep_driver import sweep_now
    from bot.jobs import default_matrix
    from bot.settings import ServerSettings

    settings, matrix = ServerSettings.load(), default_matrix()
    with open_for_writing(may_be_new=True) as database:
        sweep_now(settings, matrix, database)
