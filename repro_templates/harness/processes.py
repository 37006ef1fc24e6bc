"""Runs a function in a forked process, so that it leaves no state behind and may crash or hang.

Keeps the files that one run of a script leaves from the next, whose failure they could cause.

Runs a reproducer as a maintainer would: `python repro.py`, in a process that loads nothing of ours.
"""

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
    WHEELS_FOLDER,
    Json,
    Request,
    project_root,
)

STREAMS = ("stdout", "stderr")
# At this signal a process writes its stack, even while it holds the GIL.
WHERE_ARE_YOU = signal.SIGUSR2
STACK_SECONDS = 0.3


class LimitError(Exception):
    """The trial met the limit that this names."""


def run_forked(work: Callable[[], Json], folder: Path, seconds: float, output_bytes: int) -> Json:
    """Return what `work` returned, or how its process ended; in both cases with its output and its time."""
    started = time.monotonic()
    (folder / "cwd").mkdir(parents=True)
    for name in (*STREAMS, "fault"):
        (folder / name).touch()
    pid = os.fork()
    if pid == 0:
        _be_the_child(work, folder)
    try:
        status = _wait(pid, folder, started + seconds, output_bytes)
        taken = time.monotonic() - started
        if status is None:
            os.kill(pid, WHERE_ARE_YOU)
            time.sleep(STACK_SECONDS)
    finally:
        # Compile workers and the like must not run on beside the next process.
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


def _be_the_child(work: Callable[[], Json], folder: Path) -> NoReturn:
    try:
        os.setpgid(0, 0)
        for number, name in enumerate(STREAMS, start=1):
            os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), number)
        fault = os.open(folder / "fault", os.O_WRONLY)
        faulthandler.enable(fault, all_threads=False)
        faulthandler.register(WHERE_ARE_YOU, fault, all_threads=False)
        os.chdir(folder / "cwd")
        me = os.getpid()
        result = json.dumps(work())
        if os.getpid() == me:  # the script's own forks end up here too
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


# Compile caches, which the runs of a trial share.
KEPT = (".cache", ".triton", "torchinductor_", Path(TRACE_FOLDER).name)


@contextlib.contextmanager
def removing_new_files(script: Path) -> Iterator[None]:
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


OUR_FOLDER = str(Path(__file__).parents[2])


def run_reproducer(request: Request) -> Json:
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if not request.models:  # only stand-ins need our package
        folders = [folder for folder in folders if folder != OUR_FOLDER]
    if wheels := sorted(map(str, Path(WHEELS_FOLDER).glob("*"))):
        folders += [sysconfig.get_path("purelib"), *wheels]  # a wheel hides nothing that is installed
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, folders))}
    folder = project_root() if request.project else None
    return {"exit_status": subprocess.call([sys.executable, request.script], env=variables, cwd=folder)}
