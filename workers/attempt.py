"""One attempt at a job: claim it, investigate under a heartbeat, and hand in what came of it."""

import itertools
import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence

from requests import RequestException

from workers.bot_client import BotClient, NotOursError
from workers.errors import BrokenRunnerError, UnusableInputError
from workers.messages import Findings, Job, Progress, Trial
from workers.protocol import Claim, Setback

Investigate = Callable[[Job, Callable[[Progress], None], Sequence[Trial]], Findings]

log = logging.getLogger(__name__)


def attempt_job(bot: BotClient, investigate: Investigate) -> None:
    try:
        Attempt(bot, bot.claim(f"{socket.gethostname()}:{os.getpid()}")).run(investigate)
    except NotOursError:
        log.info("job %d: done already, or another runner's", bot.job_id)
    except RequestException as error:
        # The bot's record stands, so the job comes round again.
        log.error("job %d: the bot is away or refuses us: %s", bot.job_id, error)


class Attempt:
    def __init__(self, bot: BotClient, claim: Claim) -> None:
        self._bot = bot
        self._claim = claim
        self._positions = itertools.count()
        self._step: str | None = None
        self._ended = threading.Event()
        self._lost = threading.Event()

    def run(self, investigate: Investigate) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            result = self._investigate(investigate)
            if isinstance(result, Findings):
                self._bot.hand_in(self._claim.attempt, result)
            else:
                self._bot.give_up(self._claim.attempt, result)
        except SystemExit:
            # We were told to stop, which is no fault of the job: another runner may have it at once.
            self._bot.release(self._claim.attempt)
            raise
        finally:
            self._ended.set()

    def _investigate(self, investigate: Investigate) -> Findings | Setback:
        try:
            return investigate(self._claim.job, self._on_progress, self._claim.known)
        except NotOursError:
            raise
        except (UnusableInputError, BrokenRunnerError) as error:
            log.error("job %d: %s", self._bot.job_id, error)
            return Setback(reason=str(error), retry=isinstance(error, BrokenRunnerError))
        except Exception as error:
            log.exception("job %d: the investigation broke", self._bot.job_id)
            return Setback(reason=repr(error), retry=True)

    def _on_progress(self, progress: Progress) -> None:
        if self._lost.is_set():
            raise NotOursError
        if progress.step != self._step:
            log.info("job %d: %s", self._bot.job_id, progress.step)
        self._step = progress.step
        if progress.trial:
            try:
                self._bot.report_trial(self._claim.attempt, next(self._positions), progress.trial)
            except RequestException as error:
                # No reason to stop: the findings hold every trial.
                log.warning("job %d: a trial was not reported: %s", self._bot.job_id, error)

    def _beat(self) -> None:
        while not self._ended.wait(self._claim.beat_seconds):
            try:
                self._bot.beat(self._claim.attempt, self._step)
            except NotOursError:
                self._lost.set()
                return
            except RequestException as error:
                log.warning("job %d: a heartbeat was missed: %s", self._bot.job_id, error)
