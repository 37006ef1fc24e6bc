"""The Celery task of a runner."""

import logging
import os
import threading
from typing import NoReturn

from celery.exceptions import WorkerShutdown
from celery.signals import worker_shutting_down

from workers.attempt import Attempt, Investigate
from workers.bot_client import BotClient
from workers.broker import INVESTIGATE, consume, create_celery, runner_queue
from workers.errors import BrokenRunnerError
from workers.link import LinkSettings, find_link

# An investigation that is ended waits for its running trials. Past this, they die with the process.
WIND_UP_SECONDS = 5

log = logging.getLogger(__name__)


def work(settings: LinkSettings, investigate: Investigate) -> int:
    """Take jobs from the queue of this runner's device until a signal. Gives the exit status."""

    def investigate_job(job_id: int) -> None:
        try:
            # Looked up for each job: the bot may start after us, or come back on another port.
            address, token = find_link(settings)
        except BrokenRunnerError as error:
            log.error("job %s: %s", job_id, error)
            return
        _run_until_stopped(Attempt(BotClient(address, token, job_id)), investigate)

    celery = create_celery(settings)
    celery.task(name=INVESTIGATE, shared=False)(investigate_job)
    log.info("taking %s jobs", settings.device)
    return consume(celery, runner_queue(settings.device))


def _run_until_stopped(attempt: Attempt, investigate: Investigate) -> None:
    """Left to itself, Celery would answer SIGTERM by waiting for the task, which takes minutes."""

    def stop(**_: object) -> NoReturn:
        deadline = threading.Timer(WIND_UP_SECONDS, os._exit, [0])
        deadline.daemon = True
        deadline.start()
        attempt.hand_back()
        raise WorkerShutdown(0)

    worker_shutting_down.connect(stop)
    try:
        attempt.run(investigate)
    finally:
        worker_shutting_down.disconnect(stop)
