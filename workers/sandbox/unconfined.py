"""What --no-sandbox runs a command in: a scratch folder, a bare environment, and no protection."""

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from workers.sandbox.bubblewrap import FIXED_VARIABLES, Sandbox, SandboxSpec, in_memory
from workers.sandbox.supervision import Limits, ProcessResult, supervise

# It keeps the streams open. A command that closes them just before it exits would be killed in between.
HOLDING_SHELL = ("/bin/sh", "-c", '"$@"; exit $?', "sh")


class Unconfined(Sandbox):
    def __init__(self) -> None:
        super().__init__(user="")
        self.identity = {}

    def run(
        self,
        command: Sequence[str],
        contents: SandboxSpec,
        limits: Limits,
        stdin: bytes = b"",
        on_memory: Callable[[int], None] = lambda memory: None,
    ) -> ProcessResult:
        with tempfile.TemporaryDirectory() as scratch, in_memory(stdin) as request:
            places = {**contents.read_only, **contents.writable}
            for inside, data in contents.files.items():
                path, top = Path(scratch + inside), Path(inside).parts[1]
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
                places[f"/{top}"] = Path(scratch, top)

            def outside(text: str) -> str:
                return re.sub(r"^/[^/:]+", lambda top: str(places.get(top[0], top[0])), text)

            variables = {**FIXED_VARIABLES, **contents.variables, "HOME": scratch, "TMPDIR": scratch}
            with subprocess.Popen(
                [*HOLDING_SHELL, *map(outside, command)],
                env={name: outside(value) for name, value in variables.items()},
                cwd=scratch,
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
