"""Warm processes, which have already imported torch and fork a new sandbox for each trial.

When a command ends it can park them: they keep listening on a socket, and the next command adopts them.
"""

import logging
import os
import secrets
import select
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
from pydantic import BaseModel, ValidationError

from repro_templates.harness.request import LOAD_INDUCTOR, NOTE_BYTES
from workers.sandbox.spec import Sandbox, SandboxSpec
from workers.sandbox.supervision import Cgroup, Limits, ProcessResult, sandbox_cgroup, supervise

START_SECONDS = 300
FORK_SECONDS = 30
CREDENTIALS = struct.Struct("iII")
# Memory kept free for the runner itself, and for a trial to grow between two measurements.
HEADROOM_BYTES = 10**9
# The assumed size of a parked process, whose real size is known only after adoption. Few are larger.
PARKED_BYTES = 6 * 10**8

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmKey:
    folder: str  # the environment's folder
    digest: str  # a hash of everything else that the process was started with


class ParkingNote(BaseModel):
    """The state that a parked process passes to the runner that adopts it. It exits at the time `until`."""

    key: WarmKey
    memory: int
    has_inductor: bool
    last_use: float
    until: float


class WarmProcess:
    def __init__(self, control: socket.socket, child: subprocess.Popen[bytes] | None = None) -> None:
        """`child` is None for a process that was adopted from another runner."""
        self.control, self.child = control, child
        self.lock = threading.Lock()
        self.works: bool | None = None  # None until its first trial has waited for it
        self.users = 0
        self.memory = 0
        self.last_use = time.time()
        self.wants_inductor = self.has_inductor = False

    @classmethod
    def start(cls, sandbox: Sandbox, command: Sequence[str], contents: SandboxSpec, limits: Limits) -> Self:
        control, child_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with child_end:
            return cls(control, sandbox.start_forking(command, contents, limits, child_end.fileno()))

    @property
    def has_died(self) -> bool:
        poller = select.poll()
        poller.register(self.control, select.POLLHUP)
        return self.memory > 0 and bool(poller.poll(0))

    def run(self, request: bytes, limits: Limits, on_memory: Callable[[int], None]) -> ProcessResult | None:
        """Run the request in a new fork. If no fork can be made, run nothing and return None."""
        with self.lock:
            if self.works is None:
                self.works = self._wait_until_ready()
            if self.works and self.wants_inductor and not self.has_inductor:
                self.has_inductor = True
                self.works = self._wait_until_ready(after=LOAD_INDUCTOR)
        if not self.works:
            return None
        (stdout, child_stdout), (stderr, child_stderr) = os.pipe(), os.pipe()
        try:
            with sandbox_cgroup(limits.memory_bytes) as cgroup:
                fork = self._fork(request, child_stdout, child_stderr, cgroup)
                return supervise(fork, stdout, stderr, limits, on_memory, cgroup) if fork else None
        finally:
            os.close(stdout)
            os.close(stderr)

    def close(self) -> None:
        self.control.close()
        if self.child:
            self.child.kill()
            self.child.wait()

    def park(self, address: str, note: ParkingNote) -> None:
        """Leave the process listening at `address` for another runner, or kill it if it never worked."""
        if not self.works:
            self.close()
            return
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(address)
                listener.listen()
                socket.send_fds(self.control, [note.model_dump_json().encode()], [listener.fileno()])
        except OSError as error:
            log.info("A warm process ends, as it can't be parked: %s", error)
            self.close()
        self.control.close()

    def _wait_until_ready(self, after: bytes = b"") -> bool:
        self.control.settimeout(START_SECONDS)
        try:
            if after:
                self.control.send(after)
            if memory := self.control.recv(32):
                self.memory = int(memory)
                return True
            self._give_up("it ended before it was ready")
        except OSError as error:
            self._give_up(f"it did not get ready ({error})")
        return False

    def _give_up(self, reason: str) -> None:
        self.works = False
        log.warning("A warm process is given up, and its trials start in fresh ones: %s", reason)

    def _fork(self, request: bytes, stdout: int, stderr: int, cgroup: Cgroup | None) -> psutil.Process | None:
        ours, child_end = socket.socketpair()
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        ours.settimeout(FORK_SECONDS)
        try:
            with child_end, os.fdopen(stdout), os.fdopen(stderr):
                socket.send_fds(self.control, [b"."], [child_end.fileno(), stdout, stderr])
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
    """Keeps as many warm processes as fit into the memory budget beside the running trials."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.parked: Path | None = None  # the folder in which earlier runners have parked their processes
        self.lock = threading.Lock()
        self.processes: dict[WarmKey, WarmProcess] = {}  # least recently used first
        self.trials: dict[int, int] = {}  # the memory of each running trial, by its thread's id

    @contextmanager
    def using(self, key: WarmKey, start: Callable[[], WarmProcess]) -> Iterator[WarmProcess]:
        with self.lock:
            process = self.processes.pop(key, None) or self._adopt(key) or start()
            self.processes[key] = process
            process.users += 1
        try:
            yield process
        finally:
            with self.lock:
                process.users -= 1
                process.last_use = time.time()
            # Drop a killed process, to restart it. Keep one that never worked, so that it isn't retried.
            self.drop(lambda key: self.processes[key].has_died)

    def note_memory(self, memory: int) -> None:
        """Record the memory of this thread's trial. While over the budget, stop idle or parked processes."""
        with self.lock:
            self.trials[threading.get_ident()] = memory
            if not memory:
                del self.trials[threading.get_ident()]
            parked = PARKED_BYTES * len(list(self.parked.glob("*"))) if self.parked else 0
            is_tight = self._memory_in_use() + parked + HEADROOM_BYTES > self.budget
        if self.parked and parked and is_tight:
            self.adopt_all(self.parked)
        self.drop(lambda key: self._memory_in_use() + HEADROOM_BYTES > self.budget)

    def drop(self, unwanted: Callable[[WarmKey], bool]) -> None:
        """Stop each idle process whose key `unwanted` accepts, least recently used first."""
        with self.lock:
            for key, process in list(self.processes.items()):
                if not process.users and unwanted(key):
                    self.processes.pop(key).close()

    def park_all(self, folder: Path, seconds: float) -> None:
        """Park all idle processes in `folder`. Each waits until `seconds` after its last trial."""
        with self.lock, _short_path(folder) as place:
            for key, process in list(self.processes.items()):
                if not process.users:
                    note = ParkingNote(
                        key=key,
                        memory=process.memory,
                        has_inductor=process.has_inductor,
                        last_use=process.last_use,
                        until=process.last_use + seconds,
                    )
                    # The name is random, because two commands may each park a process with the same key.
                    self.processes.pop(key).park(str(place / f"{key.digest}-{secrets.token_hex(4)}"), note)

    def adopt_all(self, folder: Path) -> None:
        """Adopt all processes that are parked in `folder`, so that they count against our budget."""
        with self.lock, _short_path(folder) as place:
            for note, process in filter(None, map(_take_over, list(place.iterdir()))):
                if self.processes.setdefault(note.key, process) is not process:
                    process.close()
            self.processes = dict(sorted(self.processes.items(), key=lambda item: item[1].last_use))

    def _adopt(self, key: WarmKey) -> WarmProcess | None:
        """Adopt one parked process with this key, if any. The rest stay parked for other commands."""
        if not self.parked:
            return None
        with _short_path(self.parked) as place:
            adopted = next(filter(None, map(_take_over, place.glob(f"{key.digest}-*"))), None)
        return adopted[1] if adopted else None

    def _memory_in_use(self) -> int:
        return sum(self.trials.values()) + sum(process.memory for process in self.processes.values())


@contextmanager
def _short_path(folder: Path) -> Iterator[Path]:
    """Yield a short alias for the folder, because a socket's path is limited to 107 bytes."""
    folder.mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(folder, os.O_DIRECTORY)
    try:
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _take_over(address: Path) -> tuple[ParkingNote, WarmProcess] | None:
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    control.settimeout(FORK_SECONDS)
    try:
        control.connect(str(address))
        note = ParkingNote.model_validate_json(control.recv(NOTE_BYTES))
    except (OSError, ValidationError):  # it has expired, or another runner adopted it first
        control.close()
        return None
    finally:
        address.unlink(missing_ok=True)
    process = WarmProcess(control)
    process.works, process.memory, process.last_use = True, note.memory, note.last_use
    process.has_inductor = note.has_inductor
    return note, process
