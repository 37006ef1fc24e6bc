"""Starts the processes of a trial and cleans up after them, so that one run can't affect the next."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import traceback
from pathlib import Path
from typing import Callable, Iterator, NoReturn

from repro_templates.harness.request import (
    TEXT_LENGTH,
    TRACE_FOLDER,
    Json,
    Request,
    project_root,
    wheel_folders,
)

STREAMS = ("stdout", "stderr")
STACK_SIGNAL = signal.SIGUSR2  # makes a process write its stack, even while it holds the GIL
STACK_SECONDS = 0.3
# The runs of a trial share the compile caches and the TORCH_TRACE log, so these survive the cleanup.
KEPT = (".cache", ".triton", "torchinductor_", Path(TRACE_FOLDER).name)
OUR_FOLDER = str(Path(__file__).parents[2])


class LimitError(Exception):
    """The trial exceeded a limit. The message names it: "output", "disk" or "process"."""


def run_forked(work: Callable[[], Json], folder: Path, seconds: float, output_bytes: int) -> Json:
    """Run `work` in a fork. Return its result, or how it crashed or timed out, with its output and time."""
    started = time.monotonic()
    (folder / "cwd").mkdir(parents=True)
    for name in (*STREAMS, "fault"):
        (folder / name).touch()
    pid = os.fork()
    if pid == 0:
        _run_in_child(work, folder)
    try:
        status = _wait(pid, folder, started + seconds, output_bytes)
        taken = time.monotonic() - started
        if status is None:
            os.kill(pid, STACK_SIGNAL)
            time.sleep(STACK_SECONDS)
    finally:
        # Kill compile workers and other leftovers, which must not keep running beside the next run.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    result: Json
    if status is None:
        result = {"ended": "timed-out"}
    elif os.WIFSIGNALED(status):
        result = {"ended": "crashed", "signal": signal.strsignal(os.WTERMSIG(status))}
    elif (folder / "result.json").exists():
        result = json.loads((folder / "result.json").read_bytes())
    else:
        result = {"ended": "crashed"}
    return {**result, "seconds": round(taken, 2), "output": "".join(_tail(folder / name) for name in STREAMS)}


def _run_in_child(work: Callable[[], Json], folder: Path) -> NoReturn:
    try:
        os.setpgid(0, 0)
        for number, name in enumerate(STREAMS, start=1):
            os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), number)
        fault = os.open(folder / "fault", os.O_WRONLY)
        faulthandler.enable(fault, all_threads=False)
        faulthandler.register(STACK_SIGNAL, fault, all_threads=False)
        os.chdir(folder / "cwd")
        pid = os.getpid()
        result = json.dumps(work())
        if os.getpid() == pid:  # the script's own forks end up here too
            (folder / "result.json").write_text(result)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _wait(pid: int, folder: Path, deadline: float, output_bytes: int) -> int | None:
    pause = 0.002  # most runs are short
    while time.monotonic() < deadline:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if sum((folder / name).stat().st_size for name in STREAMS) > output_bytes:
            raise LimitError("output")
        if not all(shutil.disk_usage(place).free for place in (folder, "/dev/shm")):
            raise LimitError("disk")
        if ended:
            return status
        time.sleep(pause := min(pause * 1.05, 0.02))
    return None


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TEXT_LENGTH))
        return file.read(TEXT_LENGTH).decode(errors="replace")


@contextlib.contextmanager
def removing_new_files(script: Path) -> Iterator[None]:
    """Delete the temporary files that the block creates, because they could make the next run fail."""
    before = _files(script)
    yield
    for path in _files(script) - before:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)  # a script may have locked it, or still write there
        else:
            path.unlink(missing_ok=True)


def _files(script: Path) -> set[Path]:
    scratch = Path(tempfile.gettempdir())
    # Only a sandbox has its home in /tmp. Without one, /tmp and /dev/shm are the machine's.
    own = [scratch, Path("/dev/shm")] if Path.home() == Path("/tmp") else [scratch]
    places = [script.parent, *own] if Path.home() == scratch else []
    return {path for place in places for path in place.glob("*") if not path.name.startswith(KEPT)}


def run_reproducer(request: Request) -> Json:
    """Run `python repro.py` as a maintainer would, without the harness, and return its exit status."""
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if not request.models:  # only stand-ins need our package
        folders = [folder for folder in folders if folder != OUR_FOLDER]
    if wheels := wheel_folders():
        folders += [sysconfig.get_path("purelib"), *wheels]  # a wheel must not hide an installed package
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    folder = project_root() if request.project else None
    return {"exit_status": subprocess.call([sys.executable, request.script], env=variables, cwd=folder)}
