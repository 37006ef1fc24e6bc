"""Runs work that a runner has claimed, which is a job or a round of checks, and reports it to the bot.

The claim is a lease: it lasts while the runner sends heartbeats, and the bot can end it at any time.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from requests import RequestException

from workers.daemon.bot_client import BotClient, Lease, LeaseLostError, Result
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.follow_up import FollowUp, FollowUpResult
from workers.schema.protocol import AttemptFailure, Claim
from workers.schema.sweep import Check, CheckResult, Round
from workers.schema.triage import Findings, Job, Matrix, Progress, Trial
from workers.search.resume import resume
from workers.search.trials import TrialPool
from workers.sweep.change_check import PullRequestCheck
from workers.sweep.recheck import recheck, with_fix_in_the_repository
from workers.sweep.shared_executor import SweepExecutor, SweepRunner
from workers.sweep.suites import CheckTrials
from workers.sweep.watch import WatchCheck

log = logging.getLogger(__name__)

OnProgress = Callable[[Progress], None]
Investigate = Callable[[Job, OnProgress, Sequence[Trial]], Findings | FollowUpResult]
Follow = Callable[[FollowUp, Job, OnProgress, Sequence[Trial]], FollowUpResult]


class Attempt:
    """One attempt at leased work. If the lease covers several checks, `item` is one check's URL path."""

    def __init__(self, bot: BotClient, lease: Lease, name: str, interrupt: Callable[[], None]) -> None:
        """`name` labels the log's lines, and `interrupt` stops the running trials."""
        self.name = name
        self._bot = bot
        self._lease = lease
        self._interrupt = interrupt
        self._positions = itertools.count()
        self._step: str | None = None
        self._ended = threading.Event()
        # Keeps a late heartbeat from interrupting the next attempt's trials.
        self._ending_lock = threading.Lock()

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        """Send heartbeats while the block runs, then end the attempt. A lost lease interrupts the trials."""
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            yield
        finally:
            with self._ending_lock:
                self._ended.set()

    def run_and_report(self, task: Callable[[OnProgress], Result], item: str = "") -> None:
        """Run a task, reporting each trial, and then its result or its failure."""
        if self._ended.is_set():
            return
        try:
            result = task(partial(self._on_progress, item))
        except Exception as error:
            self.give_up(error, item)
        else:
            with self._reporting("the result"):
                self._bot.report_result(self._lease, result, item)

    def give_up(self, error: Exception, item: str = "") -> None:
        """Log the error and report it to the bot, which may retry unless it is an UnusableInputError."""
        if self._ended.is_set():  # the error comes from our own interruption
            return
        name = f"{self.name} {item}".rstrip("/ ")
        if isinstance(error, UnusableInputError | InfrastructureError):
            log.error("%s: %s", name, error)
            failure = AttemptFailure(reason=str(error), retry=isinstance(error, InfrastructureError))
        else:
            log.error("%s: unexpected error", name, exc_info=error)
            failure = AttemptFailure(reason=repr(error), retry=True)
        with self._reporting("the failure"):
            self._bot.give_up(self._lease, failure, item)

    def hand_back(self) -> None:
        """Stop the trials and release the lease, so that another runner can take the work at once."""
        self._stop()
        with self._reporting("the release"):
            self._bot.release(self._lease)

    def _on_progress(self, item: str, progress: Progress) -> None:
        if progress.step != self._step and not item:  # a round has thousands of steps
            log.info("%s: %s", self.name, progress.step)
        self._step = progress.step
        if progress.trial and not self._ended.is_set():
            with self._reporting("a trial"):
                self._bot.report_trial(self._lease, next(self._positions), progress.trial, item)
        if self._ended.is_set():
            raise LeaseLostError

    def _beat(self) -> None:
        while not self._ended.wait(self._lease.beat_seconds):
            with self._reporting("a heartbeat"):
                self._bot.beat(self._lease, self._step)

    @contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        """Handle the errors of a request to the bot: stop if the lease is lost, and log a network failure."""
        try:
            yield
        except LeaseLostError:
            if self._stop():
                log.info("%s: no longer ours", self.name)
        except RequestException as error:
            # Carry on: the result repeats every trial, and the bot requeues work that never finishes.
            log.warning("%s: %s did not reach the bot: %s", self.name, what, error)

    def _stop(self) -> bool:
        """End the attempt and interrupt its trials. Return False if it had already ended."""
        with self._ending_lock:
            if self._ended.is_set():
                return False
            self._ended.set()
            self._interrupt()
            return True


