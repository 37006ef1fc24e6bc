"""Asking for a task to be run. A message may be lost: `recover` sends it again.

What the control tasks work with.
"""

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
ANSWER = "answer"  # a check of a pull request
CLOSE = "close"
TEND = "tend"  # our comments on an issue whose record is gone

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
    """For the web process, whose answers must not wait for the broker."""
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
    """Enough to ask GitHub and to record its answer."""

    settings: ServerSettings
    database: Database
    github: GitHubApp


@dataclass(frozen=True)
class Context(GitHubContext):
    matrix: Matrix
    send: Send
    queue_length: Callable[[], int]  # of the control tasks' own queue
