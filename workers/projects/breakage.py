"""Investigates many failing tests. The first of each cause gets the search, and the rest are checked."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain

from workers.projects.causes import have_one_cause, look_alike
from workers.projects.followers import FailingTest, FirstRun, first_run, verdicts_like
from workers.schema.triage import Findings, Job, Progress
from workers.search.executor import TrialExecutor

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
