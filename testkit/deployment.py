"""The bot as an operator runs it, in real processes: Redis, web, control workers, a clock and two runners."""

import os
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import requests
from sqlalchemy import func, select

from bot.cli.processes import command_line
from bot.store.database import connect, engine_of
from bot.store.runners import add_token
from bot.store.tables import DeliveryRow, IssueRow, JobRow, OrphanRow
from testkit import samples
from testkit.github_server import GitHub
from testkit.github_shapes import APP_ID
from testkit.processes import Processes, for_this_checkout, free_port, kill, serve_in_thread, wait_until
from workers.settings import PREFIX

RUNNERS = ("runner-1", "runner-2")


def least_settings(folder, key, github):
    return {
        "HOME": folder / "home",
        "WEBHOOK_SECRET": samples.SECRET,
        "APP_ID": APP_ID,
        "PRIVATE_KEY": samples.pem(key),
        "GITHUB_URL": github.address,
        "OWNERS": "someone, acme",
        "TRUST_SCRIPTS": os.geteuid() != 0,  # only root has a second account to run the tests' scripts under
        # Half a day away, so that no test meets the nightly sweep because of the hour at which it runs.
        "SWEEP_HOUR": f"{datetime.now(UTC) + timedelta(hours=12):%H:%M}",
    }


def environment(settings):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(PREFIX)}
    return inherited | {PREFIX + name: str(value) for name, value in settings.items()}


class Deployment:
    def __init__(self, folder, database_url=None, controls=("control",), runners=RUNNERS, **settings):
        key = samples.new_key(bits=2048)
        self.github = GitHub(key)
        self._github_server, self.github.address = serve_in_thread(self.github.app)
        self.processes = Processes(folder)
        self.running = {}
        database_url = database_url or f"sqlite:///{folder}/triage.db"
        self.database = connect(database_url)
        self._redis_port = free_port()
        self.broker_url = f"redis://127.0.0.1:{self._redis_port}/0"
        link = {"BROKER_URL": self.broker_url}
        bot = environment(
            least_settings(folder, key, self.github) | link | {"DATABASE_URL": database_url} | settings
        )
        self._bot, self._bot_names = bot, ("web", "clock", *controls)
        self._recipes = {
            "web": (command_line("web", "--port", str(self.processes.port)), bot),
            "clock": (command_line("clock"), bot),
            **dict.fromkeys(controls, (command_line("control"), bot)),
        }
        with self.database.begin() as session:
            self.tokens = {name: add_token(session, name) for name in runners}
        for name, token in self.tokens.items():
            own = link | {"HOME": folder / name, "BOT_URL": self.processes.address, "RUNNER_TOKEN": token}
            self._recipes[name] = ([sys.executable, "-m", "testkit.fake_runner"], environment(own))

    def __enter__(self):
        try:
            self.wait_until_well()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.processes.end_all()
        self._github_server.shutdown()
        engine_of(self.database).dispose()

    def revive(self):
        """What a process manager does."""
        for name in ("redis", *self._recipes):
            if name not in self.running or self.running[name].poll() is not None:
                self.running[name] = self._start(name)

    def kill(self, name):
        kill(self.running[name])

    def kill_bot(self):
        for name in self._bot_names:
            self.kill(name)

    def operate(self, *arguments):
        """Runs a command of the operator's."""
        command = command_line(*map(str, arguments))
        done = subprocess.run(command, env=for_this_checkout(self._bot), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    def health(self):
        return requests.get(f"{self.processes.address}/healthz", timeout=60)

    def wait_until_well(self):
        self.revive()
        wait_until(lambda: self.health().json()["status"] == "ok")

    def deliver(self):
        """Like GitHub, it tries each delivery once."""
        while self.github.outbox:
            with suppress(requests.ConnectionError):
                self.processes.deliver(self.github.outbox.popleft())

    def is_idle(self):
        owed = {
            DeliveryRow: ["pending"],
            JobRow: ["queued", "running"],
            IssueRow: ["publishing"],
            OrphanRow: ["owed", "held"],
        }
        # One statement, or work could slip from a table not yet counted into one counted already.
        counts = [
            select(func.count()).where(table.state.in_(states)).scalar_subquery()
            for table, states in owed.items()
        ]
        with self.database() as session:
            return not any(session.execute(select(*counts)).one()) and not self.github.outbox

    def settle(self, until=lambda: True, seconds=120):
        def step():
            self.revive()
            self.deliver()
            return until() and self.is_idle()

        wait_until(step, seconds)

    def _start(self, name):
        if name == "redis":
            return self.processes.start_redis(self._redis_port)[0]
        command, variables = self._recipes[name]
        return self.processes.start(command, variables)
