"""Seeing a sweep through from the command line. It takes the control tasks' steps itself, as anyone may."""

import sys
import time
from collections import deque
from contextlib import closing

from sqlalchemy import select

from bot.cli.spare_runner import SpareRunner
from bot.github.app import GitHubApp
from bot.settings import ServerSettings
from bot.store.columns import after
from bot.store.database import Database
from bot.store.marks import is_paused
from bot.store.sweeps.problems import blind_probes, failed_checks
from bot.store.sweeps.schedule import running_sweep
from bot.store.tables import ChangeRow, IssueRow, RegressionRow, SweepRow
from bot.tasks.context import Context
from bot.tasks.dispatch import TaskCall
from bot.tasks.sweep.steps import advance, begin, send_owed_writes
from bot.tasks.worker import TASKS
from workers.broker import CONTROL_QUEUE
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.triage import Matrix

POLL_SECONDS = 0.2
# Of GitHub's refusals, the command sits out so many. After them a write is left to the bot.
PATIENCE = 3


def sweep_now(settings: ServerSettings, matrix: Matrix, database: Database) -> None:
    calls: deque[TaskCall] = deque()
    context = Context(settings, database, GitHubApp(settings), matrix, calls.append, calls.__len__)
    with closing(SpareRunner(settings, database, matrix.device)) as runner:
        # One that is under way, or was cut short, may know nothing of this matrix. So ours follows it.
        while not (ours := begin(context, nightly=False)):
            _see_through(context, runner)
        _see_through(context, runner, ours.id)
    unwritten = _write(context, calls)
    _print_account(database, ours.id, unwritten)


def _see_through(context: Context, runner: SpareRunner, sweep_id: int | None = None) -> None:
    told = ""
    while True:
        advance(context)
        with context.database() as session:
            running = running_sweep(session)
        if running is None or running.id != (sweep_id := sweep_id or running.id):
            return
        if told != (progress := f"Sweep {running.id}: {running.checked} of {running.repros} checked"):
            print(told := progress, file=sys.stderr)
        runner.start_if_needed()
        time.sleep(POLL_SECONDS)


def _write(context: Context, calls: deque[TaskCall]) -> int:
    """Gives the number of issues that are still owed something."""
    soon = 2 * context.settings.task_lease_seconds
    while True:
        send_owed_writes(context)
        while calls:
            if (call := calls.popleft()).queue == CONTROL_QUEUE:
                TASKS[call.task](context, *call.arguments)
        with context.database() as session:
            owed = [
                (failures, due_at)
                for table in (IssueRow, RegressionRow)
                for failures, due_at in session.execute(
                    select(table.failures, table.due_at).where(table.due_at.is_not(None))
                )
                if due_at
            ]
            if is_paused(session) or all(failures >= PATIENCE or due > after(soon) for failures, due in owed):
                return len(owed)
        time.sleep(POLL_SECONDS)


def _print_account(database: Database, sweep_id: int, unwritten: int) -> None:
    with database() as session:
        sweep, failed = session.get_one(SweepRow, sweep_id), failed_checks(session)
        lines = [
            f"Sweep {sweep.id}: {sweep.checked} of {sweep.repros} repros checked, in {sweep.trials} trials.",
            f"New versions: {', '.join(sweep.versions) or 'none'}.",
        ]
        for row in session.scalars(select(ChangeRow).filter_by(sweep_id=sweep_id).order_by(ChangeRow.id)):
            about = (
                session.get_one(IssueRow, row.issue_id).source
                if row.issue_id
                else f"{row.package} {row.version}"
            )
            lines.append(f"{about}: {row.summary}")
        lines += [f"{name}: {why}" for name, why in blind_probes(session)]
    lines += [f"{name}: not swept: {row.note}" for name, row in failed]
    if unwritten:
        lines.append(
            f"{unwritten} issues wait for a write to GitHub, which the bot or the next sweep will make."
        )
    # A reason may quote a stranger, whose escape codes must not reach the terminal.
    print("\n".join("".join(each if each.isprintable() else " " for each in line) for line in lines))
    if failed and not sweep.checked:
        error = InfrastructureError if failed[0][1].failures else UnusableInputError
        raise error("no repro could be checked")
