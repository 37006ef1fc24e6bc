"""A script that leaves nothing to chance is spared most seeds, unless it is seen to vary."""

import threading
from collections import Counter

import pytest

from testkit import fake_executor
from testkit.fake_executor import FakeExecutor, failing, history_executor, job, passing, releases
from workers.schema.observation import Comparison
from workers.schema.triage import ReportedFailure
from workers.search.investigate import investigate
from workers.search.resume import resume
from workers.search.trials import TrialPool

ERROR = ReportedFailure(type="Unsupported", message="cannot trace this")
WRONG_RESULT = ReportedFailure(kind="wrong-result")


def deterministic(seen):
    return seen.model_copy(update={"eager": seen.eager.model_copy(update={"is_deterministic": True})})


GOOD, BAD = deterministic(passing()), deterministic(failing())


def triage(behave, failure=ERROR, **fields):
    executor = FakeExecutor(behave, torch=releases(["2.4.0", "2.5.0"]))
    asked = job("2.5.0", failure=failure).model_copy(update=fields)
    found = investigate(asked, executor, lambda progress: None)
    unchanged = [each for each in executor.experiments if not (each.override or each.is_reproducer)]
    return found, Counter(each.cell.packages["torch"] for each in unchanged), executor


def regression(experiment):
    return BAD if experiment.cell.packages["torch"] == "2.5.0" else GOOD


def test_a_deterministic_failure_takes_three_runs_and_its_absence_two():
    found, runs, executor = triage(regression)
    assert (found.last_good, found.first_bad, runs) == ("2.4.0", "2.5.0", {"2.5.0": 3, "2.4.0": 2})
    with TrialPool(executor, lambda progress: None, found.trials) as pool:
        assert resume(job("2.5.0", failure=ERROR), found, pool, executor).trials.rate.passes_needed == 2


def test_a_script_that_draws_random_numbers_gets_every_seed():
    found, runs, _ = triage(lambda each: failing() if regression(each) is BAD else passing())
    assert (found.first_bad, runs) == ("2.5.0", {"2.5.0": 8, "2.4.0": 4})


def test_so_does_a_failure_that_is_called_intermittent():
    assert triage(regression, intermittent=True)[1] == {"2.5.0": 8, "2.4.0": 4}


def test_a_failure_that_is_seen_to_vary_has_its_rate_measured():
    found, runs, _ = triage(lambda each: GOOD if each.seed % 2 else regression(each))
    assert found.failure_rate == (12, 24)
    assert runs["2.4.0"] > 10


def test_a_plain_run_that_passes_is_such_a_sign():
    def behave(experiment):
        is_lucky = experiment.is_reproducer and experiment.seed == 0
        return GOOD if is_lucky or (experiment.seed > 3 and experiment.seed % 2) else regression(experiment)

    found, _, _ = triage(behave)
    assert found.status == "reproduced"
    assert found.failure_rate


@pytest.mark.parametrize(("failure", "new_processes"), [(ReportedFailure(), 0), (WRONG_RESULT, 1)])
def test_a_deterministic_pass_clears_a_report_after_three_forks(failure, new_processes):
    found, runs, _ = triage(lambda each: GOOD, failure)
    assert (found.status, runs["2.5.0"]) == ("not-reproduced", 3 + new_processes)


def test_rounding_that_differs_between_runs_brings_the_other_seeds():
    def behave(experiment):
        comparison = Comparison(result="rounding", compiled_error=experiment.seed * 1e-7)
        return GOOD.model_copy(update={"comparison": comparison})

    assert triage(behave, WRONG_RESULT)[1]["2.5.0"] == 12


def test_a_failure_that_takes_a_new_process_is_still_found():
    found, _, _ = triage(lambda each: regression(each) if each.fresh else GOOD)
    assert found.status == "reproduced"


def test_releases_are_searched_while_the_baselines_reproducer_runs():
    executor = history_executor("2.4.0+ 2.5.0x 2.6.0x")
    observe, good_side_began = executor.observe, threading.Event()

    def holding_the_baseline(experiment, on_work):
        if experiment.is_reproducer and experiment.cell.packages["torch"] == "2.4.0":
            good_side_began.set()
        if experiment.is_reproducer and experiment.cell.packages["torch"] == "2.6.0":
            assert good_side_began.wait(20)
        return observe(experiment, on_work)

    executor.observe = holding_the_baseline
    assert fake_executor.triage(executor, "2.6.0").first_bad == "2.5.0"
