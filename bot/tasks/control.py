"""The control worker: the tasks of this package, under Celery."""

from collections.abc import Callable

from bot.github.app import GitHubApp
from bot.jobs import default_matrix
from bot.settings import ServerSettings
from bot.store.database import open_database
from bot.tasks.context import Context
from bot.tasks.dispatch import dispatch
from bot.tasks.ingest import ingest
from bot.tasks.publish import publish
from bot.tasks.recover import recover
from bot.tasks.sending import DISPATCH, INGEST, PUBLISH, RECOVER, send_now
from workers.broker import CONTROL_QUEUE, consume, create_celery

TASKS: dict[str, Callable[..., None]] = {
    INGEST: ingest,
    DISPATCH: dispatch,
    PUBLISH: publish,
    RECOVER: recover,
}


def run_control(settings: ServerSettings) -> int:
    celery = create_celery(settings)
    context = Context(
        settings, open_database(settings), GitHubApp(settings), default_matrix(), send_now(celery)
    )
    for name, task in TASKS.items():
        celery.task(name=name, shared=False)(_bound(task, context))
    return consume(celery, CONTROL_QUEUE)


def _bound(task: Callable[..., None], context: Context) -> Callable[..., None]:
    def run(*ids: int) -> None:
        task(context, *ids)

    return run
