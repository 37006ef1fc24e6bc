"""Inductor's pass is looked for in a later release where the reporter's has no bisector."""

from bot.reading.report import Report
from bot.writing.comment import write_comment
from testkit.fake_executor import FakeExecutor, failing, passing, releases, triage
from workers.schema.observation import Observation
from workers.schema.triage import Override

PASSES = [f"pass_{number}" for number in range(8)]


def triage_with_the_bug_in(bad, reported="2.4.0"):
    def behave(experiment):
        version, override = experiment.cell.packages["torch"], experiment.override or Override()
        if override.subsystem and version < "2.6":
            return Observation(not_run="missing-setting")
        seen = {"applications": PASSES} if override.subsystem else {}
        is_off = override.subsystem == "post_grad_passes" and override.keep <= 5
        is_cured = version not in bad or "backend" in override.arguments or is_off
        return passing(**seen) if is_cured else failing(**seen)

    return triage(FakeExecutor(behave, torch=releases(["2.4.0", "2.5.0", "2.6.0", "2.7.0"])), reported)


def test_the_nearest_later_release_with_a_bisector_names_the_pass():
    found = triage_with_the_bug_in({"2.4.0", "2.5.0", "2.6.0"})
    assert (found.place, found.culprit, found.place_seen_in) == ("post-grad pass", "pass_5", "2.6.0")
    comment = write_comment(Report(is_compile=True), found, "a/b#1")
    assert "(post-grad pass `pass_5`, as seen in torch 2.6.0)" in comment


def test_a_baseline_with_a_bisector_asks_no_other_release():
    found = triage_with_the_bug_in({"2.6.0", "2.7.0"}, "2.6.0")
    assert (found.culprit, found.place_seen_in) == ("pass_5", None)
    assert not any(trial.override for trial in found.trials if trial.packages["torch"] == "2.7.0")


def test_a_relapse_after_the_fix_is_not_asked():
    found = triage_with_the_bug_in({"2.4.0", "2.7.0"})
    assert (found.fixed_in, found.fails_again, found.layer, found.place) == ("2.5.0", True, "inductor", None)
