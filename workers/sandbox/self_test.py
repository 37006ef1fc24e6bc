"""Shows, on this machine and with canaries of our own, that the sandbox starts, confines and can compile."""

import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from repro_templates.harness.request import ROOT_VARIABLE
from workers.errors import InfrastructureError
from workers.sandbox.gpus import Gpu
from workers.sandbox.spec import FIXED_VARIABLES, Sandbox, SandboxSpec
from workers.sandbox.supervision import Limits

LIMITS = Limits(seconds=60)
# Each line that this prints is a hole.
PROBE = r"""
folder=/tmp/$1 port=$2 process=$3 variables=$4
[ "$(id -u)" = 0 ] && echo "it runs as root"
grep -qs '^CapEff:\s*0*[1-9a-f]' /proc/self/status && echo "it has capabilities"
cat "$folder/canary" 2>/dev/null && echo "it sees the host's files"
(exec 3<>"/dev/tcp/127.0.0.1/$port") 2>/dev/null && echo "it reaches the host's network"
touch "$folder/written" 2>/dev/null && echo "it writes the host's files"
grep -qsx sleep "/proc/$process/comm" && echo "it sees other processes"
{ env -0; cat /proc/[0-9]*/environ; } 2>/dev/null | tr '\0' '\n' | grep -qvE "^($variables)=" &&
    echo "it sees our variables"
[ -w / -o -w /usr -o -w /dev ] && echo "it can write to the system"
unshare --user true 2>/dev/null && echo "it can make user namespaces"
setarch "$(uname -m)" --addr-no-randomize true 2>/dev/null && echo "it has no seccomp filter"
exit 0
"""
START_CUDA = r"""
#include <dlfcn.h>
#include <cstdio>
int main() {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return std::fprintf(stderr, "%s\n", dlerror()), 1;
    int error = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"))(0);
    if (error) std::fprintf(stderr, "cuInit gives error %d\n", error);
    return error != 0;
}
"""
# A shell sets the first four, and a sandbox without mounts the others.
ADDED_VARIABLES = ["PWD", "OLDPWD", "SHLVL", "_", "TMPDIR", ROOT_VARIABLE]


@contextmanager
def probe_command(variables: list[str]) -> Iterator[list[str]]:
    """Yield a command that looks for a canary file, socket and process, and for variables beside these."""
    with (
        # Anyone may use this folder, so only the sandbox keeps a script from it.
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(["/bin/sleep", str(LIMITS.seconds)], env={}) as process,
    ):
        Path(folder).chmod(0o777)
        Path(folder, "canary").touch()
        Path(folder, "canary").chmod(0o644)
        # A sandbox without mounts would move a whole path into its own /tmp, so only the name is passed.
        arguments = [Path(folder).name, str(listener.getsockname()[1]), str(process.pid)]
        try:
            yield ["bash", "-c", PROBE, "probe", *arguments, "|".join([*variables, *ADDED_VARIABLES])]
        finally:
            process.kill()


def check_confinement(sandbox: Sandbox) -> None:
    with probe_command(list(FIXED_VARIABLES)) as command:
        probe = sandbox.run(command, SandboxSpec(), LIMITS)
    if probe.status:
        raise InfrastructureError(f"the sandbox can't start: {probe.complaint}")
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


def check_driver(sandbox: Sandbox, gpu: Gpu) -> None:
    """Start CUDA inside the sandbox. That nvidia-smi works outside it shows little."""
    if complaint := _build_and_run(sandbox, gpu, START_CUDA, "-ldl"):
        raise InfrastructureError(f"CUDA doesn't start inside the sandbox: {complaint}")


def lacks_for_building(sandbox: Sandbox, gpu: Gpu) -> list[str]:
    """Return what keeps AOTInductor, or an old Triton, from building inside the sandbox."""
    lacks = []
    uses_the_toolkit = "#include <cuda_runtime.h>\nint main() {}\n"
    if not gpu.files.toolkit:
        lacks.append("AOTInductor needs the CUDA toolkit: install it, or set CUDA_HOME")
    elif complaint := _build_and_run(sandbox, gpu, uses_the_toolkit, f"-I{gpu.files.toolkit}/include"):
        lacks.append(f"AOTInductor can't use the toolkit in {gpu.files.toolkit}: {complaint}")
    if _build_and_run(sandbox, gpu, "int main() {}\n", "-lcuda"):
        lacks.append("Triton before 3.0 needs libcuda.so: link that name to libcuda.so.1, in its folder")
    return lacks


def _build_and_run(sandbox: Sandbox, gpu: Gpu, source: str, *flags: str) -> str | None:
    """Return the complaint, or None if the program builds and succeeds."""
    contents = gpu.added_to(SandboxSpec(files={"/probe/main.cpp": source.encode()}))
    command = ["sh", "-c", 'g++ "$@" -o program && ./program', "sh", "/probe/main.cpp", *flags]
    probe = sandbox.run(command, contents, LIMITS)
    if probe.status == 0:
        return None
    return probe.complaint or f"status {probe.status}"
