"""Implements the command `sweep`, which runs one sweep to its end whether or not the bot is running."""

import logging
import secrets
import sys
import threading
import time
from collections import deque
from contextlib import closing

from sqlalchemy import delete, exists, select
from werkzeug.serving import BaseWSGIServer, make_server

from bot.cli.admin import printable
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
from bot.tasks.sweep import advance, begin, send_due_writes
from bot.tasks.worker import TASKS
from bot.web.app import create_app
from workers.broker import CONTROL_QUEUE, create_celery
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.triage import Device, Matrix
from workers.settings import PREFIX, RunnerSettings

MISSED_BEATS = 2.5  # a local runner counts as gone after this many heartbeat intervals
POLL_SECONDS = 0.2
# After a write to GitHub has failed this often, the command stops waiting and leaves it to the bot.
MOST_WRITE_FAILURES = 3


class TemporaryRunner:
    """A local runner that `sweep` starts for itself if no other runner is alive."""

    def __init__(self, settings: ServerSettings, database: Database, device: Device) -> None:
        self._settings, self._database, self._device = settings, database, device
        self._server: BaseWSGIServer | None = None
        self._child: Child | None = None

    def start_if_needed(self) -> None:
        """Start a runner if none is alive. Raise InfrastructureError if ours ended or a broker forbids it."""
        settings = self._settings
        if self._child:
            if self._child.status() is not None:
                raise InfrastructureError("the runner has ended; fix the cause, then run `sweep` to resume")
        elif not settings.broker_url:
            if not self._has_seen_a_runner(MISSED_BEATS * settings.lease_seconds / BEATS_PER_LEASE):
                self._start()
        # As with `serve`, a bot that has a broker never runs scripts on its own machine.
        elif not self._has_seen_a_runner(settings.lease_seconds):
            raise InfrastructureError(
                f"no {self._device} runner is there; start one, then run `sweep` to resume"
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

        def wake_only(call: TaskCall) -> None:  # this command polls for control tasks itself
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
    """Finish any running sweep, then run a new one, post the results to GitHub, and print a summary."""
    calls: deque[TaskCall] = deque()
    context = Context(settings, database, GitHubApp(settings), matrix, calls.append, calls.__len__)
    with closing(TemporaryRunner(settings, database, matrix.device)) as runner:
        # A running or interrupted sweep may use another matrix, so finish it first and then start ours.
        while not (ours := begin(context, nightly=False)):
            _run_to_end(context, runner)
        _run_to_end(context, runner, ours.id)
    unwritten = _make_pending_writes(context, calls)
    _print_summary(database, ours.id, unwritten)


def _run_to_end(context: Context, runner: TemporaryRunner, sweep_id: int | None = None) -> None:
    """Advance the sweep with this id, or else the running one, until it ends."""
    last_printed = ""
    while True:
        advance(context)
        with context.database() as session:
            running = running_sweep(session)
        if running is None or sweep_id not in (None, running.id):
            return
        sweep_id = running.id
        progress = f"Sweep {running.id}: {running.checked} of {running.repros} checked"
        if progress != last_printed:
            print(progress, file=sys.stderr)
            last_printed = progress
        runner.start_if_needed()
        time.sleep(POLL_SECONDS)


def _make_pending_writes(context: Context, calls: deque[TaskCall]) -> int:
    """Make the pending writes to GitHub, and return how many issues are still waiting for one."""
    soon = 2 * context.settings.task_lease_seconds
    while True:
        send_due_writes(context)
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
            if is_paused(session) or all(
                failures >= MOST_WRITE_FAILURES or due > after(soon) for failures, due in owed
            ):
                return len(owed)
        time.sleep(POLL_SECONDS)


def _print_summary(database: Database, sweep_id: int, unwritten: int) -> None:
    """Print what the sweep found. Raise an error if some checks failed and none succeeded."""
    with database() as session:
        sweep, failed = session.get_one(SweepRow, sweep_id), failed_checks(session)
        lines = [
            f"Sweep {sweep.id}: {sweep.checked} of {sweep.repros} repros checked, in {sweep.trials} trials.",
            f"New versions: {', '.join(sweep.versions) or 'none'}.",
        ]
        for row in session.scalars(select(ChangeRow).filter_by(sweep_id=sweep_id).order_by(ChangeRow.id)):
            about = f"{row.package} {row.version}"
            if row.issue_id:
                about = session.get_one(IssueRow, row.issue_id).source
            lines.append(f"{about}: {row.summary}")
        lines += [f"{name}: {why}" for name, why in unwatched_tests(session)]
    lines += [f"{name}: not swept: {row.note}" for name, row in failed]
    if unwritten:
        lines.append(
            f"{unwritten} issues wait for a write to GitHub, which the bot or the next sweep will make."
        )
    print("\n".join(map(printable, lines)))
    if failed and not sweep.checked:
        error = InfrastructureError if failed[0][1].failures else UnusableInputError
        raise error("no repro could be checked")
