"""The sandbox for machines without user namespaces: Landlock, seccomp and a user id for each command.

Landlock limits file access, and seccomp forbids the network. The user id isolates the script from other
processes, and lets us count and kill its own.
"""

import json
import os
import pwd
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from subprocess import PIPE

import psutil
from landlockpy import AccessFS, abi_version

from workers.errors import InfrastructureError
from workers.sandbox import keeper
from workers.sandbox.plain_root import PlainRoot
from workers.sandbox.seccomp import Profile, compiled_filter
from workers.sandbox.spec import (
    MACHINE_FILES,
    SYSTEM_FILES,
    Sandbox,
    SandboxSpec,
    in_memory,
    lent_to,
    system_folders,
    with_rlimits,
)
from workers.sandbox.supervision import Limits, ProcessResult, sandbox_cgroup, supervise

# Distributions and systemd assign none of these user ids. Each sandbox takes two: see `keeper.clean_up`.
ACCOUNTS = range(60800, 61056, 2)
OLDEST_ABI = 2  # Linux 5.19. With an older ABI, no file can be renamed into another folder.
PLAIN_DEVICES = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"]

READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
USE = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
MAKE_FILES = USE | AccessFS.MAKE_REG | AccessFS.REMOVE_FILE
MAKE_OTHERS = AccessFS.MAKE_DIR | AccessFS.MAKE_SYM | AccessFS.MAKE_FIFO | AccessFS.MAKE_SOCK
WRITE = READ | MAKE_FILES | MAKE_OTHERS | AccessFS.REMOVE_DIR | AccessFS.REFER


def why_unavailable() -> str | None:
    """Return why this machine can't use the Landlock sandbox, or None if it can."""
    abi = abi_version()
    if not abi:
        return "this kernel or container doesn't offer Landlock"
    if abi < OLDEST_ABI:
        return "this kernel's Landlock is too old: it takes Linux 5.19"
    if os.geteuid() != 0:
        return "Landlock is used only with a separate account for scripts, which takes starting as root"
    return None


class Landlock(Sandbox):
    name = "Landlock"
    can_mount = False
    is_restricted = True

    def __init__(self, cause: str) -> None:
        """`cause` says why bubblewrap can't be used."""
        self.cause = cause

    def shortcomings(self) -> list[str]:
        return [f"{self.cause}, so scripts run under Landlock, with no loopback, /tmp or warm process"]

    def run(
        self,
        command: Sequence[str],
        contents: SandboxSpec,
        limits: Limits,
        stdin: bytes = b"",
        on_memory: Callable[[int], None] = lambda memory: None,
    ) -> ProcessResult:
        with _free_account() as (user, lease), lent_to(user, contents.writable):
            layout = _create_root(user, contents)
            config = keeper.KeeperConfig(
                runner=os.getpid(),
                user=user,
                root=str(layout.root),
                command=with_rlimits(layout.command(command), limits),
                variables=layout.variables(),
                folder=str(layout.scratch),
                access=_access(layout, contents),
                seccomp=compiled_filter(Profile.ON_THE_HOST).hex(),
            )
            return _run_keeper(config, lease, limits, stdin, on_memory)


@contextmanager
def _free_account() -> Iterator[tuple[int, socket.socket]]:
    """Reserve a user id that has no name and no process, for as long as any process holds the socket."""
    taken = {entry.pw_uid for entry in pwd.getpwall()}
    for process in psutil.process_iter(["uids"]):
        taken.update(process.info["uids"] or ())
    for user in ACCOUNTS:
        if taken & {user, user + 1}:
            continue
        with socket.socket(socket.AF_UNIX) as lease:
            try:
                lease.bind(f"\0compile-triage-account-{user}")
            except OSError:
                continue
            yield user, lease
            return
    raise InfrastructureError(f"the user ids {ACCOUNTS[0]} to {ACCOUNTS[-1] + 1} are all in use")


def _create_root(user: int, contents: SandboxSpec) -> PlainRoot:
    # Use the same path each time, because Inductor's caches contain absolute paths.
    root = Path(f"/tmp/compile-triage-sandbox-{user}")
    if root.exists():  # its keeper was killed together with its runner
        keeper.clean_up(user, str(root))
    layout = PlainRoot(root, contents)
    try:
        root.mkdir(mode=0o700)
        layout.write()
        os.chown(layout.scratch, user, user)
        os.chown(root, 0, user)
        root.chmod(0o750)
    except OSError as error:
        keeper.clean_up(user, str(root))
        raise InfrastructureError(f"{root} can't be made for user {user}: {error.strerror}") from None
    return layout


def _access(layout: PlainRoot, contents: SandboxSpec) -> dict[str, int]:
    readable = [*system_folders(), *SYSTEM_FILES, *MACHINE_FILES, layout.root, *contents.read_only.values()]
    access = dict.fromkeys(map(str, readable), READ)
    access |= dict.fromkeys(map(str, [*PLAIN_DEVICES, *contents.devices]), USE | AccessFS.IOCTL_DEV)
    access |= dict.fromkeys(map(str, [layout.scratch, *contents.writable.values()]), WRITE)
    # Python's multiprocessing locks need this. The folder can't be listed.
    access[keeper.SHARED_MEMORY] = MAKE_FILES
    if contents.devices:
        # CUDA must name its threads through /proc, and no rule can cover only processes yet to start.
        access["/proc"] = USE | AccessFS.READ_DIR
    return {path: int(rights) for path, rights in access.items()}


def _run_keeper(
    config: keeper.KeeperConfig,
    lease: socket.socket,
    limits: Limits,
    stdin: bytes,
    on_memory: Callable[[int], None],
) -> ProcessResult:
    read_fd, write_fd = os.pipe()
    with (
        os.fdopen(read_fd) as keeper_end,
        os.fdopen(write_fd, "w") as runner_end,
        sandbox_cgroup(limits.memory_bytes) as cgroup,
        in_memory(stdin) as request,
        subprocess.Popen(
            [sys.executable, "-P", "-m", keeper.__name__, str(read_fd)],
            env={"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            pass_fds=[read_fd, lease.fileno()],
            start_new_session=True,  # it must survive a signal to the runner's group, to clean up
            stdin=request,
            stdout=PIPE,
            stderr=PIPE,
        ) as process,
    ):
        assert process.stdout and process.stderr
        keeper_end.close()
        if cgroup:  # do this before sending the config, so that it hasn't forked yet
            cgroup.add(process.pid)
        json.dump(asdict(config), runner_end)
        runner_end.close()
        try:
            finished = supervise(
                psutil.Process(process.pid),
                process.stdout.fileno(),
                process.stderr.fileno(),
                limits,
                on_memory,
                cgroup,
                scratch_bytes=lambda: _bytes_written(config),
                ending=signal.SIGTERM,
            )
        finally:
            if process.wait() < 0:  # the keeper itself was killed, as when memory runs out
                keeper.clean_up(config.user, config.root)
    return replace(finished, status=process.returncode)


def _bytes_written(config: keeper.KeeperConfig) -> int:
    """Return the size of the script's files. Each counts as at least 1 KB, to limit their number."""
    command = ["find", config.folder, keeper.SHARED_MEMORY, "-uid", str(config.user), "-printf", "%k\n"]
    listing = subprocess.run(command, capture_output=True, env={"PATH": os.defpath}).stdout
    return sum(max(1, int(kilobytes)) for kilobytes in listing.split()) << 10
