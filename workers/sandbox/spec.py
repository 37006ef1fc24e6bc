"""The interface that all sandboxes implement, and the description of what a sandbox contains."""

import os
import resource
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import IO

from workers.sandbox.supervision import Limits, ProcessResult

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"  # Triton 2.1 runs a bare `ldconfig`
PREFIXES = (Path("/usr"), Path("/usr/local"))
SOFTWARE_FOLDERS = {"bin", "sbin", "include", "lib", "lib32", "lib64", "libexec", "share"}
# The loader's cache, the compiler's symlinks, and the CPU's description, from which torch picks kernels.
SYSTEM_FILES = ["/etc/ld.so.cache", "/etc/alternatives", "/sys/devices/system/cpu"]
# A sandbox without its own /proc gets these, which describe the machine but no process.
MACHINE_FILES = ["/proc/cpuinfo", "/proc/meminfo", "/proc/stat"]
FIXED_VARIABLES = {"PATH": SYSTEM_PATH, "HOME": "/tmp", "USER": "sandbox", "LANG": "C.UTF-8"}


@dataclass(frozen=True)
class SandboxSpec:
    """What a sandbox contains beyond the system folders. Mounts and files are keyed by their inner path."""

    read_only: Mapping[str, Path] = field(default_factory=dict)
    writable: Mapping[str, Path] = field(default_factory=dict)  # never for untrusted code
    files: Mapping[str, bytes] = field(default_factory=dict)
    programs: Mapping[str, bytes] = field(default_factory=dict)  # files that may be executed
    variables: Mapping[str, str] = field(default_factory=dict)
    devices: Sequence[Path] = ()


class Sandbox(ABC):
    name = ""
    user = ""
    can_fork = False  # whether `start_forking` works
    is_restricted = False  # whether a script has no /tmp, no loopback or no /proc
    can_mount = True  # whether it can mount a folder that its user can't reach on the host

    def shortcomings(self) -> list[str]:
        """Describe each feature that this sandbox lacks here, for `doctor` and the runner's log."""
        return []

    @abstractmethod
    def run(
        self,
        command: Sequence[str],
        contents: SandboxSpec,
        limits: Limits,
        stdin: bytes = b"",
        on_memory: Callable[[int], None] = lambda memory: None,
    ) -> ProcessResult:
        """Run the command until it exits or hits a limit. None of its processes outlives this call.

        `on_memory` is called regularly with the bytes in use, and may raise to stop the command.
        """

    def start_forking(
        self, command: Sequence[str], contents: SandboxSpec, limits: Limits, stdin: int
    ) -> subprocess.Popen[bytes]:
        """Start trusted code that may create nested sandboxes. They all end when it ends."""
        raise NotImplementedError(f"{self.name} can't hold other sandboxes")


@cache
def system_folders() -> list[Path]:
    """Return the folders of installed software, which every sandbox may read.

    This is not all of /usr: people keep settings in /usr/local/etc, and checkouts with keys in /usr/src.
    """
    folders = [Path(name) for name in ("/bin", "/sbin", "/lib", "/lib64")]
    for prefix in filter(Path.is_dir, PREFIXES):
        for folder in sorted(prefix.iterdir()):
            # For example /usr/local/cuda.
            is_a_package = any(os.access(folder / name, os.X_OK) for name in ("lib", "lib64"))
            if folder.name in SOFTWARE_FOLDERS or (is_a_package and folder not in PREFIXES):
                folders.append(folder)
    return [folder for folder in folders if folder.exists()]


def is_system_path(path: Path) -> bool:
    """Return whether the path is in the system folders, which every sandbox can read."""
    return path in PREFIXES or any(map(path.is_relative_to, system_folders()))


def with_rlimits(command: Sequence[str], limits: Limits, *, caps_processes: bool = True) -> list[str]:
    # The limit on a file's size also applies to a memfd, which may be as large as the memory.
    flags = ["--core=0", f"--fsize={max(limits.scratch_bytes, limits.memory_bytes)}"]
    if caps_processes:
        # Asking for more than our own hard limit would keep the sandbox from starting.
        _, hard = resource.getrlimit(resource.RLIMIT_NPROC)
        processes = limits.processes if hard == resource.RLIM_INFINITY else min(limits.processes, hard)
        flags.append(f"--nproc={processes}")
    return ["prlimit", *flags, "--", *command]


@contextmanager
def lent_to(user: int, writable: Mapping[str, Path]) -> Iterator[None]:
    """Let the user write to the folders during the block, and then take ownership of everything in them."""
    folders = list(writable.values())
    if not folders:
        yield
        return
    subprocess.run(["find", *folders, "-type", "d", "-exec", "chown", str(user), "{}", "+"], check=True)
    try:
        yield
    finally:
        subprocess.run(["chown", "-hR", str(os.geteuid()), *folders], check=True)
        subprocess.run(["chmod", "-R", "a+rX,go-w", *folders], check=True)


def in_memory(data: bytes) -> IO[bytes]:
    """Return a memfd with the data, since the sandbox's user may be unable to open any file of ours."""
    file = os.fdopen(os.memfd_create("file"), "w+b")
    file.write(data)
    file.seek(0)
    return file
