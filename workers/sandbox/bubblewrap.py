"""Starts a command under bubblewrap: unprivileged, offline and read-only."""

import os
import pwd
import resource
import shutil
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import IO, Any

import psutil

from workers.errors import InfrastructureError
from workers.sandbox.cgroups import Cgroup, sandbox_cgroup
from workers.sandbox.supervision import Limits, ProcessResult, supervise

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"  # Triton 2.1 runs a bare `ldconfig`
# The loader's and the compiler's files, and the CPU's description, from which torch picks kernels.
SYSTEM_FILES = ["/etc/ld.so.cache", "/etc/alternatives", "/sys/devices/system/cpu"]
FIXED_VARIABLES = {"PATH": SYSTEM_PATH, "HOME": "/tmp", "USER": "sandbox", "LANG": "C.UTF-8"}

# What --size and --disable-userns do, for a bubblewrap without them. The prelude is root of the sandbox's
# user namespace. It allows one more, and the command runs in that one, with no capability in either.
PRELUDE_FLAGS = [
    *("--uid", "0", "--gid", "0"),
    *("--cap-add", "CAP_SYS_ADMIN", "--cap-add", "CAP_SYS_RESOURCE", "--cap-add", "CAP_SETFCAP"),
]
PRELUDE = """set -e
/bin/mount -n -o remount,nosuid,nodev,size={size} tmpfs /tmp
/bin/mount -n -o remount,nosuid,nodev,size={size} tmpfs /dev/shm
echo 1 >/proc/sys/user/max_user_namespaces
exec /usr/bin/unshare --map-user={user} --map-group={group} -- "$@"
"""


@dataclass(frozen=True)
class SandboxSpec:
    """What a sandbox holds beside the system, each by its path inside."""

    read_only: Mapping[str, Path] = field(default_factory=dict)
    writable: Mapping[str, Path] = field(default_factory=dict)  # never for a stranger's code
    files: Mapping[str, bytes] = field(default_factory=dict)
    programs: Mapping[str, bytes] = field(default_factory=dict)  # files that may be executed
    variables: Mapping[str, str] = field(default_factory=dict)
    devices: Sequence[Path] = ()


