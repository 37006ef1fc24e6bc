"""A runner's side of a lease: the heartbeat, and the reports on the work that it covers.

One attempt at an issue's job: its investigation, or a follow-up.

One attempt at a round of checks: as many at once as the executor is wide, under a heartbeat.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from requests import RequestException

from workers.daemon.bot_client import BotClient, Held, NotOursError, Result
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.follow_up import FollowUp, FollowUpResult
from workers.schema.protocol import AttemptFailure, Claim
from workers.schema.sweep import Check, CheckResult, Round
from workers.schema.triage import Findings, Job, Matrix, Progress, Trial
from workers.search.resume import resume
from workers.search.trials import TrialPool
from workers.sweep.changes import PullRequestCheck
from workers.sweep.executor import SweepExecutor, SweepRunner
from workers.sweep.recheck import recheck, with_fix_in_the_repository
from workers.sweep.suites import CheckTrials
from workers.sweep.watch import Night

log = logging.getLogger(__name__)

OnProgress = Callable[[Progress], None]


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


Investigate = Callable[[Job, OnProgress, Sequence[Trial]], Findings | FollowUpResult]
Follow = Callable[[FollowUp, Job, OnProgress, Sequence[Trial]], FollowUpResult]


class JobAttempt(Attempt):
    def __init__(self, bot: BotClient, claim: Claim, interrupt: Callable[[], None] = lambda: None) -> None:
        super().__init__(bot, claim, str(claim), interrupt)
        self._claim = claim

    def run(self, investigate: Investigate) -> None:
        claim = self._claim
        with self.heartbeat():
            self.run_and_report(lambda on_progress: investigate(claim.job, on_progress, claim.known))


class Sweeper:
    """Keeps one executor for all the rounds of a sweep, with what it has learnt of the new versions."""

    def __init__(self, runner: SweepRunner) -> None:
        self.runner = runner
        self._latest: dict[int, SweepExecutor] = {}  # by the sweep's id

    def executor_for(self, held: Round) -> SweepExecutor:
        first = held.checks[0]
        baseline = first.findings.baseline if first.findings else None
        matrix = Matrix(device=baseline.device, python=baseline.python) if baseline else first.job.matrix
        self.runner.prepare_for(matrix)
        if held.pull_request:
            return SweepExecutor(self.runner)
        if held.sweep_id not in self._latest:
            self._latest = {held.sweep_id: SweepExecutor(self.runner, held.broken)}
        return self._latest[held.sweep_id]


def run_check(check: Check, executor: SweepExecutor, on_progress: OnProgress) -> CheckResult:
    trials = CheckTrials(executor, on_progress, check.known)
    if check.watch:
        return Night(check.job, check.watch, trials).run()
    assert check.findings
    own = [trial for trial in check.known if not CheckTrials.has_label(trial)]
    with TrialPool(executor, on_progress, [*check.findings.trials, *own]) as pool:
        checked = recheck(check.job, check.findings, pool, executor)
    return with_fix_in_the_repository(checked, check.job, check.findings, trials)


def run_pull_check(
    check: Check, executor: SweepExecutor, change: PullRequestCheck, on_progress: OnProgress
) -> CheckResult:
    assert check.findings
    with TrialPool(executor, on_progress, check.findings.trials) as pool:
        return CheckResult(answer=change.answer_for(resume(check.job, check.findings, pool, executor)))


class RoundAttempt(Attempt):
    def __init__(self, bot: BotClient, held: Round, sweeper: Sweeper) -> None:
        super().__init__(
            bot, held, str(held.pull_request or f"sweep {held.sweep_id}"), sweeper.runner.interrupt
        )
        self._round = held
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
            # One more than the executor's width, so that no core waits for a report to be sent.
            threads = ThreadPoolExecutor(executor.width + 1)
            tasks = [(partial(run_check, check, executor), _path_of(check)) for check in checks]
            if asked := self._round.pull_request:
                change = PullRequestCheck(asked, self._sweeper.runner.mirrors)
                tasks = [
                    (partial(run_pull_check, check, executor, change), _path_of(check)) for check in checks
                ]
            for future in [threads.submit(self.run_and_report, *task) for task in tasks]:
                future.result()
            threads.shutdown()


def _path_of(check: Check) -> str:
    return f"checks/{check.id}/"
