"""A runner's main loop: it tells the bot that it is alive, and claims work whenever the broker wakes it."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from celery.exceptions import WorkerShutdown
from celery.signals import worker_shutting_down
from requests import RequestException

from workers.broker import WAKE, consume, create_celery, runner_queue
from workers.daemon.attempt import Follow, Investigate, JobAttempt, RoundAttempt, Sweeper
from workers.daemon.bot_client import BotClient, OtherVersionError
from workers.errors import InfrastructureError
from workers.link import LinkSettings, find_link
from workers.schema.protocol import Presence, our_version

# On shutdown, running trials get this long to stop. Then they die with the process.
WIND_UP_SECONDS = 5
FIRST_BEAT_SECONDS = 1.0  # used until the bot's first reply gives the interval

log = logging.getLogger(__name__)


class RunnerLoop:
    def __init__(
        self,
        settings: LinkSettings,
        investigate: Investigate,
        follow: Follow,
        interrupt: Callable[[], None],
        sweeper: Sweeper | None = None,
    ) -> None:
        self._settings = settings
        self._investigate = investigate
        self._follow = follow
        self._interrupt = interrupt
        self._sweeper = sweeper
        self._name = f"{socket.gethostname()}:{os.getpid()}"
        self._idle = True

    def take_jobs(self) -> None:
        """Claim and run work until the bot has no more."""
        self._idle = False
        try:
            while self._take_one(self._bot()):
                pass
        except (InfrastructureError, RequestException, ValueError) as error:
            log.error("can't ask the bot for a job: %s", error)
        finally:
            self._idle = True

    def show_presence(self) -> NoReturn:
        """Tell the bot at regular intervals that this runner is alive. This never returns."""
        seconds, misses = FIRST_BEAT_SECONDS, 0
        while True:
            try:
                seconds, misses = self._bot().show_presence(self._presence()).beat_seconds, 0
            except (InfrastructureError, RequestException, ValueError) as error:
                misses += 1
                # The bot may only be starting, so warn from the tenth miss on. Warn of a wrong version at
                # once.
                if misses % 100 == 10 or (isinstance(error, OtherVersionError) and misses < 10):
                    misses = max(misses, 10)
                    log.warning("the bot is away or refuses us: %s", error)
            time.sleep(seconds)

    def _take_one(self, bot: BotClient) -> bool:
        """Claim and run one job, or else one round of checks. Return False if the bot has neither."""
        if claim := bot.claim(self._presence()):
            job = JobAttempt(bot, claim, self._interrupt)
            task = partial(self._follow, claim.follow_up) if claim.follow_up else self._investigate
            _run_until_stopped(partial(job.run, task), job.hand_back)
            return True
        if self._sweeper and (claimed := bot.claim_round(self._presence())):
            checks = RoundAttempt(bot, claimed, self._sweeper)
            _run_until_stopped(checks.run, checks.hand_back)
            return True
        return False

    def _bot(self) -> BotClient:
        # Look it up each time, because the bot may start after us, or restart on another port.
        return BotClient(*find_link(self._settings))

    def _presence(self) -> Presence:
        return Presence(name=self._name, device=self._settings.device, idle=self._idle)


def work(
    settings: LinkSettings,
    investigate: Investigate,
    follow: Follow,
    interrupt: Callable[[], None] = lambda: None,
    sweeper: Sweeper | None = None,
) -> int:
    """Take jobs for this runner's device until a signal arrives, and return the exit status."""
    loop = RunnerLoop(settings, investigate, follow, interrupt, sweeper)

    def wake() -> None:  # Celery doesn't accept a bound method
        loop.take_jobs()

    celery = create_celery(settings)
    celery.task(name=WAKE, shared=False)(wake)
    threading.Thread(target=loop.show_presence, daemon=True).start()
    log.info("taking %s jobs, with version %s", settings.device, our_version())
    return consume(celery, runner_queue(settings.device))


def _run_until_stopped(run: Callable[[], None], hand_back: Callable[[], None]) -> None:
    """Call `run`. On SIGTERM, call `hand_back` and exit, where Celery would wait minutes for the task."""

    def stop(**_: object) -> NoReturn:
        deadline = threading.Timer(WIND_UP_SECONDS, os._exit, [0])
        deadline.daemon = True
        deadline.start()
        hand_back()
        raise WorkerShutdown(0)

    worker_shutting_down.connect(stop)
    try:
        run()
    finally:
        worker_shutting_down.disconnect(stop)
