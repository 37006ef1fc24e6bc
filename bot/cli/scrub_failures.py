"""What `scrub` does about a failure: it costs one issue its verdict, unless the disk is full."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bot.writing.backlog import BacklogEntry
from workers.errors import DiskFullError, InfrastructureError, UnusableInputError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)

log = logging.getLogger(__name__)


@contextmanager
def failing_alone(entry: BacklogEntry) -> Iterator[None]:
    """Record a failure as this issue's error. It is not kept on disk, so the next run tries again."""
    try:
        yield
    except Exception as error:
        if _full_disk_behind(error):
            raise
        if isinstance(error, UnusableInputError):
            entry.error = str(error)
        elif isinstance(error, InfrastructureError):
            entry.error, entry.failed_by = str(error), "machine"
        else:
            log.exception("%s could not be triaged", entry.name)
            entry.error, entry.failed_by = f"compile-triage failed on it with {type(error).__name__}", "crash"


@contextmanager
def stopping_at_a_full_disk() -> Iterator[None]:
    """Every issue would meet it, so it is told once, in one line."""
    try:
        yield
    except Exception as error:
        if full := _full_disk_behind(error):
            raise DiskFullError(f"{full}: make room, and the same command goes on from here") from None
        raise


def drop_unwritable(entries: Sequence[BacklogEntry]) -> None:
    """A verdict that can't be put into words would stop the table and the page, on every run."""
    for entry in entries:
        lines = None
        with failing_alone(entry):
            lines = entry.lines
        if lines is None:
            entry.findings = None


def has_failed(entries: Sequence[BacklogEntry]) -> bool:
    """Whether compile-triage crashed, or this machine could run none of the issues."""
    runnable = [entry for entry in entries if entry.job]
    unrun = [entry for entry in runnable if entry.failed_by == "machine" and not entry.findings]
    ran_nothing = bool(unrun) and len(unrun) == len(runnable)
    return ran_nothing or any(entry.failed_by == "crash" for entry in entries)


def _full_disk_behind(error: BaseException | None) -> str | None:
    """Return which disk is full, if that is the error or led to it."""
    while error:
        if isinstance(error, DiskFullError):
            return str(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return f"the disk under {error.filename} is full" if error.filename else "the disk is full"
        error = error.__context__
    return None
