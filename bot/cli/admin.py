"""The operator's commands, which work on the bot's database: `status`, `pause`, `backup` and so on."""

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
    """Open the bot's database and migrate it if `upgrade`. It must already exist unless `may_be_new`."""
    from sqlalchemy.exc import DBAPIError

    from bot.settings import StoreSettings
    from bot.store.database import SQLITE_FILE, cause_of, open_database

    settings = StoreSettings.load()
    sqlite_file = settings.home.expanduser() / "store" / SQLITE_FILE
    # In a shell without the bot's settings, `pause` would otherwise pause a new database that nobody uses.
    if not (may_be_new or settings.database_url or sqlite_file.exists()):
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
    """Yield the bot's database, or a migrated temporary copy if its schema is an earlier release's.

    The database itself is never migrated, because that release may still be using it.
    """
    from bot.store.backup import readable

    with open_for_writing(upgrade=False) as database, readable(database) as current:
        yield current


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
) -> None:
    """Show the runners, why each waiting job has not started, and everything that has failed."""
    from bot.settings import StoreSettings
    from bot.store.database import probe_write_error
    from bot.store.overview import count_states, failures, overview, shadow_verdicts
    from bot.store.runners import live_runners
    from bot.store.tables import DeliveryRow, IssueRow, JobRow
    from bot.writing.reasons import count_by_reason, wait_totals

    settings = StoreSettings.load()
    with open_for_reading() as database, database() as session:
        refusal, state = probe_write_error(database), overview(session, settings)
        counts = {
            table.__tablename__: count_states(session, table) for table in (DeliveryRow, JobRow, IssueRow)
        }
        lists = {
            "runners": {
                row.name: f"{row.device}, token {row.token}" for row in live_runners(session, settings)
            },
            "shadow": dict(shadow_verdicts(session)),
            "failures": dict(failures(session)),
        }
    if refusal:
        lists["failures"]["the database takes no writes"] = refusal
    control = "ok" if state.is_control_alive else "down"
    if as_json:
        waits = {
            "waiting": count_by_reason(state.waits),
            "waits": [wait.model_dump(mode="json") for wait in state.waits],
        }
        print(json.dumps({"paused": state.paused, "control": control, **counts, **waits, **lists}, indent=2))
        return
    print(f"posting: {'paused' if state.paused else 'on'}")
    print(f"control: {control}")
    for name, states in counts.items():
        print(f"{name}: {', '.join(f'{count} {each}' for each, count in sorted(states.items())) or 'none'}")
    _print_list(
        "waiting", [*wait_totals(state.waits), *(f"{wait.source}: {wait.reason}" for wait in state.waits)]
    )
    for name, entries in lists.items():
        _print_list(name, [f"{what}: {detail}" for what, detail in entries.items()])


def _print_list(name: str, lines: list[str]) -> None:
    print(f"{name}:" if lines else f"{name}: none")
    for line in lines:
        print(f"  {printable(line)}")


def printable(line: str) -> str:
    """Replace unprintable characters with spaces, because a line may quote a stranger's escape codes."""
    return "".join(character if character.isprintable() else " " for character in line)


def retry() -> None:
    """Queue again the events, jobs and comments that the bot has given up on."""
    from bot.store.maintenance import revive

    with open_for_writing() as database, database.begin() as session:
        revived = revive(session)
    print(f"Queued again: {', '.join(f'{name} {count}' for name, count in revived.items())}.")


def pause() -> None:
    """Stop writing to GitHub, except to withdraw removed text. Events are stored, and jobs still run."""
    _set_paused(True)
    print("Posting is paused.")


def resume() -> None:
    """Resume writing to GitHub, beginning with what was held back during the pause."""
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
    """Erase an issue's stored text and verdicts, and ignore the issue until `/triage run`.

    The bot's comment stays on GitHub. If someone later deletes text that it quotes, the bot rewrites it as
    withdrawn.
    """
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


def backup(file: Annotated[Path, typer.Argument(help="The backup file to write.")]) -> None:
    """Copy the database into one file without migrating it. The bot may be running, even an older release."""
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
        print("The journal of what was revoked or erased since the backup is missing, so posting is paused.")
        print("Before the bot starts, repeat each `erase` since the backup. Then run: compile-triage resume")
    for name in restored.suspended_tokens:
        print(f"The token {name} is suspended. Unless it was revoked: compile-triage tokens confirm {name}")


