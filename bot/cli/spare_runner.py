"""A runner for a `sweep` that has no `serve` beside it: a process without the bot's secrets, as ever."""

import logging
import secrets
import threading

from sqlalchemy import delete, exists, select
from werkzeug.serving import BaseWSGIServer, make_server

from bot.cli.accounts import SHARED_ACCOUNT, shares_the_bots_account
from bot.cli.processes import command_line, runner_environment
from bot.cli.supervisor import Child
from bot.settings import ServerSettings
from bot.store.columns import after
from bot.store.database import Database
from bot.store.leases import BEATS_PER_LEASE
from bot.store.runners import LOCAL
from bot.store.tables import RunnerRow
from bot.tasks.dispatch import TaskCall, send_now
from bot.web.app import create_app
from workers.broker import CONTROL_QUEUE, create_celery
from workers.errors import InfrastructureError
from workers.schema.triage import Device
from workers.settings import PREFIX, RunnerSettings

MISSED_BEATS = 2.5

log = logging.getLogger(__name__)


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
                    "the runner has ended; mend the cause, and `sweep` goes on from here"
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
        if shares_the_bots_account(self._settings):
            log.warning(SHARED_ACCOUNT)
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
