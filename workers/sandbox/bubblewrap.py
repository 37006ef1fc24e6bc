"""Runs a command under bubblewrap: unprivileged, offline, read-only, and for a limited time."""

import os
import pwd
import selectors
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from workers.errors import BrokenRunnerError

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
SCRATCH_BYTES = 4 << 30
OUTPUT_BYTES = 1 << 20
# Threads count too, and torch starts several for each core.
PROCESSES = 512 + 16 * (os.cpu_count() or 1)
# The loader's and the compiler's files, and the CPU's description, from which torch picks kernels.
SYSTEM_FILES = ["/etc/ld.so.cache", "/etc/alternatives", "/sys/devices/system/cpu"]


@dataclass(frozen=True)
class Contents:
    """What a sandbox holds beside the system, each by its path inside."""

    read_only: Mapping[str, Path] = field(default_factory=dict)
    writable: Mapping[str, Path] = field(default_factory=dict)  # never for a stranger's code
    files: Mapping[str, bytes] = field(default_factory=dict)
    variables: Mapping[str, str] = field(default_factory=dict)
    gpus: bool = False


@dataclass(frozen=True)
class Finished:
    stdout: bytes
    stderr: bytes
    status: int
    limit: Literal["time", "output"] | None

    @property
    def complaint(self) -> str:
        return self.stderr.decode(errors="replace").strip().rpartition("\n")[2][:500]


class Sandbox:
    def __init__(self, user: str) -> None:
        self.user = user

    @cached_property
    def program(self) -> str:
        found = shutil.which("bwrap") or shutil.which("bwrap", path=SYSTEM_PATH)
        if not found:
            raise BrokenRunnerError("bubblewrap is not installed: run `apt-get install bubblewrap`")
        return found

    @cached_property
    def missing_flags(self) -> list[str]:
        """Builds before 0.8, such as Ubuntu 22.04's, lack these."""
        usage = subprocess.run([self.program, "--help"], capture_output=True, text=True).stdout
        return [flag for flag in ("--disable-userns", "--size") if flag not in usage]

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Started by root, bubblewrap confines nothing, so root becomes another user first."""
        if os.geteuid() != 0:
            return {}
        account = next((entry for entry in pwd.getpwall() if entry.pw_name == self.user), None)
        if account is None or account.pw_uid == 0:
            raise BrokenRunnerError(f"COMPILE_TRIAGE_SANDBOX_USER: {self.user} is no unprivileged user here")
        return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

    def run(self, command: Sequence[str], contents: Contents, seconds: float) -> Finished:
        with ExitStack() as stack:
            files = {path: _in_memory(data, stack) for path, data in contents.files.items()}
            process = subprocess.Popen(
                [*self._arguments(contents, files), *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=list(files.values()),
                cwd="/",
                env={},  # --clearenv alone leaves ours in /proc/1/environ
                **self.identity,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return _collect(process, time.monotonic() + seconds)

    def _arguments(self, contents: Contents, files: Mapping[str, int]) -> list[str]:
        arguments = [self.program, "--unshare-all", "--unshare-user", "--cap-drop", "ALL"]
        arguments += ["--die-with-parent", "--new-session", "--hostname", "sandbox"]
        arguments += [] if "--disable-userns" in self.missing_flags else ["--disable-userns"]
        arguments += _system_mounts()
        size = [] if "--size" in self.missing_flags else ["--size", str(SCRATCH_BYTES)]
        arguments += [
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            *size,
            "--tmpfs",
            "/tmp",
            *size,
            "--tmpfs",
            "/dev/shm",
        ]
        for device in Path("/dev").glob("nvidia*") if contents.gpus else []:
            arguments += ["--dev-bind", str(device), str(device)]
        for flag, mounts in (("--ro-bind", contents.read_only), ("--bind", contents.writable)):
            for inside, outside in mounts.items():
                arguments += [flag, str(outside), inside]
        for inside, descriptor in files.items():
            arguments += ["--file", str(descriptor), inside]
        fixed = {"PATH": SYSTEM_PATH, "HOME": "/tmp", "USER": "sandbox", "LANG": "C.UTF-8"}
        for name, value in {**fixed, **contents.variables}.items():
            arguments += ["--setenv", name, value]
        arguments += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]
        return [*arguments, "--", "prlimit", f"--nproc={PROCESSES}", "--core=0", "--"]


def _system_mounts() -> list[str]:
    arguments = ["--ro-bind", "/usr", "/usr"]
    for folder in map(Path, ("/bin", "/sbin", "/lib", "/lib64")):
        if folder.is_symlink():
            arguments += ["--symlink", str(folder.readlink()), str(folder)]
        else:
            arguments += ["--ro-bind-try", str(folder), str(folder)]
    for path in SYSTEM_FILES:
        arguments += ["--ro-bind-try", path, path]
    return arguments


def _in_memory(data: bytes, stack: ExitStack) -> int:
    # The sandbox's user may be unable to reach any file of ours, but it can read a descriptor.
    file = stack.enter_context(os.fdopen(os.memfd_create("file"), "w+b"))
    file.write(data)
    file.seek(0)
    return file.fileno()


def _collect(process: subprocess.Popen[bytes], deadline: float) -> Finished:
    stdout, stderr = bytearray(), bytearray()
    limit: Literal["time", "output"] | None = None
    with selectors.DefaultSelector() as selector:
        for pipe, collected in ((process.stdout, stdout), (process.stderr, stderr)):
            assert pipe
            selector.register(pipe, selectors.EVENT_READ, collected)
        while selector.get_map() and not limit:
            for key, _ in selector.select(deadline - time.monotonic()):
                chunk = os.read(key.fd, 1 << 16)
                key.data.extend(chunk)
                if not chunk:
                    selector.unregister(key.fileobj)
            if len(stdout) + len(stderr) > OUTPUT_BYTES:
                limit = "output"
            elif time.monotonic() >= deadline:
                limit = "time"
    # bubblewrap holds both pipes to its end, so no command can close them and stay.
    if limit:
        process.kill()
    return Finished(bytes(stdout[:OUTPUT_BYTES]), bytes(stderr[:OUTPUT_BYTES]), process.wait(), limit)
