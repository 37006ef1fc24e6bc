"""A PostgreSQL server of the tests' own, from the system's package."""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psycopg

from testkit.processes import free_port, wait_until

# PostgreSQL refuses to run as root.
USER = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}


def program(name):
    # Debian keeps the server's programs off PATH.
    folders = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
    found = shutil.which(name, path=os.pathsep.join(folders))
    assert found, "PostgreSQL is missing: run `scripts/setup --tests`"
    return found


class Postgres:
    def __init__(self, *, fsync=False):
        self._folder = tempfile.mkdtemp()  # pytest's own folders are closed to other users
        self._port = free_port()
        self._numbers = itertools.count()
        self._options = ["-h", "127.0.0.1", "-p", str(self._port), "-k", "", *([] if fsync else ["-F"])]
        if USER:
            shutil.chown(self._folder, USER["user"])
        command = [
            program("initdb"),
            "--no-sync",
            "--auth=trust",
            "-U",
            "bot",
            "-E",
            "UTF8",
            "--no-locale",
            "-D",
            ".",
        ]
        subprocess.run(command, cwd=self._folder, check=True, stdout=subprocess.DEVNULL, **USER)
        self.start()

    def start(self):
        command = [program("postgres"), "-D", ".", *self._options]
        self._process = subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL, **USER)
        wait_until(self._answers)

    def crash(self):
        """No checkpoint and no goodbye: the next start recovers from the log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()

    def remove(self):
        self.crash()
        shutil.rmtree(self._folder)

    def new_database(self):
        name = f"triage{next(self._numbers)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://bot:database-password@127.0.0.1:{self._port}/{name}"

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL has ended"
        with suppress(psycopg.OperationalError), psycopg.connect(self._url("postgres")):
            return True
        return False
