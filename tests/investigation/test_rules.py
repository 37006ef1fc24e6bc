"""The rules of the verdict, on trials recorded from real releases."""

import pytest

from bot.writing.advice import harmless_difference_lines, workaround_title
from bot.writing.history import trials_in
from testkit.fake_executor import SCRIPT, FakeExecutor, failing, passing, releases, triage
from tests.investigation.stories import RECORDED, STORIES
from workers.schema.triage import Trial
from workers.search.investigate import investigate


def replay(name):
    lines = (RECORDED / f"{name}.jsonl").read_text().splitlines()
    recorded = [Trial.model_validate_json(line) for line in lines]

    def behave(experiment):
        wanted = experiment.cell, experiment.override, experiment.seed, experiment.is_reproducer
        same = [
            trial.observation
            for trial in recorded
            if (trial.cell, trial.override, trial.seed, bool(trial.observation.reproducer)) == wanted
        ]
        assert same, f"{name} has no recording of {experiment}: record it anew"
        return same[-1]

    executor = FakeExecutor(behave, torch=releases(STORIES[name].matrix.versions["torch"]))
    executor.plainly = lambda experiment: behave(experiment).reproducer.exit_status
    return investigate(STORIES[name], executor, lambda progress: None)


def boundary(found):
    return found.last_good, found.first_bad, found.fixed_in


def outcomes(found):
    return {
        trial.packages["torch"]: trial.outcome
        for trial in found.trials
        if not trial.override and trial.form == found.form
    }


def test_1_a_nightly_is_looked_for_in_its_neighbours():
    found = replay("nightly")
    assert (found.baseline.packages, boundary(found)) == ({"torch": "2.5.1"}, ("2.4.1", "2.5.1", "2.6.0"))


def test_1_a_nightly_that_passes_on_releases_is_inconclusive():
    found = replay("nightly-that-passes")
    assert (found.status, set(outcomes(found).values())) == ("inconclusive", {"good"})


def test_2_a_reworded_message_is_the_same_bug():
    found = replay("reworded")
    plain_and_bad = [
        t for t in found.trials if t.outcome == "bad" and not t.override and t.form == found.form
    ]
    assert len({t.observation.compiled.error.message[:20] for t in plain_and_bad}) == 2
    assert outcomes(found) == {"2.5.1": "good", "2.6.0": "bad", "2.9.1": "bad"}


def test_3_another_bug_on_the_boundary_gives_a_range():
    found = replay("masked")
    assert (outcomes(found)["2.5.1"], boundary(found)) == ("other", ("2.4.1", None, None))


def test_4_a_swallowed_error_is_no_pass():
    found = replay("swallowed")
    assert {trial.observation.compiled.ended for trial in trials_in(found.baseline, found)} == {"finished"}
    assert boundary(found) == ("2.4.1", "2.5.1", "2.6.0")


def test_5_a_script_that_only_prints_shows_its_wrong_result():
    found = replay("only-prints")
    assert (found.kind, found.layer, found.fixed_in) == ("wrong-result", "inductor", "2.14.1")
    assert "eager gives torch.float64, compiled gives torch.int64" in found.evidence
    assert (found.place, found.culprit) == ("post-grad pass", "pass_pattern_1")


def test_5_rounding_is_no_bug_even_where_the_script_asserts_it_is():
    found = replay("rounding")
    assert (found.status, found.trials[0].observation.compiled.ended) == ("not-reproduced", "raised")


@pytest.mark.parametrize(("script", "is_named"), [("x.half().float()", True), ("x.sum()", False)])
def test_5_a_skipped_cast_gets_the_setting_that_keeps_it(script, is_named):
    _, advice = harmless_difference_lines(replay("rounding").model_copy(update={"script": script}))
    assert ("emulate_precision_casts" in advice) == is_named


def test_5_what_fails_in_eager_is_the_users_own():
    found = replay("own-mistake")
    assert (found.status, found.layer) == ("not-a-compile-bug", "user")
    assert "cannot be multiplied" in found.evidence


def test_5_so_is_an_error_that_the_compiler_only_meets_sooner():
    found = replay("early-backward")
    seen = found.trials[0].observation
    assert seen.compiled.error.script_line < seen.plain.error.script_line
    assert found.status == "not-a-compile-bug"


def test_6_a_flaky_bug_gives_its_rate_and_no_lucky_boundary():
    found = replay("flaky")
    assert boundary(found) == (None, None, None)
    assert 0 < found.failure_rate[0] < found.failure_rate[1]


def test_7_a_bug_that_came_back_is_told_as_such():
    found = replay("relapse")
    assert (found.fixed_in, found.fails_again) == ("2.5.1", True)


def test_8_only_the_one_package_differs_across_a_boundary():
    """No recording has a second package or Python, so these releases are made up to offer both."""
    torch = [*releases(["2.4.0"], ["3.10", "3.11"]), *releases(["2.5.0", "2.6.0"], ["3.11", "3.12"], 100)]
    diffusers = releases(["0.30.0", "0.31.0", "0.32.0"], ["3.10", "3.11", "3.12"])  # one of each torch's date
    executor = FakeExecutor(
        lambda each: failing() if each.cell.packages["torch"] == "2.5.0" else passing(),
        pythons=["3.10", "3.11", "3.12"],
        torch=torch,
        diffusers=diffusers,
    )
    found = triage(
        executor, "2.5.0", f"import diffusers\n{SCRIPT}", python="3.12.1", packages={"diffusers": "0.31.0"}
    )
    assert (found.package, boundary(found)) == ("torch", ("2.4.0", "2.5.0", "2.6.0"))
    assert [(cell.packages["torch"], cell.packages["diffusers"], cell.python) for cell in found.cells] == [
        ("2.4.0", "0.31.0", "3.11"),
        ("2.5.0", "0.31.0", "3.11"),
        ("2.6.0", "0.31.0", "3.11"),
    ]


def test_9_a_workaround_rests_on_a_good_trial():
    found = replay("helper")
    assert [workaround_title(each) for each in found.workarounds] == ["keep `remember` out of the graph"]
    assert {trial.override.uncompiled for trial in found.trials if trial.outcome == "good"} == {"remember"}


def test_10_a_moved_script_is_the_baseline_and_says_so():
    found = replay("moved")
    assert (found.first_bad, found.changes) == ("2.6.0", ['changed the device "cuda" to "cpu"'])
