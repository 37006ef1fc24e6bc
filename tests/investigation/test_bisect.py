import pytest
from hypothesis import given
from hypothesis import strategies as st

from testkit.fake_executor import history_executor, triage
from workers.verdict.bisect import MOST_SKIPPED, bisect, bisect_versions, find_boundary

# name: (history, reported, last_good, first_bad, fixed_in, next_good)
HISTORIES = {
    "one bad release": ("2.4.0+ 2.5.0x 2.6.0+", "2.5.0", "2.4.0", "2.5.0", "2.6.0", "2.6.0"),
    "never worked": ("2.4.0x 2.5.0x 2.6.0x", "2.5.0", None, None, None, None),
    "fixed, and no regression": ("2.4.0x 2.5.0x 2.6.0+", "2.4.0", None, None, "2.6.0", "2.6.0"),
    "long ago": ("2.1.0+ 2.2.0+ 2.3.0x 2.4.0x 2.5.0x 2.6.0x 2.7.0x", "2.7.0", "2.2.0", "2.3.0", None, None),
    "broken by a patch": ("2.4.0+ 2.4.1+ 2.5.0+ 2.5.1x 2.6.0x", "2.6.0", "2.5.0", "2.5.1", None, None),
    "fixed by a patch": ("2.4.1+ 2.5.0x 2.5.1+ 2.5.2+ 2.6.0+", "2.5.0", "2.4.1", "2.5.0", "2.5.1", "2.5.1"),
    "masked start": ("2.4.0+ 2.5.0? 2.6.0x", "2.6.0", "2.4.0", None, None, None),
    "masked end": ("2.4.0x 2.5.0? 2.6.0+", "2.4.0", None, None, None, "2.6.0"),
    "hidden, not fixed": ("2.3.0+ 2.4.0x 2.5.0? 2.6.0?", "2.4.0", "2.3.0", "2.4.0", None, None),
    "another bug inside the run": ("2.3.0+ 2.4.0x 2.5.0? 2.6.0x", "2.6.0", "2.3.0", "2.4.0", None, None),
    "came back, and a stride jumps the good one": (
        "2.1.0+ 2.2.0x 2.3.0x 2.4.0+ 2.5.0x 2.6.0x",
        *("2.6.0", "2.4.0", "2.5.0", None, None),
    ),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_named_history(name):
    history, reported, *expected = HISTORIES[name]
    found = triage(history_executor(history), reported)
    assert [found.last_good, found.first_bad, found.fixed_in, found.next_good] == expected


def test_a_bug_that_came_back_is_not_simply_fixed():
    found = triage(history_executor("2.3.0+ 2.4.0x 2.5.0+ 2.6.0x"), "2.4.0")
    assert (found.fixed_in, found.fails_again) == ("2.5.0", True)


def test_a_long_bad_run_costs_few_trials():
    tested = []
    boundary = find_boundary("2.0.0", [f"2.{n}.0" for n in range(1, 33)], lambda v: tested.append(v) or "bad")
    assert (boundary.bad, boundary.good) == ("2.32.0", None)
    assert len(tested) <= 6


def test_patches_are_tried_only_at_a_boundary():
    executor = history_executor("2.2.0+ 2.2.1+ 2.3.0x 2.3.1x 2.4.0x 2.4.1x 2.5.0x")
    found = triage(executor, "2.5.0")
    assert found.first_bad == "2.3.0"
    assert "2.4.0" not in {trial.packages["torch"] for trial in found.trials}


def test_nightlies_take_a_boundary_to_the_day():
    nights = " ".join(f"2.6.0.dev202410{day:02}{'+' if day < 19 else 'x'}" for day in range(1, 31))
    found = triage(history_executor(f"2.5.1+ {nights} 2.6.0x"), "2.6.0")
    assert found.first_bad == "2.6.0"
    assert found.nightlies == {"last_good": "2.6.0.dev20241018", "first_bad": "2.6.0.dev20241019"}
    assert len({trial.packages["torch"] for trial in found.trials}) <= 9


def test_nightlies_that_are_all_bad_name_no_day():
    found = triage(history_executor("2.5.1+ 2.6.0.dev20241001x 2.6.0.dev20241002x 2.6.0x"), "2.6.0")
    assert (found.first_bad, found.nightlies) == ("2.6.0", {})


def test_the_reporters_own_nightly_is_tried_first():
    found = triage(
        history_executor("2.6.0+ 2.7.0.dev20250101+ 2.7.0.dev20250102x"), "2.7.0.dev20250102+cu126"
    )
    assert found.baseline.packages == {"torch": "2.7.0.dev20250102"}
    assert found.nightlies["last_good"] == "2.7.0.dev20250101"


@given(st.lists(st.lists(st.sampled_from(["good", "bad", "other"]), min_size=1, max_size=3), max_size=12))
def test_a_boundary_is_always_one_that_the_history_has(minors):
    history = {f"2.{m + 1}.{p}": each for m, patches in enumerate(minors) for p, each in enumerate(patches)}
    order = ["2.0.0", *history]
    for search in (find_boundary, bisect_versions):
        boundary = search("2.0.0", list(history), history.__getitem__)
        assert history.get(boundary.bad, "bad") == "bad"
        if boundary.good:
            between = order[order.index(boundary.bad) + 1 : order.index(boundary.good)]
            assert history[boundary.good] == "good"
            assert all(history[version] == "other" for version in between)
            assert boundary.sharp == (not between)


@given(st.lists(st.sampled_from(["good", "bad", "other"]), max_size=20))
def test_a_boundary_that_is_named_is_the_nearest(outcomes):
    history = {f"2.{minor + 1}.0": outcome for minor, outcome in enumerate(outcomes)}
    boundary = find_boundary("2.0.0", list(history), history.__getitem__)
    assert boundary.good in (None, next((version for version in history if history[version] == "good"), None))


@given(st.integers(2, 2000), st.data())
def test_the_bounds_always_hold_the_change_and_a_skipped_run_costs_few_trials(length, data):
    first_old = data.draw(st.integers(1, length - 1))
    start = data.draw(st.integers(1, length - 1))
    skipped = range(start, data.draw(st.integers(start, length - 1)))
    asked = []

    def side_of(place):
        asked.append(place)
        return None if place in skipped else "low" if place < first_old else "high"

    new, old = bisect(0, length - 1, side_of)
    assert new < first_old <= old
    assert all(place in skipped for place in range(new + 1, old))
    assert len(asked) <= MOST_SKIPPED + 2 * length.bit_length()
