"""Chooses the strongest sandbox that starts on this machine, by trying each. The self-test comes after.

Shows, on this machine and with canaries of our own, that the sandbox starts, confines and can compile.
"""

import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from repro_templates.harness.request import ROOT_VARIABLE
from workers.errors import InfrastructureError
from workers.sandbox.bubblewrap import UNSHARE, Bubblewrap, Proc
from workers.sandbox.gpus import Gpu
from workers.sandbox.spec import FIXED_VARIABLES, SYSTEM_PATH, Sandbox, SandboxSpec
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
