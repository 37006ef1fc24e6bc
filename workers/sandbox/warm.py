"""Warm processes, which have imported torch already and fork a sandbox for each trial."""

import logging
import os
import socket
import struct
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import psutil

from workers.sandbox.bubblewrap import Sandbox, SandboxSpec
from workers.sandbox.cgroups import Cgroup, sandbox_cgroup
from workers.sandbox.supervision import Limits, ProcessResult, memory_of, supervise

START_SECONDS = 300
FORK_SECONDS = 30
CREDENTIALS = struct.Struct("iII")
# Room for the runner itself, and for a trial to grow in before the next look at it.
HEADROOM_BYTES = 10**9

log = logging.getLogger(__name__)


class WarmProcess:
    def __init__(
        self, sandbox: Sandbox, command: Sequence[str], contents: SandboxSpec, limits: Limits
    ) -> None:
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = sandbox.start_forking(command, contents, limits, theirs.fileno())
        self.lock = threading.Lock()
        self.works: bool | None = None
        self.users = 0
        self.memory = 0

    def run(self, request: bytes, limits: Limits, on_memory: Callable[[int], None]) -> ProcessResult | None:
        """None if no fork could be made. Then the request has not been read."""
        with self.lock:
            if self.works is None:
                self.works = self._becomes_ready()
        if not self.works:
            return None
        (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
        try:
            with sandbox_cgroup(limits.memory_bytes) as cgroup:
                fork = self._fork(request, their_stdout, their_stderr, cgroup)
                return supervise(fork, stdout, stderr, limits, on_memory, cgroup) if fork else None
        finally:
            os.close(stdout)
            os.close(stderr)

    def close(self) -> None:
        self.control.close()
        self.process.kill()
        self.process.wait()

    def _becomes_ready(self) -> bool:
        self.control.settimeout(START_SECONDS)
        try:
            if self.control.recv(16) == b"ready":
                self.memory = memory_of(psutil.Process(self.process.pid))
                return True
            self._give_up("it ended before it was ready")
        except OSError as error:
            self._give_up(f"it did not get ready ({error})")
        return False

    def _give_up(self, reason: str) -> None:
        self.works = False
        log.warning("A warm process is given up, and its trials start in fresh ones: %s", reason)

    def _fork(self, request: bytes, stdout: int, stderr: int, cgroup: Cgroup | None) -> psutil.Process | None:
        ours, theirs = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        ours.settimeout(FORK_SECONDS)
        try:
            with theirs, os.fdopen(stdout), os.fdopen(stderr):
                socket.send_fds(self.control, [b"."], [theirs.fileno(), stdout, stderr])
            greeting, attached, _, _ = ours.recvmsg(1, socket.CMSG_SPACE(CREDENTIALS.size))
            if greeting:
                fork = psutil.Process(CREDENTIALS.unpack(attached[0][2])[0])
                if cgroup:
                    cgroup.add(fork.pid)
                ours.sendall(request)
                return fork
            self._give_up("its fork could not make a sandbox, which takes nested user namespaces")
        except (OSError, psutil.Error) as error:
            self._give_up(f"it made no fork ({error})")
        finally:
            ours.close()
        return None


class WarmPool:
    """Keeps as many warm processes as the memory budget leaves room for beside the running trials."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.lock = threading.Lock()
        self.processes: dict[Hashable, WarmProcess] = {}  # least recently used first
        self.trials: dict[int, int] = {}

    @contextmanager
    def using(self, key: Hashable, start: Callable[[], WarmProcess]) -> Iterator[WarmProcess]:
        with self.lock:
            process = self.processes[key] = self.processes.pop(key) if key in self.processes else start()
            process.users += 1
        try:
            yield process
        finally:
            with self.lock:
                process.users -= 1
            # One that was killed is started anew. One that never worked stays, so as not to be tried again.
            self.drop(
                lambda key: self.processes[key].memory > 0 and self.processes[key].process.poll() is not None
            )

    def note_memory(self, memory: int) -> None:
        """What this thread's trial holds now."""
        with self.lock:
            self.trials[threading.get_ident()] = memory
            if not memory:
                del self.trials[threading.get_ident()]
        self.drop(lambda key: self._held() + HEADROOM_BYTES > self.budget)

    def drop(self, unwanted: Callable[[Hashable], bool]) -> None:
        with self.lock:
            for key, process in list(self.processes.items()):
                if not process.users and unwanted(key):
                    self.processes.pop(key).close()

    def _held(self) -> int:
        return sum(self.trials.values()) + sum(process.memory for process in self.processes.values())
