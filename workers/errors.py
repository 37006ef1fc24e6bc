"""The errors that end a command, each with a one-line message for the user, and the retry of downloads."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
# The seconds to wait before each retry. They are short because a trial is waiting.
PAUSES = (1, 4)


class UnusableInputError(Exception):
    """The input is invalid or can't be worked on. The command exits with status 2."""


class InfrastructureError(Exception):
    """This machine can't do the work. The command exits with status 1, and the message says how to fix it."""


class DiskFullError(InfrastructureError):
    """The disk is full, so there is no point in going on to other work."""


class DownloadError(Exception):
    """A download failed, but may work on a retry: a dropped connection, a time-out or a server error."""


def retried(what: str, download: Callable[[], T], transient: type[Exception] = DownloadError) -> T:
    """Call `download`, and retry it when it raises `transient`. The last try's error is raised."""
    for pause in PAUSES:
        try:
            return download()
        except transient as error:
            log.warning("The download of %s failed, and is tried again: %s", what, error)
            time.sleep(pause)
    return download()
