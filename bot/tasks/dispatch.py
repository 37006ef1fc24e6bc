"""The tasks' names, the context that they run with, and sending them. `recover` resends a lost message."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Full, Queue

from celery import Celery

from bot.github.app import GitHubApp
from bot.settings import ServerSettings
from bot.store.database import Database
from workers.broker import CONTROL_QUEUE, WAKE, runner_queue
from workers.schema.triage import Device, Matrix

log = logging.getLogger(__name__)

INGEST = "ingest"
PUBLISH = "publish"
RECOVER = "recover"
CATCH_UP = "catch-up"
CONFIRM = "confirm"
REREAD = "reread"
TIDY = "tidy"
SWEEP = "sweep"
FILE = "file"
ANSWER = "answer"  # writes our comments on a pull request
CLOSE = "close"
TEND = "tend"  # updates our comments on an erased or transferred issue

BACKLOG = 1000


@dataclass(frozen=True)
class TaskCall:
    task: str
    row_id: int | None = None
    queue: str = CONTROL_QUEUE

    @property
    def arguments(self) -> list[int]:
        return [] if self.row_id is None else [self.row_id]


Send = Callable[[TaskCall], None]


def wake(device: Device) -> TaskCall:
    return TaskCall(WAKE, queue=runner_queue(device))


def send_now(celery: Celery) -> Send:
    def send(call: TaskCall) -> None:
        celery.send_task(call.task, call.arguments, queue=call.queue)

    return send


def in_background(send: Send) -> Send:
    """Wrap `send` to run in a thread, so that a web request never waits for the broker."""
    backlog: Queue[TaskCall] = Queue(BACKLOG)

    def drain() -> None:
        while True:
            call = backlog.get()
            try:
                send(call)
            except Exception as error:
                log.warning("%s is left to recover, as the broker failed: %s", call, error)

    def enqueue(call: TaskCall) -> None:
        with suppress(Full):
            backlog.put_nowait(call)

    threading.Thread(target=drain, daemon=True).start()
    return enqueue


@dataclass(frozen=True)
class GitHubContext:
    """What a function needs to call GitHub and to store the answer."""

    settings: ServerSettings
    database: Database
    github: GitHubApp


@dataclass(frozen=True)
class Context(GitHubContext):
    matrix: Matrix
    send: Send
    queue_length: Callable[[], int]  # returns how many control tasks are waiting in the broker
