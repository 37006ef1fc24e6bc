"""Shows, on this machine and with canaries of our own, that the sandbox starts, confines and can compile."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workers.errors import InfrastructureError
from workers.sandbox.bubblewrap import FIXED_VARIABLES, Sandbox, SandboxSpec
from workers.sandbox.supervision import Limits

LIMITS = Limits(seconds=60)
# Each line that this prints is a hole.
PROBE = r"""
[ "$(id -u)" = 0 ] && echo "it runs as root"
grep -q '^CapEff:\s*0*[1-9a-f]' /proc/self/status && echo "it has capabilities"
[ -e "$1" ] && echo "it sees the host's files"
(exec 3<>"/dev/tcp/127.0.0.1/$2") 2>/dev/null && echo "it reaches the host's network"
[ $(ls -d /proc/[0-9]* | wc -l) -lt 20 ] || echo "it sees other processes"
cat /proc/[0-9]*/environ 2>/dev/null | tr '\0' '\n' | grep -qvE "^($3|PWD|SHLVL|_)=" &&
    echo "it sees our variables"
[ -w / -o -w /usr -o -w /dev ] && echo "it can write to the system"
unshare --user true 2>/dev/null && echo "it can make user namespaces"
exit 0
"""


@contextmanager
def probe_command(variables: list[str]) -> Iterator[list[str]]:
    """A command that looks for a canary file and a canary socket, and for variables beside those named."""
    with tempfile.NamedTemporaryFile() as canary, socket.create_server(("127.0.0.1", 0)) as listener:
        yield ["bash", "-c", PROBE, "probe", canary.name, str(listener.getsockname()[1]), "|".join(variables)]


def check_confinement(sandbox: Sandbox) -> None:
    with probe_command(list(FIXED_VARIABLES)) as command:
        probe = sandbox.run(command, SandboxSpec(), LIMITS)
    if probe.status:
        raise InfrastructureError(
            f"the sandbox can't start ({probe.complaint}). It needs unprivileged user namespaces: on Ubuntu "
            "24.04 give bwrap an AppArmor profile, and in a container allow them (docs/runner.md has both)"
        )
    if probe.stdout:
        raise InfrastructureError(
            f"the sandbox doesn't confine: {'; '.join(probe.stdout.decode().splitlines())}"
        )


def check_compiler(sandbox: Sandbox) -> None:
    source = SandboxSpec(files={"/probe/main.cpp": b"int main() {}\n"})
    probe = sandbox.run(["env", "g++", "-fopenmp", "/probe/main.cpp", "-o", "program"], source, LIMITS)
    if probe.status:
        raise InfrastructureError(f"Inductor needs g++ ({probe.complaint}): run `apt-get install g++`")


def check_readable(sandbox: Sandbox, folder: Path, remedy: str) -> None:
    if sandbox.run(["ls", "/folder"], SandboxSpec(read_only={"/folder": folder}), LIMITS).status:
        raise InfrastructureError(f"the sandbox's user can't read {folder}: {remedy}")
