"""One attempt at a job: claim it, investigate under a heartbeat, and hand in what came of it."""

import itertools
import logging
import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from requests import RequestException

from workers.bot_client import BotClient, NotOursError
from workers.errors import BrokenRunnerError, UnusableInputError
from workers.messages import Findings, Job, Progress, Trial
from workers.protocol import Claim, Setback

Investigate = Callable[[Job, Callable[[Progress], None], Sequence[Trial]], Findings]

log = logging.getLogger(__name__)


class Attempt:
    def __init__(self, bot: BotClient) -> None:
        self._bot = bot
        self._number = 0  # until the claim gives one; they count from 1
        self._positions = itertools.count()
        self._step: str | None = None
        self._over = threading.Event()

    def run(self, investigate: Investigate) -> None:
        try:
            claim = self._bot.claim(f"{socket.gethostname()}:{os.getpid()}")
            self._number = claim.attempt
            threading.Thread(target=self._beat, args=[claim.beat_seconds], daemon=True).start()
            result = self._investigate(investigate, claim)
            if isinstance(result, Findings):
                self._bot.hand_in(self._number, result)
            else:
                self._bot.give_up(self._number, result)
        except NotOursError:
            log.info("job %d: done already, or another runner's", self._bot.job_id)
        except RequestException as error:
            # The bot's record stands, so the job comes round again.
            log.error("job %d: the bot is away or refuses us: %s", self._bot.job_id, error)
        finally:
            self._over.set()

    def hand_back(self) -> None:
        """For a runner that is told to stop, which is no fault of the job: another may have it at once."""
        self._over.set()
        with suppress(NotOursError, RequestException):  # then the lease runs out instead
            self._bot.release(self._number)

    def _investigate(self, investigate: Investigate, claim: Claim) -> Findings | Setback:
        try:
            return investigate(claim.job, self._on_progress, claim.known)
        except NotOursError:
            raise
        except (UnusableInputError, BrokenRunnerError) as error:
            log.error("job %d: %s", self._bot.job_id, error)
            return Setback(reason=str(error), retry=isinstance(error, BrokenRunnerError))
        except Exception as error:
            log.exception("job %d: the investigation broke", self._bot.job_id)
            return Setback(reason=repr(error), retry=True)

    def _on_progress(self, progress: Progress) -> None:
        if self._over.is_set():
            raise NotOursError
        if progress.step != self._step:
            log.info("job %d: %s", self._bot.job_id, progress.step)
        self._step = progress.step
        if progress.trial:
            try:
                self._bot.report_trial(self._number, next(self._positions), progress.trial)
            except RequestException as error:
                # No reason to stop: the findings hold every trial.
                log.warning("job %d: a trial was not reported: %s", self._bot.job_id, error)

    def _beat(self, seconds: float) -> None:
        while not self._over.wait(seconds):
            try:
                self._bot.beat(self._number, self._step)
            except NotOursError:
                self._over.set()
            except RequestException as error:
                log.warning("job %d: a heartbeat was missed: %s", self._bot.job_id, error)
