"""The parent of a command under Landlock. It confines the command, and later ends all that it started.

It does the work of a PID namespace's first process, and stays root, out of the script's reach.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from landlockpy import AccessFS, Ruleset, Scope

from repro_templates.harness.isolation import load_seccomp_filter

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
EVENTS = {signal.SIGTERM, signal.SIGCHLD}
SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Orders:
    runner: int  # its process id
    user: int  # this id and the next belong to this sandbox alone
    root: str
    command: list[str]
    variables: dict[str, str]
    folder: str  # where the command starts
    access: dict[str, int]  # Landlock's rights, by path
    seccomp: str  # the filter, in hexadecimal


def keep(orders: Orders) -> int:
    """Run the command until it ends, or the runner ends or sends SIGTERM. Return its exit status."""
    signal.pthread_sigmask(signal.SIG_BLOCK, EVENTS)
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in our tree, whose memory is measured
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    try:
        if os.getppid() != orders.runner:
            return 1
        command = _start(orders)
        return _wait_for(command.pid)
    finally:
        clean_up(orders.user, orders.root)


def clean_up(user: int, root: str) -> None:
    """End the account's processes, and remove its files."""
    killer = os.fork()
    if killer == 0:
        try:
            # Only the effective id is the script's, so this may signal the script but not the reverse.
            # One call then reaches all its processes, however fast they fork.
            os.setresuid(user + 1, user, user + 1)
            os.kill(-1, signal.SIGKILL)
        finally:
            os._exit(0)
    os.waitpid(killer, 0)
    subprocess.run(["/bin/rm", "-rf", root])
    subprocess.run(["/usr/bin/find", SHARED_MEMORY, "-uid", str(user), "-delete"], capture_output=True)


def _start(orders: Orders) -> subprocess.Popen[bytes]:
    rules = Ruleset(scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET)
    for path, rights in orders.access.items():
        if Path(path).is_dir():
            rules.allow_path(path, AccessFS(rights))
        elif Path(path).exists():
            rules.allow_path(path, AccessFS(rights) & ~AccessFS.READ_DIR)

    def confine() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, EVENTS)
        rules.restrict()
        load_seccomp_filter(bytes.fromhex(orders.seccomp))

    return subprocess.Popen(
        orders.command,
        env=orders.variables,
        cwd=orders.folder,
        user=orders.user,
        group=orders.user,
        extra_groups=[],
        umask=0o077,
        start_new_session=True,
        preexec_fn=confine,
    )


def _wait_for(command: int) -> int:
    while signal.sigwait(EVENTS) == signal.SIGCHLD:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == command:
                status = os.waitstatus_to_exitcode(ended[1])
                return status if status >= 0 else 128 - status  # as a shell and bubblewrap tell of a signal
    return 1


def main() -> None:
    with os.fdopen(int(sys.argv[1])) as pipe:
        orders = Orders(**json.load(pipe))
    try:
        status = keep(orders)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"the command can't be confined as user {orders.user}: {error}")
    with suppress(ChildProcessError):  # a container's first process may not reap them
        while True:
            os.wait()
    sys.exit(status)


if __name__ == "__main__":
    main()