def backfill(
    repository: Annotated[str, typer.Argument(help="The repository's URL, or owner/repo.")],
    state: Annotated[Literal["open", "closed", "all"], typer.Option(case_sensitive=False)] = "open",
    label: Annotated[
        list[str] | None, typer.Option(help="Only issues with this label. May be repeated.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the newest N issues.")] = None,
    # Each verdict takes two writes, and GitHub allows 500 an hour.
    per_hour: Annotated[int, typer.Option(min=1, max=200, help="Issues to triage per hour.")] = 60,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the issues.")] = False,
) -> None:
    """Schedule a repository's existing torch.compile issues, for the running bot to triage gradually."""
    from bot.github.api import GitHubError
    from bot.github.app import GitHubApp
    from bot.settings import ServerSettings, repository_named
    from bot.tasks.catch_up import Backfill

    name = repository_named(repository)
    if not name:
        raise UnusableInputError(f"{repository}: neither a repository's URL nor owner/repo")
    settings = ServerSettings.load()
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
            raise InfrastructureError(f"{error}; run the same command later to resume") from None
    if dry_run:
        print(f"{count} would be scheduled.")
    else:
        print(f"{count} scheduled, the last in {wait / 60:.0f} minutes.")


def sweep() -> None:
    """Recheck every reproduced issue on new versions now, post what changed, and wait until that is done."""
    from bot.cli.sweep_driver import sweep_now
    from bot.jobs import default_matrix
    from bot.settings import ServerSettings

    settings, matrix = ServerSettings.load(), default_matrix()
    with open_for_writing(may_be_new=True) as database:
        sweep_now(settings, matrix, database)


tokens = typer.Typer(help="Add, list and revoke the runners' tokens.", no_args_is_help=True)
Name = Annotated[str, typer.Argument(help="The token's name, such as the runner's host name.")]


@tokens.command()
def add(name: Name) -> None:
    """Print a new token, for a runner's COMPILE_TRIAGE_RUNNER_TOKEN. It can't be shown again."""
    from bot.store.runners import add_token

    with open_for_writing(may_be_new=True) as database, database.begin() as session:
        token = add_token(session, _valid_token_name(name))
    if token is None:
        raise UnusableInputError(f"the name {name} is taken")
    print(token)


@tokens.command("list")
def list_all() -> None:
    """List each token's name, the day it was added, and whether it is suspended."""
    from bot.store.runners import all_tokens, suspended_tokens

    with open_for_reading() as database, database() as session:
        suspended = suspended_tokens(session)
        for token in all_tokens(session):
            state = "\tsuspended" if token.name in suspended else ""
            print(f"{token.name}\tadded {token.created_at:%Y-%m-%d}{state}")


@tokens.command()
def confirm(name: Name) -> None:
    """Reactivate a token that `restore` has suspended."""
    from bot.store.runners import confirm_token

    with open_for_writing() as database, database.begin() as session:
        if not confirm_token(session, _valid_token_name(name)):
            raise UnusableInputError(f"no suspended token is named {name}")
    print(f"Confirmed {name}.")


@tokens.command()
def revoke(name: Name) -> None:
    """Revoke a token. Its runner's job goes to another runner when the lease expires."""
    from bot.settings import StoreSettings
    from bot.store import journal
    from bot.store.runners import LOCAL, revoke_token

    if _valid_token_name(name) == LOCAL:
        raise UnusableInputError(
            "that is the built-in token: delete HOME/link/token or change RUNNER_TOKEN, and restart"
        )
    with open_for_writing() as database:
        with database.begin() as session:
            digest = revoke_token(session, _valid_token_name(name))
        if digest is None:
            raise UnusableInputError(f"no token is named {name}; `compile-triage tokens list` names them")
        journal.record(database, StoreSettings.load(), journal.TokenRevoked(digest=digest))
    print(f"Revoked {name}.")


def _valid_token_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,100}", name.strip(), re.ASCII):
        raise UnusableInputError("a token's name is up to 100 letters, digits, dots, dashes and underscores")
    return name.strip().lower()


def check(
    candidate: Annotated[
        str, typer.Argument(metavar="PACKAGE=VERSION", help="Such as torch=2.9.0 or diffusers=0.36.0rc1.")
    ],
    index_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The index of a torch candidate. Default: PyTorch's test index."),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="Run the scripts for this device. Default: cpu.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a line of JSON for each issue.")] = False,
) -> None:
    """Report which stored issues a release candidate fixes, and which it brings back. Posts nothing."""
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
    from workers.sweep.change_check import candidate_effect
    from workers.sweep.shared_executor import SweepExecutor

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
    """Return the name, open state, job and findings of each issue whose script fails reliably on `device`."""
    from bot.store.sweeps.schedule import current_repro_jobs, is_of_a_test, reliable_baselines
    from bot.store.tables import IssueRow, JobRow
    from workers.schema.triage import Findings, Job

    stored = []
    with open_for_reading() as database, database() as session:
        scripts = current_repro_jobs(None).where(~is_of_a_test())
        for head, cell in reliable_baselines(session, JobRow.id.in_(scripts.correlate(None))):
            if cell.device == device:
                row, issue = session.get_one(JobRow, head.id), session.get_one(IssueRow, head.issue_id)
                job = Job.model_validate(row.job)
                job = job.model_copy(update={"matrix": job.matrix.model_copy(update={"device": device})})
                stored.append((issue.source, issue.is_open, job, Findings.model_validate(row.findings)))
    return stored
