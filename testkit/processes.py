"""Real processes for a test: started in a folder of their own, watched through /proc, and ended."""

import logging
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import redis
import requests
from werkzeug.serving import make_server

from bot.cli.processes import command_line
from testkit.samples import signed

ROOT = Path(__file__).parents[1]
_reservations = []


def free_port():
    """Return a port that the system won't hand to anyone else, even while its server is being restarted."""
    # A socket that is bound but not listening holds the port. A server with SO_REUSEADDR can still use it.
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    _reservations.append(reservation)
    return reservation.getsockname()[1]


def wait_until(condition, seconds=120):
    """The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while True:
        with suppress(requests.ConnectionError, redis.ConnectionError, FileNotFoundError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)


def descendants(pid):
    """Return the ids of a process's children, their children, and so on."""
    children = _read_if_alive(pid, f"task/{pid}/children").split()
    return [each for child in children for each in (int(child), *descendants(child))]


def is_alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    return False


def read_proc(pid, name):
    return Path(f"/proc/{pid}/{name}").read_text(errors="replace")


def _read_if_alive(pid, name):
    """Return a file of /proc, or "" if the process has ended since it was listed."""
    with suppress(FileNotFoundError, ProcessLookupError):
        return read_proc(pid, name)
    return ""


def child_running(serve, command):
    """Return the id of the process below `serve` that runs this subcommand, or None."""
    for pid in descendants(serve.pid):
        if f"\0{command}\0" in _read_if_alive(pid, "cmdline"):
            return pid
    return None


def serve_in_thread(app):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server, f"http://127.0.0.1:{server.port}"


def for_this_checkout(environment):
    return {**environment, "PYTHONPATH": str(ROOT)}


class Processes:
    def __init__(self, folder):
        self.port = free_port()
        self.address = f"http://127.0.0.1:{self.port}"
        self._folder = folder
        self._log = folder / "log"
        self._log.touch()
        self._started = []

    def start(self, command, env=os.environ, **options):
        with self._log.open("a") as log:
            process = subprocess.Popen(
                command,
                cwd=self._folder,
                env=for_this_checkout(env),
                stdout=log,
                stderr=log,
                start_new_session=True,
                **options,
            )
        self._started.append(process)
        return process

    def start_command(self, *arguments, **options):
        return self.start(command_line(*arguments), **options)

    def start_serve(self, **options):
        process = self.start_command("serve", "--port", str(self.port), **options)
        self.wait_for_web()
        return process

    def start_redis(self, port=None):
        port = port or free_port()
        process = self.start(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""])
        wait_until(lambda: redis.Redis("127.0.0.1", port, retry=None).ping())
        return process, f"redis://127.0.0.1:{port}/0"

    def wait_for_web(self):
        wait_until(lambda: requests.get(f"{self.address}/healthz", timeout=60).ok)

    def deliver(self, event):
        delivery = signed(event.payload, event.name, event.guid)
        event.arrived = requests.post(f"{self.address}/webhook", **delivery, timeout=60).status_code == 202
        return event.arrived

    def log(self):
        return self._log.read_text()

    def end_all(self):
        for process in reversed(self._started):
            kill(process)


def kill(process):
    """With its children, as when a machine is lost."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
