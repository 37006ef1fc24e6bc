"""Whether the bot's processes can find each other's queue and database in their home."""

import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, TextIO

from workers.errors import UnusableInputError
from workers.link import LinkSettings
from workers.settings import PREFIX

KEPT_IN_HOME = {"broker_url": "queue", "database_url": "database"}  # where that setting is missing

log = logging.getLogger(__name__)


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
