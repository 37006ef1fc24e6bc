"""The control worker, which runs this package's tasks under Celery, and the clock that sends `recover`."""

import logging
from collections.abc import Callable
from functools import partial

from kombu.exceptions import OperationalError
from sqlalchemy.exc import DBAPIError

from bot.github.app import GitHubApp
from bot.jobs import default_matrix
from bot.settings import ServerSettings
from bot.store.database import cause_of, open_database
from bot.tasks.catch_up import catch_up, reread
from bot.tasks.dispatch import (
    ANSWER,
    CATCH_UP,
    CLOSE,
    CONFIRM,
    FILE,
    INGEST,
    PUBLISH,
    RECOVER,
    REREAD,
    SWEEP,
    TEND,
    TIDY,
    Context,
    send_now,
)
from bot.tasks.ingest import ingest
from bot.tasks.orphans import update_orphan
from bot.tasks.publish import publish
from bot.tasks.pull_requests import answer
from bot.tasks.recover import find_closable, recover, tidy
from bot.tasks.repository_sync import confirm_task
from bot.tasks.sweep import file_regression, sweep
from workers.broker import CONTROL_QUEUE, consume, create_celery, queue_length

TASKS: dict[str, Callable[..., None]] = {
    INGEST: ingest,
    PUBLISH: publish,
    RECOVER: recover,
    CATCH_UP: catch_up,
    CONFIRM: confirm_task,
    REREAD: reread,
    TIDY: tidy,
    SWEEP: sweep,
    FILE: file_regression,
    ANSWER: answer,
    CLOSE: find_closable,
    TEND: update_orphan,
}

log = logging.getLogger(__name__)


def run_control(settings: ServerSettings) -> int:
    celery = create_celery(settings)
    context = Context(
        settings=settings,
        database=open_database(settings),
        github=GitHubApp(settings),
        matrix=default_matrix(),
        send=send_now(celery),
        queue_length=partial(queue_length, celery, CONTROL_QUEUE),
    )
    for name, task in TASKS.items():
        celery.task(name=name, shared=False)(_bound(task, context))
    return consume(celery, CONTROL_QUEUE)


def _bound(task: Callable[..., None], context: Context) -> Callable[..., None]:
    def run(*ids: int) -> None:
        try:
            task(context, *ids)
        except DBAPIError as error:
            log.error("%s is left to recover, as the database failed: %s", task.__name__, cause_of(error))
        except OperationalError as error:
            log.error("%s is left to recover, as the broker failed: %s", task.__name__, error)

    return run


def run_clock(settings: ServerSettings) -> None:
    celery = create_celery(settings)
    celery.conf.beat_schedule = {RECOVER: {"task": RECOVER, "schedule": settings.retry_seconds}}
    celery.Beat(scheduler="celery.beat:Scheduler", quiet=True, redirect_stdouts=False).run()
