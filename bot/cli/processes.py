"""Starts and supervises the bot's long-running processes, and checks that they are set up safely."""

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

HIDDEN_FROM_RUNNERS = {
    *(PREFIX + name for name in ("WEBHOOK_SECRET", "APP_ID", "PRIVATE_KEY", "DATABASE_URL", "GITHUB_TOKEN")),
    f"{PREFIX}OPERATOR_TOKEN",
    *("DATABASE_URL", "PGPASSWORD", "GITHUB_TOKEN", "GH_TOKEN"),
}
SHARED_ACCOUNT = (
    "strangers' scripts would run under an account that can read the App's key. Either start the bot "
    f"as root, which runs them as {PREFIX}SANDBOX_USER; or set {PREFIX}BROKER_URL, and start `worker` under "
    "another account, without the bot's settings; or, if you trust everyone who can open an issue, set "
    f"{PREFIX}TRUST_SCRIPTS=true (docs/security.md)"
)
POLL_SECONDS = 0.2
GRACE_SECONDS = 8  # between SIGTERM and SIGKILL
LONGEST_PAUSE_SECONDS = 60  # before a child that ended is restarted
KEPT_IN_HOME = {"broker_url": "queue", "database_url": "database"}  # what the home holds without each


def start_log(process: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {process} %(levelname)s %(message)s", level=logging.WARNING)
    for package in ("bot", "workers"):
        logging.getLogger(package).setLevel(logging.INFO)


def command_line(*arguments: str) -> list[str]:
    # -P: a folder named `bot` in the working directory must not shadow our package.
    return [sys.executable, "-P", "-m", "bot.cli", *arguments]


def runner_environment() -> dict[str, str]:
    """Return this process's environment variables without the bot's secrets."""
    # Settings are read in any letter case.
    return {name: value for name, value in os.environ.items() if name.upper() not in HIDDEN_FROM_RUNNERS}


def shares_the_bots_account(settings: LinkSettings) -> bool:
    """Return whether the Unix account that would run scripts can read the bot's files or its key."""
    store = settings.home.expanduser() / "store"
    if os.geteuid() == 0:
        user = RunnerSettings.load().sandbox_user
        accounts = [entry.pw_uid for entry in pwd.getpwall() if entry.pw_name == user]
        return store.exists() and store.stat().st_uid in accounts
    # Without BOT_URL, a runner finds the bot through its home, which only the bot's account can read.
    has_the_home = not settings.bot_url or os.access(store, os.R_OK)
    return has_the_home or any(name.upper() == f"{PREFIX}PRIVATE_KEY" for name in os.environ)


def require_a_separate_account(settings: LinkSettings) -> None:
    """Raise UnusableInputError if scripts would run under the bot's account, unless TRUST_SCRIPTS is set."""
    if shares_the_bots_account(settings) and not settings.trust_scripts:
        raise UnusableInputError(SHARED_ACCOUNT)


def _die_with_parent(parent: int) -> None:
    set_pdeathsig(signal.SIGKILL)
    if os.getppid() != parent:  # the parent died before the call above took effect
        os._exit(1)


class Child:
    """A child process that can be restarted, and that dies with this process."""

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
            stdout=2,  # a child only writes logs, so send its stdout to stderr
            start_new_session=True,  # only we get Ctrl-C, so we can stop the children in order
            preexec_fn=partial(_die_with_parent, os.getpid()),
        )

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def status(self) -> int | None:
        """Return the exit status, or None if the process is running, not yet started, or already reaped."""
        return self._process.poll() if self._process else None

    def keep_running(self) -> None:
        """Start the process if it isn't running and its backoff is over. Call this repeatedly."""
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
        """Wait a few seconds for the process to exit, then kill its whole process group."""
        if self._process is None:
            return
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # also kill any processes that it left behind
        self._process.wait()
        self._process = None


def supervise(leader: Child, others: Sequence[Child]) -> int:
    """Run the children until a signal arrives or `leader` exits, and restart any of `others` that exits.

    Then stop them all, and return the leader's exit status, or 0 after a signal.
    """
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
        # Stop the leader last, because a runner hands its job back through the web process.
        for group in (others, [leader]):
            for child in group:
                child.ask_to_stop()
            for child in group:
                child.reap()


@contextmanager
def lock_home(settings: LinkSettings) -> Iterator[None]:
    """Hold the home folder's lock, or raise UnusableInputError if another `serve` has it.

    A second `serve` would take the first one's messages, perhaps with other settings or another schema.
    """
    with _lock_file(settings) as lock:
        if not _try_to_lock(lock, fcntl.LOCK_EX):
            raise UnusableInputError(
                f"another `serve` is running in {settings.home}: stop it, or set another {PREFIX}HOME"
            )
        yield


def require_shared(settings: LinkSettings, *needed: Literal["broker_url", "database_url"]) -> None:
    """Refuse to start if this process could end up with a queue or database that the others don't share.

    Without the `needed` settings, both live in the home folder. On a hosting service each process has its own
    disk, so that is allowed only if `serve` runs in that folder, or the operator has set it explicitly.
    """
    missing = [name for name in needed if not getattr(settings, name)]
    if not missing or _is_serve_running(settings):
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


def _is_serve_running(settings: LinkSettings) -> bool:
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
