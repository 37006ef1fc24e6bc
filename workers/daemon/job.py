"""One attempt at a claimed job: investigate under a heartbeat, and hand in what came of it."""

import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from requests import RequestException

from workers.daemon.bot_client import BotClient, NotOursError
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.follow_up import FollowUp, FollowUpResult
from workers.schema.protocol import AttemptFailure, Claim
from workers.schema.triage import Findings, Job, Progress, Trial

Investigate = Callable[[Job, Callable[[Progress], None], Sequence[Trial]], Findings | FollowUpResult]
Follow = Callable[[FollowUp, Job, Callable[[Progress], None], Sequence[Trial]], FollowUpResult]

log = logging.getLogger(__name__)


class JobAttempt:
    def __init__(self, bot: BotClient, claim: Claim, interrupt: Callable[[], None] = lambda: None) -> None:
        """`interrupt` ends the trials under way."""
        self._bot = bot
        self._claim = claim
        self._interrupt = interrupt
        self._positions = itertools.count()
        self._step: str | None = None
        self._over = threading.Event()
        self._ending = threading.Lock()  # a late beat must not interrupt the next job's trials

    def run(self, investigate: Investigate) -> None:
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            result = self._investigate(investigate)
            if isinstance(result, AttemptFailure):
                self._bot.give_up(self._claim, result)
            else:
                self._bot.hand_in(self._claim, result)
        except NotOursError:
            log.info("%s: no longer ours", self._claim)
        except RequestException as error:
            # The bot's record stands, so the job comes round again.
            log.error("%s: the bot is away or refuses us: %s", self._claim, error)
        finally:
            with self._ending:
                self._over.set()

    def hand_back(self) -> None:
        """For a runner that is told to stop, which is no fault of the job: another may have it at once."""
        self._over.set()
        with suppress(NotOursError, RequestException):  # then the lease runs out instead
            self._bot.release(self._claim)

    def _investigate(self, investigate: Investigate) -> Findings | FollowUpResult | AttemptFailure:
        try:
            return investigate(self._claim.job, self._on_progress, self._claim.known)
        except Exception as error:
            if isinstance(error, NotOursError) or self._over.is_set():
                raise NotOursError from None
            if isinstance(error, UnusableInputError | InfrastructureError):
                log.error("%s: %s", self._claim, error)
                return AttemptFailure(reason=str(error), retry=isinstance(error, InfrastructureError))
            log.exception("%s: the investigation broke", self._claim)
            return AttemptFailure(reason=repr(error), retry=True)

    def _on_progress(self, progress: Progress) -> None:
        if self._over.is_set():
            raise NotOursError
        if progress.step != self._step:
            log.info("%s: %s", self._claim, progress.step)
        self._step = progress.step
        if progress.trial:
            try:
                self._bot.report_trial(self._claim, next(self._positions), progress.trial)
            except RequestException as error:
                # No reason to stop: the findings hold every trial.
                log.warning("%s: a trial was not reported: %s", self._claim, error)

    def _beat(self) -> None:
        while not self._over.wait(self._claim.beat_seconds):
            try:
                self._bot.beat(self._claim, self._step)
            except NotOursError:
                with self._ending:
                    if not self._over.is_set():
                        self._over.set()
                        self._interrupt()
            except RequestException as error:
                log.warning("%s: a heartbeat was missed: %s", self._claim, error)
