"""The clock. It keeps no state, and a second one only makes `recover` run twice as often."""

from bot.settings import ServerSettings
from bot.tasks.sending import RECOVER
from workers.broker import create_celery


def run_clock(settings: ServerSettings) -> None:
    celery = create_celery(settings)
    celery.conf.beat_schedule = {RECOVER: {"task": RECOVER, "schedule": settings.retry_seconds}}
    celery.Beat(scheduler="celery.beat:Scheduler", quiet=True, redirect_stdouts=False).run()
