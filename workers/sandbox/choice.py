"""Chooses the strongest sandbox that starts on this machine, and has the self-tests for it.

The self-tests check that a script is confined, and that it can use the compiler and the GPU driver.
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
# This asks of the kernel what bubblewrap does, to tell whether bubblewrap or the kernel is at fault.
USE_NAMESPACES = [
    *(UNSHARE, "--map-root-user", "--mount", "--net", "sh", "-c"),
    "mount -n -t tmpfs tmpfs /tmp && cd /tmp && pivot_root . .",
]
# Why user namespaces may be refused: a file, the line that shows it, and a message. The first match wins.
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
# This script tries to escape from the sandbox, and prints a line for each way that works.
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
# The shell sets the first four, and a sandbox without mounts sets the others.
ADDED_VARIABLES = ["PWD", "OLDPWD", "SHLVL", "_", "TMPDIR", ROOT_VARIABLE]


class UnavailableSandbox(Sandbox):
    """Used if no sandbox starts. It fails only when it is run, so commands that run no script still work."""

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
    """Return bubblewrap if it starts, or else the best fallback. If none starts, the result fails on use."""
    default = Bubblewrap(user)
    complaint = _start_error(default)
    if complaint is None:
        return default
    try:
        return _choose_fallback(default, complaint)
    except InfrastructureError as error:
        return UnavailableSandbox(str(error))


def _choose_fallback(default: Bubblewrap, complaint: str) -> Sandbox:
    """Return a sandbox to use because the default one fails, or raise InfrastructureError with the cause."""
    from workers.sandbox import landlock  # imported late because it is slow, and rarely needed

    without_proc = Bubblewrap(default.user, Proc.NONE)
    if _start_error(without_proc) is None:
        remounted = Bubblewrap(default.user, Proc.NEW_AFTER_REMOUNT)
        if os.geteuid() == 0 and _start_error(remounted) is None:
            return remounted
        # Prefer Landlock to bubblewrap without /proc, because a GPU needs /proc.
        fallback = landlock.Landlock("part of /proc is covered here, and the runner lacks CAP_SYS_ADMIN")
        if landlock.why_unavailable() or _start_error(fallback):
            return without_proc
        return fallback
    if refused := _error_of(default.as_its_user(["true"])):
        raise InfrastructureError(f"root can't become {default.user} here ({refused}): {HELP}")
    refused = _error_of(default.as_its_user(USE_NAMESPACES))
    if refused is None:
        raise InfrastructureError(f"{complaint} (user namespaces work here, so they are not the cause)")
    cause = f"user namespaces are refused ({_likely_cause() or refused})"
    fallback = landlock.Landlock(cause)
    if lack := landlock.why_unavailable() or _start_error(fallback):
        raise InfrastructureError(f"{cause}, and {lack}: {HELP}")
    return fallback


def _start_error(sandbox: Sandbox) -> str | None:
    """Try to start the sandbox, and return the error message, or None if it starts."""
    try:
        started = sandbox.run(["true"], SandboxSpec(), LIMITS)
    except InfrastructureError as error:
        return str(error)
    if started.status == 0:
        return None
    return started.complaint or f"{sandbox.name} ended with status {started.status}"


def _error_of(command: Sequence[str]) -> str | None:
    """Run a command on the host, and return its last error line, or None if it succeeds."""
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


@contextmanager
def probe_command(variables: list[str]) -> Iterator[list[str]]:
    """Create a file, a socket and a process on the host, and yield a command that tries to reach them.

    The command prints each leak that it finds, including any environment variable not in `variables`.
    """
    with (
        # Anyone may use this folder, so only the sandbox keeps a script from it.
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen(["/bin/sleep", str(LIMITS.seconds)], env={}) as process,
    ):
        Path(folder).chmod(0o777)
        Path(folder, "canary").touch()
        Path(folder, "canary").chmod(0o644)
        # Pass only the folder's name, because a sandbox without mounts would rewrite a path under /tmp.
        arguments = [Path(folder).name, str(listener.getsockname()[1]), str(process.pid)]
        try:
            yield ["bash", "-c", PROBE, "probe", *arguments, "|".join([*variables, *ADDED_VARIABLES])]
        finally:
            process.kill()


def check_confinement(sandbox: Sandbox) -> None:
    """Run the self-test, and raise InfrastructureError if the sandbox doesn't start or leaks anything."""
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
    """Raise InfrastructureError unless CUDA starts inside the sandbox, which nvidia-smi can't show."""
    if complaint := _build_and_run(sandbox, gpu, START_CUDA, "-ldl"):
        raise InfrastructureError(f"CUDA doesn't start inside the sandbox: {complaint}")


def missing_build_tools(sandbox: Sandbox, gpu: Gpu) -> list[str]:
    """Return a message for each thing that AOTInductor or an old Triton needs, but lacks in the sandbox."""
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
    """Compile and run a C++ program in the sandbox. Return the error message, or None if both succeed."""
    contents = gpu.added_to(SandboxSpec(files={"/probe/main.cpp": source.encode()}))
    command = ["sh", "-c", 'g++ "$@" -o program && ./program', "sh", "/probe/main.cpp", *flags]
    probe = sandbox.run(command, contents, LIMITS)
    if probe.status == 0:
        return None
    return probe.complaint or f"status {probe.status}"
