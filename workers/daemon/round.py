"""One attempt at a round of checks: as many at once as the executor is wide, under a heartbeat."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from workers.daemon.attempt import Attempt, OnProgress
from workers.daemon.bot_client import BotClient
from workers.schema.sweep import Check, CheckResult, Round
from workers.schema.triage import Matrix
from workers.search.resume import resume
from workers.search.trials import TrialPool
from workers.sweep.changes import PullRequestCheck
from workers.sweep.executor import SweepExecutor, SweepRunner
from workers.sweep.recheck import recheck, with_fix_in_the_repository
from workers.sweep.suites import CheckTrials
from workers.sweep.watch import Night

log = logging.getLogger(__name__)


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
