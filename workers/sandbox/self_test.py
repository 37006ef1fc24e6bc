"""Shows, on this machine, that the sandbox starts, confines and can compile."""

import socket
import tempfile
from pathlib import Path

from workers.errors import BrokenRunnerError
from workers.sandbox.bubblewrap import Contents, Sandbox

SECONDS = 60
# Each line that this prints is a hole.
PROBE = """
[ "$(id -u)" = 0 ] && echo "it runs as root"
[ -e "$1" ] && echo "it sees the host's files"
(exec 3<>"/dev/tcp/127.0.0.1/$2") 2>/dev/null && echo "it reaches the host's network"
touch /canary 2>/dev/null && echo "it can write to the system"
exit 0
"""


def check_confinement(sandbox: Sandbox) -> None:
    with tempfile.NamedTemporaryFile() as canary, socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = [canary.name, str(listener.getsockname()[1])]
        probe = sandbox.run(["bash", "-c", PROBE, "probe", *arguments], Contents(), SECONDS)
    if probe.status:
        raise BrokenRunnerError(
            f"the sandbox can't start ({probe.complaint}). It needs unprivileged user namespaces: on Ubuntu "
            "24.04 give bwrap an AppArmor profile, and in a container allow them (docs/runner.md has both)"
        )
    if probe.stdout:
        raise BrokenRunnerError(
            f"the sandbox doesn't confine: {'; '.join(probe.stdout.decode().splitlines())}"
        )


def check_compiler(sandbox: Sandbox) -> None:
    source = Contents(files={"/probe.cpp": b"int main() {}\n"})
    probe = sandbox.run(["g++", "-fopenmp", "/probe.cpp", "-o", "/tmp/probe"], source, SECONDS)
    if probe.status:
        raise BrokenRunnerError(f"Inductor needs g++ ({probe.complaint}): run `apt-get install g++`")


def check_readable(sandbox: Sandbox, folder: Path) -> None:
    if sandbox.run(["ls", "/folder"], Contents(read_only={"/folder": folder}), SECONDS).status:
        raise BrokenRunnerError(
            f"the sandbox's user can't read {folder}: set COMPILE_TRIAGE_ENVIRONMENTS to a folder "
            "whose parents every user may enter"
        )


def check_gpu() -> None:
    if not Path("/dev/nvidiactl").exists():
        raise BrokenRunnerError(
            "the device is cuda, but this machine has no NVIDIA driver: install it, or use cpu"
        )
