"""Gives a timed trial the machine to itself, among all runners that share an environments folder."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from workers.environments.cache_dir import locked


@contextmanager
def turn(locks: Path, *, alone: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if locks.is_dir():  # a runner with a local torch alone has no such folder
            # Whoever waits to be alone holds the gate, or others would pass it for ever.
            with locked(locks / "gate", fcntl.LOCK_EX):
                stack.enter_context(locked(locks / "machine", fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
        yield
