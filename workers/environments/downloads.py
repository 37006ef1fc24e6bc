"""Tries a download again when it fails in a way that may pass."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")
# In seconds, before each further try. Short, since a trial is waiting.
PAUSES = (1, 4)


class DownloadError(Exception):
    """No whole answer came: a dropped connection, a time-out, a server in trouble."""


def retried(what: str, download: Callable[[], T]) -> T:
    """Raises the DownloadError of the last try."""
    for pause in PAUSES:
        try:
            return download()
        except DownloadError as error:
            log.warning("The download of %s failed, and is tried again: %s", what, error)
            time.sleep(pause)
    return download()
