"""The Celery task of a runner."""

import logging
from typing import NoReturn

from celery.exceptions import WorkerShutdown
from celery.signals import worker_shutting_down

from workers.attempt import Investigate, attempt_job
from workers.bot_client import BotClient
from workers.broker import INVESTIGATE, consume, create_celery, runner_queue
from workers.errors import BrokenRunnerError
from workers.link import LinkSettings, find_link

log = logging.getLogger(__name__)


def work(settings: LinkSettings, investigate: Investigate) -> int:
    """Take jobs from the queue of this runner's device until a signal. Gives the exit status."""

    def investigate_job(job_id: int) -> None:
        # Celery would wait for the task, which takes minutes.
        worker_shutting_down.connect(_interrupt)
        try:
            # Looked up for each job: the bot may start after us, or come back on another port.
            attempt_job(BotClient(*find_link(settings), job_id), investigate)
        except BrokenRunnerError as error:
            log.error("job %s: %s", job_id, error)
        finally:
            worker_shutting_down.disconnect(_interrupt)

    celery = create_celery(settings)
    celery.task(name=INVESTIGATE, shared=False)(investigate_job)
    log.info("taking %s jobs", settings.device)
    return consume(celery, runner_queue(settings.device))


def _interrupt(**_: object) -> NoReturn:
    raise WorkerShutdown(0)
