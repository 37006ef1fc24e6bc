"""Complaints of speed, compile time and memory, on releases whose costs a test sets."""

import random

import pytest

from testkit.fake_executor import FakeExecutor, passing, releases, triage
from workers.schema.observation import Cost
from workers.schema.triage import ReportedFailure

FIELDS = {
    "slow": ("call_seconds", 1e-3),
    "compile-time": ("compile_seconds", 4),
    "memory": ("peak_bytes", 10**9),
}


def complain(kind, factors, noise=0.0, seed=0, eager=9.0):
    """Each release costs its factor, and up to `noise` more. The last is the reporter's."""
    (field, unit), dice = FIELDS[kind], random.Random(seed)
    by_release = {f"2.{minor}.0": factor for minor, factor in enumerate(factors, start=3)}

    def cost(factor):
        return {"cost": Cost(**{field: type(unit)(unit * factor * (1 + noise * dice.random()))})}

    def behave(experiment):
        assert experiment.measure == kind
        seen = passing(**cost(by_release[experiment.cell.packages["torch"]]))
        return seen.model_copy(update={"eager": seen.eager.model_copy(update=cost(eager))})

    executor = FakeExecutor(behave, torch=releases(by_release))
    return triage(executor, [*by_release][-1], failure=ReportedFailure(kind=kind))


@pytest.mark.parametrize("kind", FIELDS)
def test_a_cost_that_has_doubled_gets_its_first_bad_release(kind):
    found = complain(kind, [1, 1, 2, 2], noise=0.1)
    assert (found.status, found.kind, found.last_good, found.first_bad) == (
        "reproduced",
        kind,
        "2.4.0",
        "2.5.0",
    )
    assert len(found.measurement.amounts) == len(found.measurement.other_amounts) == 5


@pytest.mark.parametrize("kind", FIELDS)
def test_noise_alone_blames_no_release(kind):
    assert {complain(kind, [1, 1], noise=1.0, seed=seed).first_bad for seed in range(40)} == {None}


def test_slower_than_eager_in_every_release_is_reproduced_but_no_regression():
    found = complain("slow", [3, 3], eager=1)
    assert (found.status, found.last_good, found.measurement.against) == ("reproduced", None, "eager")


def test_a_cost_that_is_not_seen_here_clears_nothing():
    found = complain("slow", [1, 1.3])
    assert (found.status, found.why.code) == ("inconclusive", "cost-not-seen")
