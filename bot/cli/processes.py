"""What the long-running commands share: their log and command line, a runner's environment and account.

Keeping the processes of `serve` running, and ending them with it.

Whether the bot's processes can find each other's queue and database in their home.
"""

import fcntl
import logging
import os
import pwd
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Literal, TextIO

from billiard.util import set_pdeathsig

from workers.errors import UnusableInputError
from workers.link import LinkSettings
from workers.settings import PREFIX, RunnerSettings

log = logging.getLogger(__name__)

KEPT_FROM_RUNNERS = {
    *(PREFIX + name for name in ("WEBHOOK_SECRET", "APP_ID", "PRIVATE_KEY", "DATABASE_URL", "GITHUB_TOKEN")),
    f"{PREFIX}OPERATOR_TOKEN",
    *("DATABASE_URL", "PGPASSWORD", "GITHUB_TOKEN", "GH_TOKEN"),
}
SHARED_ACCOUNT = (
    "strangers' scripts would run under an account that can read the App's key. The ways out: start the bot "
    f"as root, which runs them as {PREFIX}SANDBOX_USER; or set {PREFIX}BROKER_URL, and start `worker` under "
    "another account, without the bot's settings; or, if you trust everyone who can open an issue, set "
    f"{PREFIX}TRUST_SCRIPTS=true (docs/security.md)"
)


def start_log(process: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {process} %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("bot", "workers"):
        logging.getLogger(package).setLevel(logging.INFO)


def command_line(*arguments: str) -> list[str]:
    # -P: a folder named `bot` in the working directory must not stand in for ours.
    return [sys.executable, "-P", "-m", "bot.cli", *arguments]


def runner_environment() -> dict[str, str]:
    # Settings are read in any letter case.
    return {name: value for name, value in os.environ.items() if name.upper() not in KEPT_FROM_RUNNERS}


def shares_the_bots_account(settings: LinkSettings) -> bool:
    """Return whether scripts would run as the bot. Only root can run them as another user than itself."""
    store = settings.home.expanduser() / "store"
    if os.geteuid() == 0:
        user = RunnerSettings.load().sandbox_user
        accounts = [entry.pw_uid for entry in pwd.getpwall() if entry.pw_name == user]
        return store.exists() and store.stat().st_uid in accounts
    # Without an address a runner finds the bot through its home, which only the bot's account can read.
    has_the_home = not settings.bot_url or os.access(store, os.R_OK)
    return has_the_home or any(name.upper() == f"{PREFIX}PRIVATE_KEY" for name in os.environ)


def require_a_separate_account(settings: LinkSettings) -> None:
    """Raise UnusableInputError if a script that broke out of the sandbox could read the App's key."""
    if shares_the_bots_account(settings) and not settings.trust_scripts:
        raise UnusableInputError(SHARED_ACCOUNT)


POLL_SECONDS = 0.2
GRACE_SECONDS = 8
LONGEST_PAUSE_SECONDS = 60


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


KEPT_IN_HOME = {"broker_url": "queue", "database_url": "database"}  # where that setting is missing


@contextmanager
def alone_in_home(settings: LinkSettings) -> Iterator[None]:
    """A second `serve` would take the first one's messages, with settings and perhaps a schema of its own."""
    with _lock_file(settings) as lock:
        if not _try_to_lock(lock, fcntl.LOCK_EX):
            raise UnusableInputError(
                f"another `serve` is running in {settings.home}: stop it, or set another {PREFIX}HOME"
            )
        yield


def require_shared(settings: LinkSettings, *needed: Literal["broker_url", "database_url"]) -> None:
    """Keep a process that is started by itself, as from a Procfile, from quietly using state of its own.

    On a hosting service each process has its own disk. So the home stands in for a missing setting only if
    `serve` runs there, or if the operator has named it.
    """
    missing = [name for name in needed if not getattr(settings, name)]
    if not missing or _has_a_serve(settings):
        return
    names = " and ".join(PREFIX + name.upper() for name in missing)
    kept = " and ".join(KEPT_IN_HOME[name] for name in missing)
    problem = f"without {names}, this process has its own {kept} in {settings.home}"
    if "home" not in settings.model_fields_set:
        raise UnusableInputError(
            f"{problem}, which the bot's other processes may never see. Set {names} for all of them; "
            f"or, on one machine, give them one {PREFIX}HOME, or run `serve`"
        )
    log.warning("%s: the bot works only if all its processes share that folder", problem)


def _has_a_serve(settings: LinkSettings) -> bool:
    with _lock_file(settings) as lock:
        return not _try_to_lock(lock, fcntl.LOCK_SH)


def _lock_file(settings: LinkSettings) -> TextIO:
    return (settings.private_folder("link") / "serve.lock").open("a")


def _try_to_lock(lock: TextIO, mode: int) -> bool:
    try:
        fcntl.flock(lock, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
