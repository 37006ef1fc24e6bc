"""Investigates many failing tests. The first of each cause gets the search, and the rest are checked.

Checks whether other tests bear out the verdict on one that fails like them.

Each gets trials of its own, and the gate decides as usual. They are spared the search, and their plain runs
are one pytest process for each release.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from workers.projects.causes import have_one_cause, look_alike
from workers.projects.survey import SurveyResult, survey
from workers.schema.observation import Observation, ReproducerRun
from workers.schema.triage import Cell, Findings, History, Job, Progress, Trial, form_of_reproducer
from workers.script.variants import variant_of_test
from workers.search import workarounds
from workers.search.confirm import are_confirmed, settled
from workers.search.examine import fails_uncompiled
from workers.search.executor import TrialExecutor
from workers.search.reproduce import judge_for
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


@dataclass(frozen=True)
class FailingTest:
    job: Job  # completed, and for one test
    cell: Cell  # where plain pytest has seen it fail


@dataclass(frozen=True)
class FirstRun(FailingTest):
    trial: Trial
    failure: Failure | None


def first_run(
    test: FailingTest, executor: TrialExecutor, on_progress: Callable[[Progress], None]
) -> FirstRun:
    with TrialPool(executor, on_progress) as pool:
        trials = _trials_of(test.job, pool)
        failure = trials.judge.bug_in(trials.observe(test.cell))
    return FirstRun(test.job, test.cell, pool.judged()[0], failure)


def verdicts_like(
    leader: Findings,
    tests: Sequence[FirstRun],
    executor: TrialExecutor,
    on_progress: Callable[[Progress], None],
) -> list[Findings | None]:
    """Return the verdict on each test, or None where it needs a search of its own."""
    if not (tests and leader.reproducer and leader.cells and not leader.failure_rate):
        return [None] * len(tests)
    with TrialPool(executor, on_progress) as pool, ThreadPoolExecutor(executor.width) as threads:
        ids = [test.job.test.id for test in tests if test.job.test]
        together = _as_one_job([test.job for test in tests])
        surveys = list(threads.map(lambda cell: survey(together, cell, pool, ids), _proved_cells(leader)))
        return list(threads.map(partial(_verdict_like, leader, surveys, executor, on_progress), tests))


def _trials_of(job: Job, pool: TrialPool) -> VariantTrials:
    variant = variant_of_test(job)
    return VariantTrials(pool, variant, job.variables, judge_for(job, variant))


def _proved_cells(leader: Findings) -> list[Cell]:
    form = form_of_reproducer(leader.reproducer or "")
    return [
        cell for cell in leader.cells if any((each.form, each.cell) == (form, cell) for each in leader.trials)
    ]


def _as_one_job(jobs: list[Job]) -> Job:
    tests = [job.test for job in jobs if job.test]
    files = list(dict.fromkeys(test.id.partition("::")[0] for test in tests))
    launch = tests[0].launch.model_copy(update={"pytest": files})
    return jobs[0].model_copy(update={"test": tests[0].model_copy(update={"launch": launch})})


def _verdict_like(
    leader: Findings,
    surveys: list[SurveyResult],
    executor: TrialExecutor,
    on_progress: Callable[[Progress], None],
    test: FirstRun,
) -> Findings | None:
    job, cell = test.job, leader.baseline
    assert job.test and cell and test.failure
    reproducer = _trials_of(job, TrialPool(executor, on_progress)).reproducers.as_posted()
    plain_runs = [_plain_run(each, job.test.id, reproducer) for each in surveys]
    with TrialPool(executor, on_progress, [test.trial, *filter(None, plain_runs)]) as pool:
        trials = replace(_trials_of(job, pool), judge=Judge.of(test.failure), reproducer=reproducer)
        findings = _checked(leader, job, test.failure, trials)
    described = {"test": job.test, "script": job.snippet, "form": trials.form.name, "trials": pool.judged()}
    return findings and findings.model_copy(update=described)


def _plain_run(surveyed: SurveyResult, test: str, reproducer: str) -> Trial | None:
    result = surveyed.result_for(test)
    if not (result and result.outcome in EXIT_STATUS):
        return None
    run = ReproducerRun(exit_status=EXIT_STATUS[result.outcome], output=result.message)
    return Trial(
        **dict(surveyed.cell),
        form=form_of_reproducer(reproducer),
        outcome="bad" if run.exit_status else "good",
        seconds=result.seconds,
        fresh=True,
        observation=Observation(reproducer=run),
    )


def _checked(leader: Findings, job: Job, failure: Failure, trials: VariantTrials) -> Findings | None:
    baseline = leader.baseline
    assert baseline
    theirs = [trial for trial in leader.trials if trial.form == leader.form and not trial.override]
    for cell in leader.cells:
        expected = next((trial.outcome for trial in theirs if trial.cell == cell), "other")
        if expected != "other" and trials.outcome(cell) != expected:
            return None
    seeds = ASSUMED_RATE.seeds_to_try(FEWEST_REPEATS)
    if any(trials.outcome(baseline, seed=seed) != "bad" for seed in seeds):
        return None
    # The cause has failed in each of the first test's runs too.
    runs = len(seeds) + sum(trial.cell == baseline for trial in theirs)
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
    history = History(**{name: getattr(leader, name) for name in History.model_fields})
    tied_to = workarounds.tied_releases(job, baseline, trials.pool.executor)
    findings = gate.findings_of(verdict, trials.evidence(), Proposal([history], fixes), tied_to)
    return gate.located_like(leader, findings)


AT_ONCE = 8  # investigations, of which each has some threads

__all__ = ["CauseGroup", "FailingTest", "TestVerdict", "investigate_tests"]


@dataclass(frozen=True)
class TestVerdict:
    __test__ = False  # pytest would take this class for a test

    job: Job
    findings: Findings


@dataclass(frozen=True)
class CauseGroup:
    members: list[TestVerdict]

    @property
    def leader(self) -> TestVerdict:
        return self.members[0]


def investigate_tests(
    failing: Sequence[FailingTest],
    executor: TrialExecutor,
    investigate_one: Callable[[Job], Findings],
    on_progress: Callable[[Progress], None] = lambda progress: None,
) -> list[CauseGroup]:
    """Return a verdict on each test. One that is not reproduced is a group by itself."""
    if len(failing) == 1:
        return [CauseGroup([TestVerdict(failing[0].job, investigate_one(failing[0].job))])]
    threads = ThreadPoolExecutor(AT_ONCE)
    try:
        runs = threads.map(partial(first_run, executor=executor, on_progress=on_progress), failing)
        settle = partial(
            _settled, executor=executor, investigate_one=investigate_one, on_progress=on_progress
        )
        return _merged(list(chain.from_iterable(threads.map(settle, _alike(list(runs))))))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # the caller ends the trials that are running


def _alike(runs: list[FirstRun]) -> list[list[FirstRun]]:
    def are_alike(one: FirstRun, other: FirstRun) -> bool:
        if not (one.failure and other.failure and one.job.test and other.job.test):
            return False
        tests, sources = (one.job.test, other.job.test), f"{one.job.snippet}\n{other.job.snippet}"
        return one.cell == other.cell and look_alike(one.failure, other.failure, tests, sources)

    sets: list[list[FirstRun]] = []
    for run in runs:
        if (fitting := next((each for each in sets if are_alike(each[0], run)), None)) is None:
            sets.append(fitting := [])
        fitting.append(run)
    return sets


def _settled(
    waiting: list[FirstRun],
    executor: TrialExecutor,
    investigate_one: Callable[[Job], Findings],
    on_progress: Callable[[Progress], None],
) -> list[CauseGroup]:
    """A test that doesn't bear out the first one's verdict leads a group of its own."""
    groups = []
    while waiting:
        first, *rest = waiting
        leader = TestVerdict(first.job, investigate_one(first.job))
        checked = list(zip(rest, verdicts_like(leader.findings, rest, executor, on_progress), strict=True))
        groups.append(CauseGroup([leader, *(TestVerdict(run.job, found) for run, found in checked if found)]))
        waiting = [run for run, found in checked if not found]
    return groups


def _merged(groups: list[CauseGroup]) -> list[CauseGroup]:
    """Some causes show only in the whole verdict, as where two tests get the same wrong result."""
    merged: list[CauseGroup] = []
    for group in groups:
        same = (each for each in merged if have_one_cause(each.leader.findings, group.leader.findings))
        if earlier := next(same, None):
            earlier.members.extend(group.members)
        else:
            merged.append(group)
    return merged