class Sandbox:
    def __init__(self, user: str) -> None:
        self.user = user

    @cached_property
    def program(self) -> str:
        found = shutil.which("bwrap") or shutil.which("bwrap", path=SYSTEM_PATH)
        if not found:
            raise InfrastructureError("bubblewrap is not installed: run `apt-get install bubblewrap`")
        return found

    @cached_property
    def is_old(self) -> bool:
        """Whether bubblewrap is from before 0.8, as Ubuntu 22.04's is."""
        usage = subprocess.run([self.program, "--help"], capture_output=True, text=True).stdout
        return "--disable-userns" not in usage

    @cached_property
    def identity(self) -> dict[str, Any]:
        """Started by root, bubblewrap confines nothing, so root becomes another user first."""
        if os.geteuid() != 0:
            return {}
        account = next((entry for entry in pwd.getpwall() if entry.pw_name == self.user), None)
        if account is None or account.pw_uid == 0:
            raise InfrastructureError(
                f"COMPILE_TRIAGE_SANDBOX_USER: {self.user} is no unprivileged user here"
            )
        return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

    def run(
        self,
        command: Sequence[str],
        contents: SandboxSpec,
        limits: Limits,
        stdin: bytes = b"",
        on_memory: Callable[[int], None] = lambda memory: None,
    ) -> ProcessResult:
        flags = ["--die-with-parent", *(PRELUDE_FLAGS if self.is_old else ["--disable-userns"])]
        command = ["prlimit", f"--nproc={_within_our_own_cap(limits.processes)}", "--", *command]
        if self.is_old:
            command = [*self._prelude(limits), *command]
        with (
            sandbox_cgroup(limits.memory_bytes) as cgroup,
            in_memory(stdin) as request,
            self._start(
                command, contents, limits, flags, cgroup, stdin=request, stdout=PIPE, stderr=PIPE
            ) as process,
        ):
            assert process.stdout and process.stderr
            streams = process.stdout.fileno(), process.stderr.fileno()
            finished = supervise(psutil.Process(process.pid), *streams, limits, on_memory, cgroup)
        return replace(finished, status=process.returncode)

    def start_forking(
        self, command: Sequence[str], contents: SandboxSpec, limits: Limits, stdin: int
    ) -> subprocess.Popen[bytes]:
        """Start our own code, which may make sandboxes inside this one. They all end when it ends."""
        return self._start(
            command, contents, limits, ["--as-pid-1"], stdin=stdin, stdout=DEVNULL, stderr=DEVNULL
        )

    def _start(
        self,
        command: Sequence[str],
        contents: SandboxSpec,
        limits: Limits,
        flags: list[str],
        cgroup: Cgroup | None = None,
        **streams: Any,
    ) -> subprocess.Popen[bytes]:
        with ExitStack() as stack:
            files = {
                path: stack.enter_context(in_memory(data)).fileno()
                for path, data in {**contents.files, **contents.programs}.items()
            }
            caps = ["prlimit", "--core=0", f"--fsize={max(limits.scratch_bytes, limits.memory_bytes)}", "--"]
            # bubblewrap reads this pipe to its end before it forks, by when it is in its cgroup.
            gate, latch = os.pipe()
            stack.callback(os.close, gate)
            stack.callback(os.close, latch)
            arguments = ["--args", str(gate), *self._arguments(contents, limits, files), *flags]
            stack.enter_context(_naming_refusals(self.program))
            process = subprocess.Popen(
                [self.program, *arguments, "--", *caps, *command],
                pass_fds=[gate, *files.values()],
                cwd="/",
                env={},  # --clearenv alone leaves ours in /proc/1/environ
                **streams,
                **self.identity,
            )
            if cgroup:
                cgroup.add(process.pid)
            return process

    def _prelude(self, limits: Limits) -> list[str]:
        user, group = self.identity.get("user", os.geteuid()), self.identity.get("group", os.getegid())
        return ["/bin/sh", "-c", PRELUDE.format(size=limits.scratch_bytes, user=user, group=group), "sh"]

    def _arguments(self, contents: SandboxSpec, limits: Limits, files: Mapping[str, int]) -> list[str]:
        arguments = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session"]
        arguments += ["--hostname", "sandbox", *_system_mounts(), "--proc", "/proc", "--dev", "/dev"]
        size = [] if self.is_old else ["--size", str(limits.scratch_bytes)]
        arguments += [*size, "--tmpfs", "/tmp", *size, "--tmpfs", "/dev/shm"]
        for device in contents.devices:
            arguments += ["--dev-bind-try", str(device), str(device)]
        for flag, mounts in (("--ro-bind", contents.read_only), ("--bind", contents.writable)):
            for inside, outside in mounts.items():
                arguments += [flag, str(outside), inside]
        for inside, descriptor in files.items():
            arguments += [
                *(["--perms", "0755"] if inside in contents.programs else []),
                "--file",
                str(descriptor),
                inside,
            ]
        for name, value in {**FIXED_VARIABLES, **contents.variables}.items():
            arguments += ["--setenv", name, value]
        return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]


@contextmanager
def _naming_refusals(program: str) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise InfrastructureError(
            f"the sandbox's user can't run {program}: install bubblewrap under /usr"
        ) from None


def _within_our_own_cap(processes: int) -> int:
    """Asking for more would keep the sandbox from starting."""
    _, hard = resource.getrlimit(resource.RLIMIT_NPROC)
    return processes if hard == resource.RLIM_INFINITY else min(processes, hard)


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


def in_memory(data: bytes) -> IO[bytes]:
    """The sandbox's user may be unable to reach any file of ours, but it can read a descriptor."""
    file = os.fdopen(os.memfd_create("file"), "w+b")
    file.write(data)
    file.seek(0)
    return file
