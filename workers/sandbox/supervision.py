"""Watches a running sandbox from outside: collects its output, and ends it at a limit."""

import os
import selectors
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from workers.sandbox.cgroups import Cgroup
from workers.schema.reasons import Limit

# The largest observation that the harness can write is well under this.
REPORT_BYTES = 4 << 20
POLL_SECONDS = 0.5
# Below this a trial's memory is estimated: measuring it would take a tenth of a core.
SMALL_BYTES = 2 * 10**9


def memory_of(root: psutil.Process, exact_from: int = 0) -> int:
    """In bytes, each shared page in part, and no file's pages.

    That walks page tables. Where the answer can't reach `exact_from`, the largest process stands for all.
    """
    try:
        folders = [Path("/proc", str(process.pid)) for process in (root, *root.children(recursive=True))]
    except psutil.NoSuchProcess:
        return 0
    resident = {folder: _total(folder / "status", (b"RssAnon", b"RssShmem")) for folder in folders}
    files = _in_memory_files(folders)
    if files + sum(resident.values()) < exact_from:
        return files + max(resident.values())
    # Root without CAP_SYS_PTRACE, as in a container, may not read another user's shares.
    return files + sum(
        _total(folder / "smaps_rollup", (b"Pss_Anon", b"Pss_Shmem")) or resident[folder] for folder in folders
    )


def _total(path: Path, fields: tuple[bytes, ...]) -> int:
    with suppress(OSError):  # the process has just ended
        lines = path.read_bytes().split(b"\n")
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(fields))
    return 0


def _in_memory_files(folders: list[Path]) -> int:
    """A memfd that is written and never mapped is in no process's pages and no scratch disk."""
    sizes = {}
    for folder in folders:
        with suppress(OSError):
            for link in (folder / "fd").iterdir():
                if link.readlink().name.startswith("memfd:"):
                    sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int = 8 * 10**9
    scratch_bytes: int = 2 * 10**9
    processes: int = 4096
    output_bytes: int = REPORT_BYTES


@dataclass(frozen=True)
class ProcessResult:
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
    *,
    scratch_bytes: Callable[[], int] = lambda: 0,
    ending: signal.Signals = signal.SIGKILL,
) -> ProcessResult:
    """Read both streams to their end, then send `ending` to `root`, with which its whole sandbox ends.

    `scratch_bytes` measures the files of a sandbox whose scratch disk has no size of its own.
    """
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
                    limit = "memory-limit"
                elif sum(map(len, collected.values())) > limits.output_bytes:
                    limit = "output-limit"
                elif time.monotonic() >= deadline:
                    limit = "time-limit"
                elif time.monotonic() >= measured + POLL_SECONDS:
                    limit = _measured_limit(root, limits, on_memory, scratch_bytes)
                    measured = time.monotonic()
    finally:
        with suppress(psutil.NoSuchProcess):
            root.send_signal(ending)
    return ProcessResult(bytes(collected[stdout]), bytes(collected[stderr]), limit)


def _measured_limit(
    root: psutil.Process, limits: Limits, on_memory: Callable[[int], None], scratch_bytes: Callable[[], int]
) -> Limit | None:
    memory = memory_of(root, exact_from=min(limits.memory_bytes, SMALL_BYTES))
    on_memory(memory)
    if memory > limits.memory_bytes:
        return "memory-limit"
    return "disk-limit" if scratch_bytes() > limits.scratch_bytes else None
