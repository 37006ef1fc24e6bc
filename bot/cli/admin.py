"""The operator's commands: status, retry, pause, resume, erase, backup, restore, backfill and sweep.

`tokens`: what runners sign in with.

`compile-triage check`: a release candidate against every stored script.
"""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from workers.errors import InfrastructureError, UnusableInputError
from workers.settings import PREFIX

if TYPE_CHECKING:
    from bot.store.database import Database
    from workers.schema.triage import Findings, Job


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
    from bot.store.backup import readable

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
    from bot.store import journal

    repository, number = parse_reference(issue.strip(), GitHubSettings.load().github_url)
    with open_for_writing() as database:
        erased = journal.erase(database, repository, number) if number < 2**31 else None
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
    from bot.tasks.catch_up import Backfill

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


tokens = typer.Typer(help="Add, list and revoke the runners' tokens.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="Whose it is, such as the runner's host name.")]


@tokens.command()
def add(name: Name) -> None:
    """Print a new token, for a runner's COMPILE_TRIAGE_RUNNER_TOKEN. It can't be shown again."""
    from bot.store.runners import add_token

    with open_for_writing(may_be_new=True) as database, database.begin() as session:
        token = add_token(session, _checked(name))
    if token is None:
        raise UnusableInputError(f"the name {name} is taken")
    print(token)


@tokens.command("list")
def list_all() -> None:
    """List the tokens' names."""
    from bot.store.runners import all_tokens, suspended_tokens

    with open_for_reading() as database, database() as session:
        suspended = suspended_tokens(session)
        for token in all_tokens(session):
            state = "\tsuspended" if token.name in suspended else ""
            print(f"{token.name}\tadded {token.created_at:%Y-%m-%d}{state}")


@tokens.command()
def confirm(name: Name) -> None:
    """Accept again a token that `restore` has suspended."""
    from bot.store.runners import confirm_token

    with open_for_writing() as database, database.begin() as session:
        if not confirm_token(session, _checked(name)):
            raise UnusableInputError(f"no suspended token is named {name}")
    print(f"Confirmed {name}.")


@tokens.command()
def revoke(name: Name) -> None:
    """Refuse a token from now on. Its job goes to another runner when the lease ends."""
    from bot.settings import StoreSettings
    from bot.store import journal
    from bot.store.runners import LOCAL, revoke_token

    if _checked(name) == LOCAL:
        raise UnusableInputError(
            "that is the bot's own: delete HOME/link/token or change RUNNER_TOKEN, and restart"
        )
    with open_for_writing() as database:
        with database.begin() as session:
            digest = revoke_token(session, _checked(name))
        if digest is None:
            raise UnusableInputError(f"no token is named {name}; `compile-triage tokens list` names them")
        journal.record(database, StoreSettings.load(), journal.TokenRevoked(digest=digest))
    print(f"Revoked {name}.")


def _checked(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", name.strip(), re.ASCII):
        raise UnusableInputError("a token's name is up to 100 letters, digits, dots, dashes and underscores")
    return name.strip().lower()


def check(
    candidate: Annotated[
        str, typer.Argument(metavar="PACKAGE=VERSION", help="Such as torch=2.9.0 or diffusers=0.36.0rc1.")
    ],
    index_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Where torch's candidate is. Default: PyTorch's test index."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="Whose scripts to run. Default: cpu.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each issue.")] = False,
) -> None:
    """Say which stored issues a release candidate fixes, and which it brings back. Posts nothing."""
    from rich.console import Console
    from rich.markdown import Markdown
    from rich.progress import track

    from bot.jobs import default_matrix, parse_versions
    from bot.writing.checks import CheckedIssue, check_lines
    from workers.environments.packages import HOMES
    from workers.execution.runner import Runner
    from workers.search.resume import resume
    from workers.search.trials import TrialPool
    from workers.settings import RunnerSettings
    from workers.sweep.changes import candidate_effect
    from workers.sweep.executor import SweepExecutor

    given = parse_versions(candidate) if "=" in candidate else {}
    named = [(name, version) for name, versions in given.items() for version in versions]
    if len(named) != 1 or named[0][0] not in HOMES:
        raise UnusableInputError(f"name one version of one of {', '.join(HOMES)}, such as torch=2.9.0")
    [(package, version)] = named
    matrix = default_matrix(device).model_copy(update={"versions": {}})
    stored = _stored_repros(matrix.device)
    with closing(Runner(RunnerSettings.load(), parks=True)) as runner:
        runner.prepare_for(matrix)
        release = runner.offers.add_candidate(package, version, index_url).version
        executor, progress = SweepExecutor(runner), Console(stderr=True)
        progress.print(f"{package} {version} against {release}, for {len(stored)} scripts", highlight=False)

        def run(issue: str, is_open: bool, job: "Job", findings: "Findings") -> CheckedIssue:
            with TrialPool(executor, lambda step: None) as pool:
                try:
                    effect = candidate_effect(
                        resume(job, findings, pool, executor), package, release, version
                    )
                except UnusableInputError as error:
                    effect = {"effect": "no-answer", "reason": str(error)}
            return CheckedIssue.model_validate({"issue": issue, "is_open": is_open, **effect})

        with ThreadPoolExecutor(runner.width) as threads:
            try:
                answers = threads.map(lambda repro: run(*repro), stored)
                checked = list(
                    track(answers, "Checking", total=len(stored), console=progress, transient=True)
                )
            finally:
                runner.interrupt()
    if as_json:
        for each in checked:
            print(json.dumps(each.model_dump(exclude={"head", "laid_over"})))
    else:
        Console().print(Markdown("  \n".join(check_lines(checked))))


def _stored_repros(device: str) -> list[tuple[str, bool, "Job", "Findings"]]:

    from bot.store.sweeps.schedule import is_of_a_test, standing_repros, steady_baselines
    from bot.store.tables import IssueRow, JobRow
    from workers.schema.triage import Findings, Job

    stored = []
    with open_for_reading() as database, database() as session:
        scripts = standing_repros(None).where(~is_of_a_test())
        for head, cell in steady_baselines(session, JobRow.id.in_(scripts.correlate(None))):
            if cell.device == device:
                row, issue = session.get_one(JobRow, head.id), session.get_one(IssueRow, head.issue_id)
                job = Job.model_validate(row.job)
                job = job.model_copy(update={"matrix": job.matrix.model_copy(update={"device": device})})
                stored.append((issue.source, issue.is_open, job, Findings.model_validate(row.findings)))
    return stored
