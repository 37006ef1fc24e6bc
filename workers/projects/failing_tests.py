"""Investigates many failing tests, with one full search for each cause.

The first test of a cause, the *leader*, gets the search. Each other test gets a few trials of its own to
check that it behaves the same, and the gate decides as usual. Their plain runs share one pytest process for
each release.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import TypeVar

from workers.projects.causes import have_one_cause, look_alike
from workers.projects.survey import OUTCOMES, SurveyResult, survey
from workers.schema.observation import Observation, ReproducerRun
from workers.schema.triage import Cell, Findings, Job, Progress, Trial, form_of_reproducer
from workers.script.variants import variant_of_test
from workers.search import workarounds
from workers.search.confirm import are_confirmed, settled
from workers.search.examine import fails_uncompiled
from workers.search.executor import TrialExecutor
from workers.search.reproduce import judge_for
from workers.search.resume import history_of
from workers.search.trials import TrialPool, VariantTrials
from workers.verdict import gate
from workers.verdict.failure import Failure
from workers.verdict.judge import Judge
from workers.verdict.witness import (
    ASSUMED_RATE,
    FEWEST_REPEATS,
    CandidateFailure,
    FailureRate,
    Fix,
    Proposal,
    Reproduced,
    SearchScope,
)

EXIT_STATUS = {"passed": 0, "failed": 1}  # of the reproducer
AT_ONCE = 8  # how many investigations run side by side, each with several threads
T = TypeVar("T")


@dataclass(frozen=True)
class FailingTest:
    job: Job  # the completed job for this one test
    cell: Cell  # the environment in which it failed under plain pytest


@dataclass(frozen=True)
class _FirstRun(FailingTest):
    """A failing test with its first trial under the harness."""

    trial: Trial
    failure: Failure | None


@dataclass(frozen=True)
class TestVerdict:
    __test__ = False  # pytest would take this class for a test

    job: Job
    findings: Findings


CauseGroup = list[TestVerdict]  # tests that fail for one reason, with the fully investigated one first


@dataclass(frozen=True)
class FailureInvestigator:
    executor: TrialExecutor
    investigate_one: Callable[[Job], Findings]
    on_progress: Callable[[Progress], None]

    def investigate(self, failing: Sequence[FailingTest]) -> list[CauseGroup]:
        """Return each test's verdict, grouped by cause. A test that isn't reproduced has its own group."""
        if len(failing) == 1:
            return [[TestVerdict(failing[0].job, self.investigate_one(failing[0].job))]]
        threads = ThreadPoolExecutor(AT_ONCE)
        try:
            similar = _joined([[run] for run in threads.map(self._first_run, failing)], _failed_alike)
            groups = chain.from_iterable(threads.map(self._split_by_cause, similar))
            # Some causes show only in the whole verdict, as when two tests get the same wrong result.
            return _joined(groups, lambda one, other: have_one_cause(one.findings, other.findings))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # the caller ends the trials that are running

    def _first_run(self, test: FailingTest) -> _FirstRun:
        with TrialPool(self.executor, self.on_progress) as pool:
            trials = _trials_of(test.job, pool)
            failure = trials.judge.bug_in(trials.observe(test.cell))
        return _FirstRun(test.job, test.cell, pool.judged()[0], failure)

    def _split_by_cause(self, waiting: list[_FirstRun]) -> list[CauseGroup]:
        """Investigate the first test and check the others against it. Repeat with those that differ."""
        groups = []
        while waiting:
            first, *rest = waiting
            leader = TestVerdict(first.job, self.investigate_one(first.job))
            checked = list(zip(rest, self._verdicts_like(leader.findings, rest), strict=True))
            groups.append([leader, *(TestVerdict(run.job, found) for run, found in checked if found)])
            waiting = [run for run, found in checked if not found]
        return groups

    def _verdicts_like(self, leader: Findings, tests: Sequence[_FirstRun]) -> list[Findings | None]:
        """Return the verdict on each test that behaves as the leader does, and None for each other test."""
        if not (tests and leader.reproducer and leader.cells) or leader.failure_rate:
            return [None] * len(tests)
        ids = [test.job.test.id for test in tests if test.job.test]
        together = _as_one_job([test.job for test in tests])
        with (
            TrialPool(self.executor, self.on_progress) as pool,
            ThreadPoolExecutor(self.executor.width) as threads,
        ):
            surveys = list(threads.map(lambda cell: survey(together, cell, pool, ids), _proved_cells(leader)))
            return list(threads.map(partial(self._verdict_like, leader, surveys), tests))

    def _verdict_like(
        self, leader: Findings, surveys: list[SurveyResult], test: _FirstRun
    ) -> Findings | None:
        job = test.job
        assert job.test and test.failure
        reproducer = _trials_of(job, TrialPool(self.executor, self.on_progress)).reproducers.as_posted()
        plain_runs = [_plain_run(each, job.test.id, reproducer) for each in surveys]
        with TrialPool(self.executor, self.on_progress, [test.trial, *filter(None, plain_runs)]) as pool:
            trials = replace(_trials_of(job, pool), judge=Judge.of(test.failure), reproducer=reproducer)
            findings = _check_against(leader, job, test.failure, trials)
        fields = {
            "test": job.test,
            "script": job.snippet,
            "form": trials.variant.name,
            "trials": pool.judged(),
        }
        return findings and findings.model_copy(update=fields)


def _trials_of(job: Job, pool: TrialPool) -> VariantTrials:
    variant = variant_of_test(job)
    return VariantTrials(pool, variant, job.variables, judge_for(job, variant))


def _proved_cells(leader: Findings) -> list[Cell]:
    """Return the environments in which the leader's reproducer was run without the harness."""
    name = form_of_reproducer(leader.reproducer or "")
    proved = [trial.cell for trial in leader.trials if trial.form == name]
    return [cell for cell in leader.cells if cell in proved]


