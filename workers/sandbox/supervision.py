"""Watches a running sandbox from outside: collects its output, and ends it at a limit."""

import os
import selectors
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil

from workers.sandbox.cgroups import Cgroup
from workers.sandbox.memory import memory_of

# The largest report that the harness can write is well under this.
REPORT_BYTES = 4 << 20
POLL_SECONDS = 0.5
# Below this a trial's memory is estimated: measuring it would take a tenth of a core.
SMALL_BYTES = 2 * 10**9
Limit = Literal["time", "memory", "output"]


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int = 8 * 10**9
    scratch_bytes: int = 2 * 10**9
    processes: int = 4096


@dataclass(frozen=True)
class Finished:
    stdout: bytes
    stderr: bytes
    limit: Limit | None = None
    status: int = 0

    @property
    def complaint(self) -> str:
        return self.stderr.decode(errors="replace").strip().rpartition("\n")[2][:500]


def supervise(
    root: psutil.Process,
    stdout: int,
    stderr: int,
    limits: Limits,
    on_memory: Callable[[int], None],
    cgroup: Cgroup | None = None,
) -> Finished:
    """Read both streams to their end, then kill `root`, with which its whole sandbox ends."""
    collected = {stdout: bytearray(), stderr: bytearray()}
    limit: Limit | None = None
    deadline, measured = time.monotonic() + limits.seconds, time.monotonic()
    try:
        with suppress(OSError):  # if memory runs out between two looks, the kernel picks this first
            Path(f"/proc/{root.pid}/oom_score_adj").write_text("1000")
        with selectors.DefaultSelector() as selector:
            for stream in collected:
                selector.register(stream, selectors.EVENT_READ)
            while selector.get_map() and not limit:
                for key, _ in selector.select(POLL_SECONDS):
                    collected[key.fd] += (chunk := os.read(key.fd, 1 << 16))
                    if not chunk:
                        selector.unregister(key.fd)
                # The kernel kills one process, which the rest would report as the script's own crash.
                if cgroup and cgroup.ran_out_of_memory():
                    limit = "memory"
                elif sum(map(len, collected.values())) > REPORT_BYTES:
                    limit = "output"
                elif time.monotonic() >= deadline:
                    limit = "time"
                elif time.monotonic() >= measured + POLL_SECONDS:
                    on_memory(memory := memory_of(root, exact_from=min(limits.memory_bytes, SMALL_BYTES)))
                    limit, measured = "memory" if memory > limits.memory_bytes else None, time.monotonic()
    finally:
        with suppress(psutil.NoSuchProcess):
            root.kill()
    return Finished(bytes(collected[stdout]), bytes(collected[stderr]), limit)
