"""`backfill`: triage for the issues that were there before the App."""

from itertools import islice
from typing import Annotated, Literal

import typer

from bot.cli.record import opened_record, repository_in
from workers.errors import InfrastructureError, UnusableInputError
from workers.settings import PREFIX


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
    with opened_record(may_be_new=True) as database:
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