def _as_one_job(jobs: list[Job]) -> Job:
    tests = [job.test for job in jobs if job.test]
    files = list(dict.fromkeys(test.id.partition("::")[0] for test in tests))
    launch = tests[0].launch.model_copy(update={"pytest": files})
    return jobs[0].model_copy(update={"test": tests[0].model_copy(update={"launch": launch})})


def _plain_run(surveyed: SurveyResult, test: str, reproducer: str) -> Trial | None:
    """Return a test's result in a survey as a trial of its reproducer, if it passed or failed there."""
    result = surveyed.result_for(test)
    if not (result and result.outcome in EXIT_STATUS):
        return None
    run = ReproducerRun(exit_status=EXIT_STATUS[result.outcome], output=result.message)
    return Trial(
        **dict(surveyed.cell),
        form=form_of_reproducer(reproducer),
        outcome=OUTCOMES[result.outcome],
        seconds=result.seconds,
        fresh=True,
        observation=Observation(reproducer=run),
    )


def _check_against(leader: Findings, job: Job, failure: Failure, trials: VariantTrials) -> Findings | None:
    """Return a test's verdict if it matches the leader on each release and workaround, or else None."""
    baseline = leader.baseline
    assert baseline
    leader_trials = [trial for trial in leader.trials if trial.form == leader.form and not trial.override]
    for cell in leader.cells:
        expected = next((trial.outcome for trial in leader_trials if trial.cell == cell), "other")
        if expected != "other" and trials.outcome(cell) != expected:
            return None
    seeds = ASSUMED_RATE.seeds_to_try(FEWEST_REPEATS)
    if any(trials.outcome(baseline, seed=seed) != "bad" for seed in seeds):
        return None
    # The leader's runs count towards the failure rate too, because the cause is the same.
    runs = len(seeds) + [trial.cell for trial in leader_trials].count(baseline)
    trials.rate = FailureRate(runs, runs)
    if not are_confirmed(trials, *_proved_cells(leader)):
        return None
    candidate = CandidateFailure(baseline, 0, failure, trials.observe(baseline), baseline)
    verdict = gate.decide(job, trials.evidence(), SearchScope([baseline], near=[baseline]), candidate)
    if not isinstance(verdict, Reproduced):
        return None
    if leader.status == "not-a-compile-bug" and not fails_uncompiled(trials, baseline):
        return None
    fixes = [Fix(each, each.override) for each in leader.workarounds if each.override]
    if any(settled(trials, baseline, fix.tried_as) != "good" for fix in fixes):
        return None
    tied_to = workarounds.tied_releases(job, baseline, trials.pool.executor)
    findings = gate.findings_of(verdict, trials.evidence(), Proposal([history_of(leader)], fixes), tied_to)
    return gate.located_like(leader, findings)


def _failed_alike(one: _FirstRun, other: _FirstRun) -> bool:
    if not (one.failure and other.failure and one.job.test and other.job.test):
        return False
    tests, sources = (one.job.test, other.job.test), f"{one.job.snippet}\n{other.job.snippet}"
    return one.cell == other.cell and look_alike(one.failure, other.failure, tests, sources)


def _joined(groups: Iterable[list[T]], belong_together: Callable[[T, T], bool]) -> list[list[T]]:
    """Merge each group into the first earlier one that it belongs with, judged by their first members."""
    joined: list[list[T]] = []
    for group in groups:
        if earlier := next((each for each in joined if belong_together(each[0], group[0])), None):
            earlier.extend(group)
        else:
            joined.append(group)
    return joined