class JobAttempt(Attempt):
    def __init__(self, bot: BotClient, claim: Claim, interrupt: Callable[[], None] = lambda: None) -> None:
        super().__init__(bot, claim, str(claim), interrupt)
        self._claim = claim

    def run(self, investigate: Investigate) -> None:
        claim = self._claim
        with self.heartbeat():
            self.run_and_report(lambda on_progress: investigate(claim.job, on_progress, claim.known))


class Sweeper:
    """Reuses one executor for all rounds of a sweep, so that it remembers which new versions are broken."""

    def __init__(self, runner: SweepRunner) -> None:
        self.runner = runner
        self._executors: dict[int, SweepExecutor] = {}  # by the sweep's id

    def executor_for(self, claimed: Round) -> SweepExecutor:
        """Prepare the runner for this round, and return its sweep's executor. A pull request gets its own."""
        first = claimed.checks[0]
        baseline = first.findings.baseline if first.findings else None
        matrix = Matrix(device=baseline.device, python=baseline.python) if baseline else first.job.matrix
        self.runner.prepare_for(matrix)
        if claimed.pull_request:
            return SweepExecutor(self.runner)
        if claimed.sweep_id not in self._executors:
            self._executors = {claimed.sweep_id: SweepExecutor(self.runner, claimed.broken)}
        return self._executors[claimed.sweep_id]


def run_check(check: Check, executor: SweepExecutor, on_progress: OnProgress) -> CheckResult:
    """Run one check of a sweep: either watched tests, or an issue's script on the new versions."""
    trials = CheckTrials(executor, on_progress, check.known)
    if check.watch:
        return WatchCheck(check.job, check.watch, trials).run()
    assert check.findings
    own = [trial for trial in check.known if not CheckTrials.has_label(trial)]
    with TrialPool(executor, on_progress, [*check.findings.trials, *own]) as pool:
        checked = recheck(check.job, check.findings, pool, executor)
    return with_fix_in_the_repository(checked, check.job, check.findings, trials)


def run_pull_check(
    check: Check, executor: SweepExecutor, change: PullRequestCheck, on_progress: OnProgress
) -> CheckResult:
    """Run an issue's script on a pull request, and return the pull request's effect on it."""
    assert check.findings
    with TrialPool(executor, on_progress, check.findings.trials) as pool:
        return CheckResult(answer=change.answer_for(resume(check.job, check.findings, pool, executor)))


class RoundAttempt(Attempt):
    def __init__(self, bot: BotClient, claimed: Round, sweeper: Sweeper) -> None:
        name = str(claimed.pull_request or f"sweep {claimed.sweep_id}")
        super().__init__(bot, claimed, name, sweeper.runner.interrupt)
        self._round = claimed
        self._sweeper = sweeper

    def run(self) -> None:
        checks = self._round.checks
        log.info("%s: a round of %d", self.name, len(checks))
        with self.heartbeat():
            try:
                executor = self._sweeper.executor_for(self._round)
            except Exception as error:
                for check in checks:
                    self.give_up(error, _path_of(check))
                return
            if pull_request := self._round.pull_request:
                change = PullRequestCheck(pull_request, self._sweeper.runner.mirrors)
                tasks = [partial(run_pull_check, check, executor, change) for check in checks]
            else:
                tasks = [partial(run_check, check, executor) for check in checks]
            # Use one thread more than the executor's width, so that no core idles while a report is sent.
            threads = ThreadPoolExecutor(executor.width + 1)
            items = zip(tasks, map(_path_of, checks), strict=True)
            for future in [threads.submit(self.run_and_report, task, item) for task, item in items]:
                future.result()
            threads.shutdown()


def _path_of(check: Check) -> str:
    return f"checks/{check.id}/"
