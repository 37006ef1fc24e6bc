"""The parent process of a command under Landlock. It confines the command, and later kills all its processes.

It does the work of init in a PID namespace, and stays root so that the script can't signal it.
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
class KeeperConfig:
    runner: int  # the runner's process id
    user: int  # this user id and the next are reserved for this sandbox
    root: str  # the folder with the sandbox's files, which is deleted afterwards
    command: list[str]
    variables: dict[str, str]
    folder: str  # the command's working directory
    access: dict[str, int]  # Landlock's rights, by path
    seccomp: str  # the filter, in hexadecimal


def keep(config: KeeperConfig) -> int:
    """Run the command until it ends, or the runner ends or sends SIGTERM. Return its exit status."""
    signal.pthread_sigmask(signal.SIG_BLOCK, EVENTS)
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay in our tree, whose memory is measured
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    try:
        if os.getppid() != config.runner:
            return 1
        command = _start(config)
        return _wait_for(command.pid)
    finally:
        clean_up(config.user, config.root)


def clean_up(user: int, root: str) -> None:
    """Kill all processes of the sandbox's user, and remove its files."""
    killer = os.fork()
    if killer == 0:
        try:
            # With only the effective id set to the script's, we can signal the script but it can't signal us.
            # kill(-1) then reaches all its processes at once, however fast they fork.
            os.setresuid(user + 1, user, user + 1)
            os.kill(-1, signal.SIGKILL)
        finally:
            os._exit(0)
    os.waitpid(killer, 0)
    subprocess.run(["/bin/rm", "-rf", root])
    subprocess.run(["/usr/bin/find", SHARED_MEMORY, "-uid", str(user), "-delete"], capture_output=True)


def _start(config: KeeperConfig) -> subprocess.Popen[bytes]:
    rules = Ruleset(scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET)
    for path, rights in config.access.items():
        if Path(path).is_dir():
            rules.allow_path(path, AccessFS(rights))
        elif Path(path).exists():
            rules.allow_path(path, AccessFS(rights) & ~AccessFS.READ_DIR)

    def confine() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, EVENTS)
        rules.restrict()
        load_seccomp_filter(bytes.fromhex(config.seccomp))

    return subprocess.Popen(
        config.command,
        env=config.variables,
        cwd=config.folder,
        user=config.user,
        group=config.user,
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
                # 128 + the signal, as from a shell or bubblewrap.
                return status if status >= 0 else 128 - status
    return 1


def main() -> None:
    with os.fdopen(int(sys.argv[1])) as pipe:
        config = KeeperConfig(**json.load(pipe))
    try:
        status = keep(config)
    except (OSError, subprocess.SubprocessError) as error:
        sys.exit(f"the command can't be confined as user {config.user}: {error}")
    with suppress(ChildProcessError):  # reap orphans, because a container's init may not
        while True:
            os.wait()
    sys.exit(status)


if __name__ == "__main__":
    main()
