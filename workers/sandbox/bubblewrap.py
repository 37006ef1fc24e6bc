"""Starts a command under bubblewrap: unprivileged, offline, read-only and behind a seccomp filter."""

import os
import pwd
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from subprocess import DEVNULL, PIPE
from typing import Any

import psutil

from repro_templates.harness.request import SECCOMP_FILTER
from workers.errors import InfrastructureError
from workers.sandbox.seccomp import Profile, compiled_filter
from workers.sandbox.spec import (
    FIXED_VARIABLES,
    MACHINE_FILES,
    SYSTEM_FILES,
    SYSTEM_PATH,
    Sandbox,
    SandboxSpec,
    in_memory,
    lent_to,
    system_folders,
    with_rlimits,
)
from workers.sandbox.supervision import Cgroup, Limits, ProcessResult, sandbox_cgroup, supervise

UNSHARE = "/usr/bin/unshare"
# An old bubblewrap has no --size. So OLD_PRELUDE first mounts size-limited scratch disks, in its own
# namespaces, over /dev/pts, which every system has and bubblewrap doesn't need.
OLD_SCRATCH = {"/tmp": "/dev/pts/tmp", "/dev/shm": "/dev/pts/shm"}
OLD_PRELUDE = """set -e
/bin/mount -n -t tmpfs tmpfs /dev/pts
for disk in {disks}; do /bin/mkdir $disk; /bin/mount -n -t tmpfs -o size={size} tmpfs $disk; done
unset PWD
exec {unshare} --map-user={user} --map-group={group} -- "$@"
"""
IS_OLD = "this bubblewrap is older than 0.8, so mount and unshare cap the scratch disk"
HAS_NO_PROC = (
    "part of /proc is covered here, so a script gets no /proc, no GPU and no warm process: "
    "start the runner as root to have a GPU, and with CAP_SYS_ADMIN to have all three"
)


class Proc(Enum):
    """How the sandbox gets its /proc.

    The kernel refuses to mount a new one while part of ours is masked, as Docker and NVIDIA's toolkit do.
    """

    NEW = auto()
    NEW_AFTER_REMOUNT = auto()  # root first mounts an unmasked one, in a private mount namespace
    NONE = auto()


