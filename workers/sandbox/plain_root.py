"""Runs commands without mounts, by writing a sandbox's contents into a plain folder and rewriting its paths.

Landlock uses this layout, and so does `Unconfined`, which implements --no-sandbox.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from repro_templates.harness.request import ROOT_VARIABLE
from workers.sandbox.spec import FIXED_VARIABLES, Sandbox, SandboxSpec, in_memory
from workers.sandbox.supervision import Limits, ProcessResult, supervise

# The shell keeps the output streams open. We kill a command when they close, which may be before it exits.
HOLDING_SHELL = ("/bin/sh", "-c", '"$@"; exit $?', "sh")


class PlainRoot:
    """A folder that stands for the sandbox's `/`. It holds the files, `tmp`, and a symlink for each mount."""

    def __init__(self, root: Path, contents: SandboxSpec) -> None:
        self.root = root
        self.scratch = root / "tmp"
        self._contents = contents
        mounts = {**contents.read_only, **contents.writable}
        self._mounts = {Path(inside): outside for inside, outside in mounts.items()}
        self._files = {Path(inside): data for inside, data in {**contents.files, **contents.programs}.items()}

    def write(self) -> None:
        for inside, data in self._files.items():
            path = self._new_path(inside)
            path.write_bytes(data)
            path.chmod(0o755 if str(inside) in self._contents.programs else 0o644)
        for inside, outside in self._mounts.items():
            if inside != outside:
                self._new_path(inside).symlink_to(outside)
        self.scratch.mkdir(mode=0o700)

    def command(self, command: Sequence[str]) -> list[str]:
        return [self._host_path(word) for word in command]

    def variables(self) -> dict[str, str]:
        given = {**FIXED_VARIABLES, **self._contents.variables}
        moved = {name: ":".join(map(self._host_path, value.split(":"))) for name, value in given.items()}
        return {**moved, "TMPDIR": str(self.scratch), ROOT_VARIABLE: str(self.root)}

    def _host_path(self, word: str) -> str:
        """Translate a path inside the sandbox into its path on the host. Other words stay unchanged."""
        path = Path(word)
        if not path.is_absolute():
            return word
        # Use a mount's real path and not its symlink, because Python caches bytecode by path.
        for inside, outside in self._mounts.items():
            if path.is_relative_to(inside):
                return str(outside / path.relative_to(inside))
        tops = {("tmp",), *(file.parts[1:2] for file in self._files)}
        return f"{self.root}{word}" if path.parts[1:2] in tops else word

    def _new_path(self, inside: Path) -> Path:
        folder = self.root
        for name in inside.parts[1:-1]:
            folder /= name
            if not folder.exists():
                folder.mkdir()
                folder.chmod(0o755)  # the sandbox's user must be able to enter it, whatever our umask
        return folder / inside.name


class Unconfined(Sandbox):
    """Runs a command in a scratch folder with a clean environment, but with no protection at all."""

    name = "no sandbox"

    def run(
        self,
        command: Sequence[str],
        contents: SandboxSpec,
        limits: Limits,
        stdin: bytes = b"",
        on_memory: Callable[[int], None] = lambda memory: None,
    ) -> ProcessResult:
        with tempfile.TemporaryDirectory() as root, in_memory(stdin) as request:
            layout = PlainRoot(Path(root), contents)
            layout.write()
            with subprocess.Popen(
                [*HOLDING_SHELL, *layout.command(command)],
                env=layout.variables(),
                cwd=layout.scratch,
                stdin=request,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            ) as process:
                assert process.stdout and process.stderr
                streams = process.stdout.fileno(), process.stderr.fileno()
                finished = supervise(psutil.Process(process.pid), *streams, limits, on_memory)
                _end_session(process.pid)
        return replace(finished, status=process.returncode)


def _end_session(leader: int) -> None:
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)
