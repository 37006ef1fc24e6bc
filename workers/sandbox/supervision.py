"""Enforces a running sandbox's limits from outside, and collects its output.

Memory is polled. Where possible each sandbox also gets a cgroup, so that the kernel enforces the limit.
"""

import logging
import os
import re
import selectors
import signal
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from workers.schema.reasons import Limit

log = logging.getLogger(__name__)

ROOT = Path("/sys/fs/cgroup")
LEAF = "compile-triage"  # under cgroup v2, the child cgroup that the runner itself moves into
SANDBOX_PREFIX = "compile-triage-sandbox-"  # followed by the id of the process that created it
REMOVAL_SECONDS = 5  # killed processes take a moment to give their memory back
# The largest observation that the harness can write is well under this.
REPORT_BYTES = 4 << 20
POLL_SECONDS = 0.5
# Below this, a trial's memory is only estimated, because measuring it exactly takes a tenth of a core.
SMALL_BYTES = 2 * 10**9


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
    limit: Limit | None = None  # the limit at which it was killed, if any
    status: int = 0

    @property
    def complaint(self) -> str:
        """Return the last line of stderr, for use in an error message."""
        return self.stderr.decode(errors="replace").strip().rpartition("\n")[2][:500]


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    is_v2: bool

    def limit_memory(self, size: int) -> None:
        (self.folder / ("memory.max" if self.is_v2 else "memory.limit_in_bytes")).write_text(str(size))
        # v2 limits swap alone, and v1 memory plus swap. Without swap accounting neither file exists.
        swap = self.folder / ("memory.swap.max" if self.is_v2 else "memory.memsw.limit_in_bytes")
        if swap.exists():
            swap.write_text(str(0 if self.is_v2 else size))

    def add(self, pid: int) -> None:
        """Move a process into this cgroup. The children that it starts afterwards are in it too."""
        try:
            (self.folder / "cgroup.procs").write_text(str(pid))
        except ProcessLookupError:
            pass  # it has ended already
        except OSError as error:
            log.warning("A process can't join %s, so its memory is only measured: %s", self.folder, error)

    def ran_out_of_memory(self) -> bool:
        events = (self.folder / ("memory.events" if self.is_v2 else "memory.oom_control")).read_text()
        return bool(re.search(r"^oom_kill [1-9]", events, re.MULTILINE))

    @contextmanager
    def child(self, memory_bytes: int) -> Iterator["Cgroup"]:
        self._remove_orphans()
        folder = tempfile.mkdtemp(prefix=f"{SANDBOX_PREFIX}{os.getpid()}-", dir=self.folder)
        child = Cgroup(Path(folder), self.is_v2)
        try:
            child.limit_memory(memory_bytes)
            yield child
        finally:
            child._remove()

    def _remove(self) -> None:
        deadline = time.monotonic() + REMOVAL_SECONDS
        while True:
            try:
                return self.folder.rmdir()
            except OSError as error:
                if time.monotonic() > deadline:
                    log.warning("The cgroup %s is left behind: %s", self.folder, error.strerror)
                    return None
            time.sleep(0.005)

    def _remove_orphans(self) -> None:
        """Remove the sandbox cgroups that a killed runner left behind."""
        for name in os.listdir(self.folder):  # noqa: PTH208 (a glob fails on a cgroup that goes meanwhile)
            creator = re.match(rf"{SANDBOX_PREFIX}(\d+)-", name)
            if creator and not psutil.pid_exists(int(creator[1])):
                with suppress(OSError):  # its processes are still ending, or another runner was quicker
                    (self.folder / name).rmdir()


@cache
def parent_cgroup() -> Cgroup | None:
    """Return the cgroup in which we may create memory-limited children, or None if there is none.

    Under cgroup v2, the first call may move this process into the child cgroup LEAF.
    """
    try:
        parent = _own_cgroup()
        with parent.child(2**30) as probe:
            probe.ran_out_of_memory()
    except OSError as error:
        log.debug("No cgroup is available: %s", error)
        return None
    return parent


