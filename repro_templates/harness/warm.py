"""A warm process: it imports torch once and forks for each trial, but never reads a request itself.

Standard input is a socket. For each trial the runner sends three descriptors, which become the fork's
standard streams. This is the first process of its sandbox, so all forks end when the runner hangs up. A
runner may instead park the process by sending a listening socket. The next runner to connect takes over.
"""

from __future__ import annotations

import array
import contextlib
import importlib
import json
import os
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from repro_templates.harness.isolation import isolate
from repro_templates.harness.request import LOAD_INDUCTOR, NOTE_BYTES
from repro_templates.harness.sharing import copy_seed
from repro_templates.harness.trial import answer_request
from repro_templates.harness.warming import compile_once, import_torch, import_up_to_cuda, use_huge_pages

# Making huge pages takes up to 0.6 s, and saves each trial 0.05 s.
TRIALS_BEFORE_HUGE_PAGES = 8


def serve(warmth: str, scratch_bytes: int, processes: int) -> None:
    _warm_up(warmth, scratch_bytes, processes)
    runner = socket.socket(fileno=os.dup(0))
    _say_ready(runner)
    trials = 0
    while True:
        message, attached, _, _ = runner.recvmsg(NOTE_BYTES, socket.CMSG_SPACE(3 * array.array("i").itemsize))
        if not message:
            os._exit(0)
        if message == LOAD_INDUCTOR:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Inductor waits for its compilers
            copy_seed()
            compile_once("inductor")
            _say_ready(runner)
            continue
        streams = array.array("i", attached[0][2])
        if len(streams) == 1:
            runner.close()
            runner = _wait_parked(socket.socket(fileno=streams[0]), message)
            continue
        if os.fork() == 0:
            runner.close()
            _run_trial(list(streams), scratch_bytes, processes)
        for stream in streams:
            os.close(stream)
        trials += 1
        if trials == TRIALS_BEFORE_HUGE_PAGES:
            use_huge_pages()


def _warm_up(warmth: str, scratch_bytes: int, processes: int) -> None:
    if warmth == "cuda":
        import_up_to_cuda(lambda: isolate(scratch_bytes, processes))
    elif warmth != "bare":
        import_torch()
        # These modules have no cached bytecode, so each run would otherwise compile them again.
        for name in ("snapshots", "comparison"):
            importlib.import_module(f"repro_templates.harness.{name}")
    if warmth == "compiled":
        compile_once("aot_eager")


def _say_ready(runner: socket.socket) -> None:
    """Send the runner this process's memory in bytes, which means "ready". Exit if it has shared memory."""
    if " rw-s " in Path("/proc/self/maps").read_text():
        sys.exit("a fork could write to this process's shared memory")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:  # the trials that ended meanwhile
            pass
    kilobytes = Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]
    runner.send(str(int(kilobytes) << 10).encode())


def _wait_parked(listener: socket.socket, note: bytes) -> socket.socket:
    """Kill all trials, wait for the next runner, and hand it the last one's note. Exit at its deadline."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(-1, signal.SIGKILL)  # no trial may keep running without a runner
    with listener:
        listener.settimeout(max(0.001, json.loads(note)["until"] - time.time()))
        try:
            runner = listener.accept()[0]
        except OSError:
            os._exit(0)
    runner.send(note)
    return runner


def _run_trial(streams: list[int], scratch_bytes: int, processes: int) -> NoReturn:
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        isolate(scratch_bytes, processes)
        os.write(0, b".")  # the kernel attaches our pid, which the runner needs to watch and kill us
        answer_request()
    except BaseException:
        traceback.print_exc()
    os._exit(1)


serve(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
