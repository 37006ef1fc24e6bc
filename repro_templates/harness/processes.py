"""Runs a function in a forked process, so that it leaves no state behind and may crash or hang."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Callable, NoReturn

from repro_templates.harness.request import TEXT_LENGTH, Json


def run_forked(work: Callable[[], Json], folder: Path, deadline: float) -> Json:
    """Return what `work` returned, or how its process ended; in both cases with its output."""
    folder.mkdir()
    sys.stdout.flush()
    pid = os.fork()
    if pid == 0:
        _be_the_child(work, folder)
    status = _wait(pid, deadline)
    # Compile workers and the like must not run on beside the next process.
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    result: Json
    if status is None:
        os.waitpid(pid, 0)
        result = {"ended": "timed-out"}
    elif os.WIFSIGNALED(status):
        result = {"ended": "crashed", "signal": signal.strsignal(os.WTERMSIG(status))}
    elif (folder / "result.json").exists():
        result = json.loads((folder / "result.json").read_bytes())
    else:
        result = {"ended": "crashed"}
    return {**result, "output": _tail(folder / "output")}


def _be_the_child(work: Callable[[], Json], folder: Path) -> NoReturn:
    try:
        os.setpgid(0, 0)
        output = os.open(folder / "output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        faulthandler.enable(os.open(folder / "fault", os.O_WRONLY | os.O_CREAT), all_threads=False)
        (folder / "cwd").mkdir()
        os.chdir(folder / "cwd")
        (folder / "result.json").write_text(json.dumps(work()))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _wait(pid: int, deadline: float) -> int | None:
    while time.monotonic() < deadline:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return status
        time.sleep(0.005)
    return None


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TEXT_LENGTH))
        return file.read(TEXT_LENGTH).decode(errors="replace")