class Bubblewrap(Sandbox):
    name = "bubblewrap"

    def __init__(self, user: str, proc: Proc = Proc.NEW) -> None:
        self.user = user
        self.proc = proc
        self.can_fork = proc is not Proc.NONE
        self.is_restricted = proc is Proc.NONE

    @cached_property
    def program(self) -> str:
        found = shutil.which("bwrap") or shutil.which("bwrap", path=SYSTEM_PATH)
        if not found:
            raise InfrastructureError("bubblewrap is not installed: run `apt-get install bubblewrap`")
        return found

    @cached_property
    def is_old(self) -> bool:
        """Return whether bubblewrap is older than 0.8, as on Ubuntu 22.04."""
        usage = subprocess.run([self.program, "--help"], capture_output=True, text=True).stdout
        return "--disable-userns" not in usage

    @cached_property
    def account(self) -> tuple[int, int]:
        """Return the user and group ids for scripts. They are never root's, which bwrap can't confine."""
        if os.geteuid() != 0:
            return os.geteuid(), os.getegid()
        account = next((entry for entry in pwd.getpwall() if entry.pw_name == self.user), None)
        if account is None or account.pw_uid == 0:
            raise InfrastructureError(
                f"COMPILE_TRIAGE_SANDBOX_USER: {self.user} is no unprivileged user here"
            )
        return account.pw_uid, account.pw_gid

    def shortcomings(self) -> list[str]:
        found = [IS_OLD] if self.is_old else []
        return [*found, HAS_NO_PROC] if self.proc is Proc.NONE else found

    def as_its_user(self, command: Sequence[str]) -> list[str]:
        """Return a command line that runs the command as the sandbox's user, but doesn't confine it."""
        if os.geteuid() != 0:
            return list(command)
        user, group = self.account
        remount = ["--mount-proc"] if self.proc is Proc.NEW_AFTER_REMOUNT else []
        return [UNSHARE, *remount, f"--setuid={user}", f"--setgid={group}", "--", *command]

    def run(
        self,
        command: Sequence[str],
        contents: SandboxSpec,
        limits: Limits,
        stdin: bytes = b"",
        on_memory: Callable[[int], None] = lambda memory: None,
    ) -> ProcessResult:
        # CUDA fails unless it can name its threads through /proc.
        if contents.devices and self.proc is Proc.NONE:
            raise InfrastructureError(HAS_NO_PROC)
        flags = ["--die-with-parent"]
        if not self.is_old and self.proc is not Proc.NONE:
            # This flag needs /proc/sys. Without it, the seccomp filter still forbids user namespaces.
            flags.append("--disable-userns")
        with (
            lent_to(self.account[0], contents.writable),
            sandbox_cgroup(limits.memory_bytes) as cgroup,
            in_memory(stdin) as request,
            self._start(
                with_rlimits(command, limits),
                contents,
                limits,
                flags,
                Profile.IN_NAMESPACES,
                cgroup,
                stdin=request,
                stdout=PIPE,
                stderr=PIPE,
            ) as process,
        ):
            assert process.stdout and process.stderr
            streams = process.stdout.fileno(), process.stderr.fileno()
            finished = supervise(psutil.Process(process.pid), *streams, limits, on_memory, cgroup)
        return replace(finished, status=process.returncode)

    def start_forking(
        self, command: Sequence[str], contents: SandboxSpec, limits: Limits, stdin: int
    ) -> subprocess.Popen[bytes]:
        files = {**contents.files, SECCOMP_FILTER: compiled_filter(Profile.IN_NAMESPACES)}
        return self._start(
            with_rlimits(command, limits, caps_processes=False),  # each fork caps its own
            replace(contents, files=files),
            limits,
            ["--as-pid-1"],
            Profile.WARM_PROCESS,
            stdin=stdin,
            stdout=DEVNULL,
            stderr=DEVNULL,
        )

    def _start(
        self,
        command: Sequence[str],
        contents: SandboxSpec,
        limits: Limits,
        flags: list[str],
        profile: Profile,
        cgroup: Cgroup | None = None,
        **streams: Any,
    ) -> subprocess.Popen[bytes]:
        with ExitStack() as stack:
            files = {
                path: stack.enter_context(in_memory(data)).fileno()
                for path, data in {**contents.files, **contents.programs}.items()
            }
            seccomp = stack.enter_context(in_memory(compiled_filter(profile))).fileno()
            # bubblewrap reads this pipe to its end before it forks, so we can first put it in its cgroup.
            gate_read, gate_write = os.pipe()
            stack.callback(os.close, gate_read)
            stack.callback(os.close, gate_write)
            arguments = ["--args", str(gate_read), "--seccomp", str(seccomp), *flags]
            arguments += self._arguments(contents, limits, files)
            process = subprocess.Popen(
                self.as_its_user([*self._prelude(limits), self.program, *arguments, "--", *command]),
                pass_fds=[gate_read, seccomp, *files.values()],
                cwd="/",
                env={},  # with only --clearenv, our variables would stay in /proc/1/environ
                **streams,
            )
            if cgroup:
                cgroup.add(process.pid)
            return process

    def _prelude(self, limits: Limits) -> list[str]:
        if not self.is_old:
            return []
        user, group = self.account
        disks = " ".join(OLD_SCRATCH.values())
        script = OLD_PRELUDE.format(
            disks=disks, size=limits.scratch_bytes, unshare=UNSHARE, user=user, group=group
        )
        return [UNSHARE, "--map-root-user", "--mount", "/bin/sh", "-c", script, "sh"]

    def _arguments(self, contents: SandboxSpec, limits: Limits, files: Mapping[str, int]) -> list[str]:
        arguments = ["--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session"]
        arguments += ["--hostname", "sandbox", *self._system_mounts(), "--dev", "/dev"]
        for inside, outside in OLD_SCRATCH.items():
            if self.is_old:
                arguments += ["--bind", outside, inside]
            else:
                arguments += ["--size", str(limits.scratch_bytes), "--tmpfs", inside]
        for device in contents.devices:
            arguments += ["--dev-bind-try", str(device), str(device)]
        for flag, mounts in (("--ro-bind", contents.read_only), ("--bind", contents.writable)):
            for inside, folder in mounts.items():
                arguments += [flag, str(folder), inside]
        for inside, descriptor in files.items():
            if inside in contents.programs:
                arguments += ["--perms", "0755"]
            arguments += ["--file", str(descriptor), inside]
        for name, value in {**FIXED_VARIABLES, **contents.variables}.items():
            arguments += ["--setenv", name, value]
        return [*arguments, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/tmp"]

    def _system_mounts(self) -> list[str]:
        arguments = []
        for folder in system_folders():
            if folder.is_symlink():
                arguments += ["--symlink", str(folder.readlink()), str(folder)]
            else:
                arguments += ["--ro-bind-try", str(folder), str(folder)]
        for path in SYSTEM_FILES:
            arguments += ["--ro-bind-try", path, path]
        if self.proc is not Proc.NONE:
            return [*arguments, "--proc", "/proc"]
        for path in MACHINE_FILES:
            arguments += ["--ro-bind-try", path, path]
        return arguments
