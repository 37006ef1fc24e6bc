"""Chooses the strongest sandbox that starts on this machine, by trying each. The self-test comes after."""

import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

from workers.errors import InfrastructureError
from workers.sandbox.bubblewrap import UNSHARE, Bubblewrap, Proc
from workers.sandbox.spec import SYSTEM_PATH, Sandbox, SandboxSpec
from workers.sandbox.supervision import Limits, ProcessResult

LIMITS = Limits(seconds=60)
HELP = "see docs/runner.md#containers"
# What bubblewrap asks of the kernel, without bubblewrap.
USE_NAMESPACES = [
    *(UNSHARE, "--map-root-user", "--mount", "--net", "sh", "-c"),
    "mount -n -t tmpfs tmpfs /tmp && cd /tmp && pivot_root . .",
]
# A file, the text in it that refuses user namespaces, and how to say so. The first that fits is the cause.
REFUSALS = [
    ("/proc/sys/user/max_user_namespaces", "0", "the sysctl user.max_user_namespaces is 0"),
    ("/proc/sys/kernel/unprivileged_userns_clone", "0", "the sysctl kernel.unprivileged_userns_clone is 0"),
    ("/proc/self/status", "Seccomp:\t2", "a seccomp filter, such as Docker's default, is on this process"),
    ("/proc/self/attr/current", "docker-default (enforce)", "Docker's AppArmor profile forbids mounts"),
    (
        "/proc/sys/kernel/apparmor_restrict_unprivileged_userns",
        "1",
        "AppArmor restricts them, as on Ubuntu 24.04, and bwrap has no profile",
    ),
]


class Refusal(Sandbox):
    """Stands in where no sandbox starts, so that commands which run no script still work."""

    def __init__(self, cause: str) -> None:
        self.cause = cause

    def run(
        self,
        command: Sequence[str],
        contents: SandboxSpec,
        limits: Limits,
        stdin: bytes = b"",
        on_memory: Callable[[int], None] = lambda memory: None,
    ) -> ProcessResult:
        raise InfrastructureError(f"the sandbox can't start: {self.cause}")


def choose_sandbox(user: str) -> Sandbox:
    usual = Bubblewrap(user)
    complaint = _complaint_of(usual)
    if complaint is None:
        return usual
    try:
        return _in_place_of(usual, complaint)
    except InfrastructureError as error:
        return Refusal(str(error))


def _in_place_of(usual: Bubblewrap, complaint: str) -> Sandbox:
    """Raises InfrastructureError with the cause if no other sandbox will do."""
    from workers.sandbox import landlock  # most machines never need it, and it slows the start

    without_proc = Bubblewrap(usual.user, Proc.NONE)
    if _complaint_of(without_proc) is None:
        remounted = Bubblewrap(usual.user, Proc.NEW_AFTER_REMOUNT)
        if os.geteuid() == 0 and _complaint_of(remounted) is None:
            return remounted
        # Landlock goes first, as a GPU can't be used without /proc.
        fallback = landlock.Landlock("part of /proc is covered here, and the runner lacks CAP_SYS_ADMIN")
        if landlock.why_unavailable() or _complaint_of(fallback):
            return without_proc
        return fallback
    if refused := _error_of(usual.as_its_user(["true"])):
        raise InfrastructureError(f"root can't become {usual.user} here ({refused}): {HELP}")
    refused = _error_of(usual.as_its_user(USE_NAMESPACES))
    if refused is None:
        raise InfrastructureError(f"{complaint} (user namespaces work here, so they are not the cause)")
    cause = f"user namespaces are refused ({_likely_cause() or refused})"
    fallback = landlock.Landlock(cause)
    if lack := landlock.why_unavailable() or _complaint_of(fallback):
        raise InfrastructureError(f"{cause}, and {lack}: {HELP}")
    return fallback


def _complaint_of(sandbox: Sandbox) -> str | None:
    """Return None if the sandbox starts."""
    try:
        started = sandbox.run(["true"], SandboxSpec(), LIMITS)
    except InfrastructureError as error:
        return str(error)
    if started.status == 0:
        return None
    return started.complaint or f"{sandbox.name} ended with status {started.status}"


def _error_of(command: Sequence[str]) -> str | None:
    done = subprocess.run(command, capture_output=True, text=True, cwd="/", env={"PATH": SYSTEM_PATH})
    if done.returncode == 0:
        return None
    return done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"


def _likely_cause() -> str | None:
    for file, refusing, cause in REFUSALS:
        try:
            if refusing in Path(file).read_text().splitlines():
                return cause
        except OSError:
            continue  # this kernel has no such switch
    return None
