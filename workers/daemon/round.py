"""One attempt at a round of checks: as many at once as the executor is wide, under a heartbeat."""

import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from requests import HTTPError, RequestException

from workers.daemon.bot_client import PATIENT, BotClient, NotOursError, failure_for_refusal
from workers.errors import InfrastructureError, UnusableInputError
from workers.investigation.trials import TrialPool
from workers.schema.protocol import AttemptFailure
from workers.schema.sweep import Check, CheckResult, Round
from workers.schema.triage import Matrix, Message, Progress
from workers.sweep.executor import SweepExecutor, SweepRunner
from workers.sweep.probe_history import ProbeRecheck
from workers.sweep.recheck import recheck

log = logging.getLogger(__name__)


class Sweeper:
    """Keeps what the rounds of one sweep have learnt of its versions."""

    def __init__(self, executor: SweepRunner) -> None:
        self.executor = executor
        self._nights: dict[int, SweepExecutor] = {}

    def night_for(self, held: Round) -> SweepExecutor:
        first = held.checks[0]
        baseline = first.findings.baseline if first.findings else None
        matrix = Matrix(device=baseline.device, python=baseline.python) if baseline else first.job.matrix
        self.executor.prepare_for(matrix)
        self._nights = {
            held.sweep_id: self._nights.get(held.sweep_id) or SweepExecutor(self.executor, held.broken)
        }
        return self._nights[held.sweep_id]


def carry_out(check: Check, night: SweepExecutor, on_progress: Callable[[Progress], None]) -> CheckResult:
    known = [*(check.findings.trials if check.findings else []), *check.known]
    with TrialPool(night, on_progress, known) as pool:
        if check.findings:
            return recheck(check.job, check.findings, pool, night)
        return ProbeRecheck(check.job, check.watch, pool, night).run()


class RoundAttempt:
    def __init__(self, bot: BotClient, held: Round, sweeper: Sweeper) -> None:
        self._bot = bot
        self._held = held
        self._sweeper = sweeper
        self._positions = itertools.count()
        self._over = threading.Event()
        self._ending = threading.Lock()  # a late beat must not interrupt the next job's trials

    def run(self) -> None:
        log.info("sweep %d: a round of %d", self._held.sweep_id, len(self._held.checks))
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            self._check_all()
        finally:
            with self._ending:
                self._over.set()

    def hand_back(self) -> None:
        self._stop()
        with suppress(NotOursError, RequestException):  # then the lease runs out instead
            self._bot.report_on_round(self._held, "release", Message())

    def _check_all(self) -> None:
        try:
            night = self._sweeper.night_for(self._held)
        except InfrastructureError as error:
            for check in self._held.checks:
                self._hand_in(check, _setback(check, error))
            return
        # One more than the executor's width, so that no core waits for a report to be sent.
        threads = ThreadPoolExecutor(night.width + 1)
        for done in [threads.submit(self._check, check, night) for check in self._held.checks]:
            done.result()
        threads.shutdown()

    def _check(self, check: Check, night: SweepExecutor) -> None:
        if self._over.is_set():
            return
        try:
            self._hand_in(check, carry_out(check, night, lambda progress: self._on_progress(check, progress)))
        except Exception as error:
            if not self._over.is_set():
                self._hand_in(check, _setback(check, error))

    def _hand_in(self, check: Check, result: CheckResult | AttemptFailure) -> None:
        if isinstance(result, AttemptFailure):
            self._report(f"checks/{check.id}/setback", result)
        elif isinstance(error := self._report(f"checks/{check.id}/result", result), HTTPError):
            self._hand_in(check, failure_for_refusal(error))

    def _on_progress(self, check: Check, progress: Progress) -> None:
        if progress.trial:
            self._report(f"checks/{check.id}/trials/{next(self._positions)}", progress.trial)
        if self._over.is_set():
            raise NotOursError

    def _report(self, path: str, message: Message) -> RequestException | None:
        """Gives the failure, if the bot didn't take it."""
        try:
            self._bot.report_on_round(self._held, path, message, PATIENT)
        except NotOursError:
            self._stop()
        except RequestException as error:
            # The bot's record stands, so the check comes round again.
            log.error("sweep %d: the bot is away or refuses us: %s", self._held.sweep_id, error)
            return error
        return None

    def _beat(self) -> None:
        while not self._over.wait(self._held.beat_seconds):
            try:
                self._bot.report_on_round(self._held, "beat", Message())
            except NotOursError:
                self._stop()
            except RequestException as error:
                log.warning("sweep %d: a heartbeat was missed: %s", self._held.sweep_id, error)

    def _stop(self) -> None:
        with self._ending:
            if not self._over.is_set():
                self._over.set()
                self._sweeper.executor.interrupt()


def _setback(check: Check, error: Exception) -> AttemptFailure:
    if isinstance(error, UnusableInputError | InfrastructureError):
        log.error("check %d: %s", check.id, error)
        return AttemptFailure(reason=str(error), retry=isinstance(error, InfrastructureError))
    log.error("check %d broke", check.id, exc_info=error)
    return AttemptFailure(reason=repr(error), retry=True)