@contextmanager
def sandbox_cgroup(memory_bytes: int) -> Iterator[Cgroup | None]:
    """Yield a temporary cgroup with this memory limit, or None if one can't be created."""
    with ExitStack() as stack:
        parent, cgroup = parent_cgroup(), None
        try:
            cgroup = stack.enter_context(parent.child(memory_bytes)) if parent else None
        except OSError as error:
            log.warning("A sandbox gets no cgroup, so its memory is only measured: %s", error)
        yield cgroup


def _own_cgroup() -> Cgroup:
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    paths = {controllers: path.lstrip("/") for _, controllers, path in lines}
    if "memory" in paths:
        folder = ROOT / "memory" / paths["memory"]
        # A container is told its path on the host, but has that cgroup mounted as the root.
        return Cgroup(folder if folder.exists() else ROOT / "memory", is_v2=False)
    own = ROOT / paths.get("", "")
    parent = own.parent if own.name == LEAF else own
    if "memory" not in (parent / "cgroup.subtree_control").read_text().split():
        _enable_memory_controller(parent)
    return Cgroup(parent, is_v2=True)


def _enable_memory_controller(folder: Path) -> None:
    """Move this process into a child cgroup, and enable memory limits, which v2 allows only after that."""
    if "memory" not in (folder / "cgroup.controllers").read_text().split():
        raise OSError(f"{folder} has no memory controller")
    if {*(folder / "cgroup.procs").read_text().split()} - {str(os.getpid())}:
        raise OSError(f"{folder} is shared with other processes")
    (folder / LEAF).mkdir(exist_ok=True)
    Cgroup(folder / LEAF, is_v2=True).add(os.getpid())
    (folder / "cgroup.subtree_control").write_text("+memory")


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
    """Collect both streams until they close or a limit is hit, then send the signal `ending` to `root`.

    The result's `status` is always 0, because only the caller can wait for the process.
    `scratch_bytes` measures the disk use of a sandbox whose scratch folder has no size limit of its own.
    """
    collected = {stdout: bytearray(), stderr: bytearray()}
    limit: Limit | None = None
    deadline, measured = time.monotonic() + limits.seconds, time.monotonic()
    try:
        with suppress(OSError):  # if the machine runs out of memory, the kernel kills this first
            Path(f"/proc/{root.pid}/oom_score_adj").write_text("1000")
        with selectors.DefaultSelector() as selector:
            for stream in collected:
                selector.register(stream, selectors.EVENT_READ)
            while selector.get_map() and not limit:
                for key, _ in selector.select(POLL_SECONDS):
                    collected[key.fd] += (chunk := os.read(key.fd, 1 << 16))
                    if not chunk:
                        selector.unregister(key.fd)
                # The kernel kills only one process, which the others would report as the script's crash.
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


def memory_of(root: psutil.Process, exact_from: int = 0) -> int:
    """Return the bytes that a process tree uses, counting shared pages once and ignoring the page cache.

    An exact answer walks page tables, which is slow. So if the total is certainly below `exact_from`, only
    the largest process is counted.
    """
    try:
        folders = [Path("/proc", str(process.pid)) for process in (root, *root.children(recursive=True))]
    except psutil.NoSuchProcess:
        return 0
    resident = {folder: _sum_fields(folder / "status", (b"RssAnon", b"RssShmem")) for folder in folders}
    files = _in_memory_files(folders)
    if files + sum(resident.values()) < exact_from:
        return files + max(resident.values())
    # Fall back to RSS: in a container, root may lack CAP_SYS_PTRACE, and can't read another user's PSS.
    return files + sum(
        _sum_fields(folder / "smaps_rollup", (b"Pss_Anon", b"Pss_Shmem")) or resident[folder]
        for folder in folders
    )


def _sum_fields(path: Path, fields: tuple[bytes, ...]) -> int:
    with suppress(OSError):  # the process has just ended
        lines = path.read_bytes().split(b"\n")
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(fields))
    return 0


def _in_memory_files(folders: list[Path]) -> int:
    """Return the bytes in the processes' memfds, which show in no RSS unless they are mapped."""
    sizes = {}
    for folder in folders:
        with suppress(OSError):
            for link in (folder / "fd").iterdir():
                if link.readlink().name.startswith("memfd:"):
                    sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(sizes.values())
