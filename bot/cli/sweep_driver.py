"""Sees a sweep through from the command line, with a runner of its own if no `serve` is running."""

import logging
import secrets
import sys
import threading
import time
from collections import deque
from contextlib import closing

from sqlalchemy import delete, exists, select
from werkzeug.serving import BaseWSGIServer, make_server

from bot.cli.processes import Child, command_line, require_a_separate_account, runner_environment
from bot.github.app import GitHubApp
from bot.settings import ServerSettings
from bot.store.columns import after
from bot.store.database import Database
from bot.store.leases import BEATS_PER_LEASE
from bot.store.marks import is_paused
from bot.store.runners import LOCAL
from bot.store.sweeps.results import failed_checks, unwatched_tests
from bot.store.sweeps.schedule import running_sweep
from bot.store.tables import ChangeRow, IssueRow, RegressionRow, RunnerRow, SweepRow
from bot.tasks.dispatch import Context, TaskCall, send_now
from bot.tasks.sweep import advance, begin, send_owed_writes
from bot.tasks.worker import TASKS
from bot.web.app import create_app
from workers.broker import CONTROL_QUEUE, create_celery
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.triage import Device, Matrix
from workers.settings import PREFIX, RunnerSettings

MISSED_BEATS = 2.5

POLL_SECONDS = 0.2
# Of GitHub's refusals, the command sits out so many. After them a write is left to the bot.
PATIENCE = 3


class SpareRunner:
    def __init__(self, settings: ServerSettings, database: Database, device: Device) -> None:
        self._settings, self._database, self._device = settings, database, device
        self._server: BaseWSGIServer | None = None
        self._child: Child | None = None

    def start_if_needed(self) -> None:
        """Raises InfrastructureError if there is no runner to be had."""
        settings = self._settings
        if self._child:
            if self._child.status() is not None:
                raise InfrastructureError(
                    "the runner has ended; fix the cause, and `sweep` goes on from here"
                )
        elif not settings.broker_url:
            if not self._has_seen_a_runner(MISSED_BEATS * settings.lease_seconds / BEATS_PER_LEASE):
                self._start()
        # As with `serve`, a bot that has a broker never runs scripts on its own machine.
        elif not self._has_seen_a_runner(settings.lease_seconds):
            raise InfrastructureError(
                f"no {self._device} runner is there; start one, and `sweep` goes on from here"
            )

    def close(self) -> None:
        if self._child and self._server:
            ours = (RunnerRow.token == LOCAL, RunnerRow.name.endswith(f":{self._child.pid}"))
            self._child.ask_to_stop()
            self._child.reap()
            self._server.shutdown()
            with self._database.begin() as session:
                session.execute(delete(RunnerRow).where(*ours))

    def _has_seen_a_runner(self, seconds: float) -> bool:
        live = exists().where(RunnerRow.device == self._device, RunnerRow.beat_at > after(-seconds))
        with self._database() as session:
            return bool(session.scalar(select(live)))

    def _start(self) -> None:
        RunnerSettings.load()
        require_a_separate_account(self._settings)
        token, send = secrets.token_urlsafe(), send_now(create_celery(self._settings))

        def wake_only(call: TaskCall) -> None:  # the command looks for its own work
            if call.queue != CONTROL_QUEUE:
                send(call)

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        app = create_app(self._settings, token, self._database, wake_only)
        self._server = make_server("127.0.0.1", 0, app, threaded=True)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()
        link = {f"{PREFIX}BOT_URL": f"http://127.0.0.1:{self._server.port}", f"{PREFIX}RUNNER_TOKEN": token}
        self._child = Child("the runner", command_line("worker"), runner_environment() | link)
        self._child.start()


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
        lines += [f"{name}: {why}" for name, why in unwatched_tests(session)]
    lines += [f"{name}: not swept: {row.note}" for name, row in failed]
    if unwritten:
        lines.append(
            f"{unwritten} issues wait for a write to GitHub, which the bot or the next sweep will make."
        )
    # A reason may quote a stranger, whose escape codes must not reach the terminal.
    print(
        "\n".join(
            "".join(character if character.isprintable() else " " for character in line) for line in lines
        )
    )
    if failed and not sweep.checked:
        error = InfrastructureError if failed[0][1].failures else UnusableInputError
        raise error("no repro could be checked")
