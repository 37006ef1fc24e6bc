"""A cgroup for each sandbox, by which the kernel enforces its memory limit. All lie beneath our own."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

ROOT = Path("/sys/fs/cgroup")
LEAF = "compile-triage"  # under cgroup v2, where our own processes go
SANDBOX_PREFIX = "compile-triage-sandbox-"  # then the id of the process that made it
REMOVAL_SECONDS = 5  # killed processes take a moment to give their memory back

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Cgroup:
    folder: Path
    is_v2: bool

    def limit_memory(self, size: int) -> None:
        (self.folder / ("memory.max" if self.is_v2 else "memory.limit_in_bytes")).write_text(str(size))
        # v2 limits swap alone, and v1 the two together. A kernel that counts no swap has neither file.
        swap = self.folder / ("memory.swap.max" if self.is_v2 else "memory.memsw.limit_in_bytes")
        if swap.exists():
            swap.write_text(str(0 if self.is_v2 else size))

    def add(self, pid: int) -> None:
        """The process's later children are in it too."""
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
        """Those that a killed runner left."""
        for name in os.listdir(self.folder):  # noqa: PTH208 (a glob fails on a cgroup that goes meanwhile)
            maker = re.match(rf"{SANDBOX_PREFIX}(\d+)-", name)
            if maker and not psutil.pid_exists(int(maker[1])):
                with suppress(OSError):  # its processes are still ending, or another runner was quicker
                    (self.folder / name).rmdir()


@cache
def parent_cgroup() -> Cgroup | None:
    """The cgroup in which we may make others with memory limits, if there is one."""
    try:
        parent = _own_cgroup()
        with parent.child(2**30) as probe:
            probe.ran_out_of_memory()
    except OSError as error:
        log.debug("No cgroup is to be had: %s", error)
        return None
    return parent


@contextmanager
def sandbox_cgroup(memory_bytes: int) -> Iterator[Cgroup | None]:
    """A new cgroup with that limit, which is removed afterwards; or None if none is to be had."""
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
    """v2 gives a controller only to the children of a cgroup without processes, so we step into a leaf."""
    if "memory" not in (folder / "cgroup.controllers").read_text().split():
        raise OSError(f"{folder} has no memory controller")
    if {*(folder / "cgroup.procs").read_text().split()} - {str(os.getpid())}:
        raise OSError(f"{folder} is shared with other processes")
    (folder / LEAF).mkdir(exist_ok=True)
    Cgroup(folder / LEAF, is_v2=True).add(os.getpid())
    (folder / "cgroup.subtree_control").write_text("+memory")
