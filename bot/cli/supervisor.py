"""Keeping the processes of `serve` running, and ending them with it."""

import logging
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from billiard.util import set_pdeathsig

POLL_SECONDS = 0.2
GRACE_SECONDS = 8
LONGEST_PAUSE_SECONDS = 60

log = logging.getLogger(__name__)


def _end_with(parent: int) -> None:
    set_pdeathsig(signal.SIGKILL)
    if os.getppid() != parent:  # it was killed just after the fork
        os._exit(1)


class Child:
    def __init__(
        self, name: str, command: Sequence[str], environment: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self._command = command
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._start_at = 0.0
        self._pause = 0.5

    def start(self) -> None:
        self._start_at = time.monotonic()
        self._process = subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=2,  # all that a child says is log
            start_new_session=True,  # Ctrl-C reaches us alone, and we end the children in order
            preexec_fn=partial(_end_with, os.getpid()),
        )

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def status(self) -> int | None:
        return self._process.poll() if self._process else None

    def keep_running(self) -> None:
        if self._process is None:
            if time.monotonic() >= self._start_at:
                self.start()
        elif (status := self.status()) is not None:
            self.reap()
            ran_well = time.monotonic() - self._start_at > LONGEST_PAUSE_SECONDS
            self._pause = 1 if ran_well else min(self._pause * 2, LONGEST_PAUSE_SECONDS)
            self._start_at = time.monotonic() + self._pause
            log.error("%s ended with status %d; starting it again in %d s", self.name, status, self._pause)

    def ask_to_stop(self) -> None:
        if self._process:
            self._process.terminate()

    def reap(self) -> None:
        if self._process is None:
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with whatever it left behind
        self._process.wait()
        self._process = None


def supervise(leader: Child, others: Sequence[Child]) -> int:
    """Run until a signal, or until the leader ends. The others are started again. Gives the exit status."""
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _: signals.append(received))
    try:
        leader.start()
        while not signals:
            if (status := leader.status()) is not None:
                return status if status >= 0 else 1
            for child in others:
                child.keep_running()
            time.sleep(POLL_SECONDS)
        return 0
    finally:
        # The leader last: a runner hands its job back through the web process.
        for group in (others, [leader]):
            for child in group:
                child.ask_to_stop()
            for child in group:
                child.reap()
