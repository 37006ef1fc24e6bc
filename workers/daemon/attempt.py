"""A runner's side of a lease: the heartbeat, and the reports on the work that it covers."""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from requests import RequestException

from workers.daemon.bot_client import BotClient, Held, NotOursError, Result
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.protocol import AttemptFailure
from workers.schema.triage import Progress

OnProgress = Callable[[Progress], None]

log = logging.getLogger(__name__)


class Attempt:
    """One attempt at leased work. `item` names one piece of it, where the lease covers several."""

    def __init__(self, bot: BotClient, held: Held, name: str, interrupt: Callable[[], None]) -> None:
        """`name` is for the log. `interrupt` ends the trials under way."""
        self.name = name
        self._bot = bot
        self._held = held
        self._interrupt = interrupt
        self._positions = itertools.count()
        self._step: str | None = None
        self._over = threading.Event()
        self._ending = threading.Lock()  # a late beat must not interrupt the next attempt's trials

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Keep the lease meanwhile, and interrupt the trials if the bot ends it."""
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            yield
        finally:
            with self._ending:
                self._over.set()

    def run_and_report(self, task: Callable[[OnProgress], Result], item: str = "") -> None:
        """Run a task, reporting each trial, and then its result or its failure."""
        if self._over.is_set():
            return
        try:
            result = task(partial(self._on_progress, item))
        except Exception as error:
            self.give_up(error, item)
        else:
            with self._reporting("the result"):
                self._bot.hand_in(self._held, result, item)

    def give_up(self, error: Exception, item: str = "") -> None:
        if self._over.is_set():  # the error comes from our own interruption
            return
        name = f"{self.name} {item}".rstrip("/ ")
        if isinstance(error, UnusableInputError | InfrastructureError):
            log.error("%s: %s", name, error)
            failure = AttemptFailure(reason=str(error), retry=isinstance(error, InfrastructureError))
        else:
            log.error("%s: unexpected error", name, exc_info=error)
            failure = AttemptFailure(reason=repr(error), retry=True)
        with self._reporting("the failure"):
            self._bot.give_up(self._held, failure, item)

    def hand_back(self) -> None:
        """Release the work when the runner is told to stop, so that another can have it at once."""
        self._stop()
        with self._reporting("the release"):
            self._bot.release(self._held)

    def _on_progress(self, item: str, progress: Progress) -> None:
        if progress.step != self._step and not item:  # a round has thousands of steps
            log.info("%s: %s", self.name, progress.step)
        self._step = progress.step
        if progress.trial and not self._over.is_set():
            with self._reporting("a trial"):
                self._bot.report_trial(self._held, next(self._positions), progress.trial, item)
        if self._over.is_set():
            raise NotOursError

    def _beat(self) -> None:
        while not self._over.wait(self._held.beat_seconds):
            with self._reporting("a heartbeat"):
                self._bot.beat(self._held, self._step)

    @contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except NotOursError:
            if self._stop():
                log.info("%s: no longer ours", self.name)
        except RequestException as error:
            # No reason to stop: a result holds every trial, and work that never ends is queued again.
            log.warning("%s: %s did not reach the bot: %s", self.name, what, error)

    def _stop(self) -> bool:
        """Interrupt the trials. False if the attempt was over already."""
        with self._ending:
            if self._over.is_set():
                return False
            self._over.set()
            self._interrupt()
            return True
