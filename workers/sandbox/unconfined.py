"""What --no-sandbox runs a command in: a scratch folder, a bare environment, and no protection."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from workers.sandbox.plain_root import PlainRoot
from workers.sandbox.spec import Sandbox, SandboxSpec, in_memory
from workers.sandbox.supervision import Limits, ProcessResult, supervise

# It keeps the streams open. A command that closes them just before it exits would be killed in between.
HOLDING_SHELL = ("/bin/sh", "-c", '"$@"; exit $?', "sh")


class Unconfined(Sandbox):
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
