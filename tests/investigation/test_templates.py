"""An issue that has a known failure's signature."""

import pytest

from bot.writing.advice import workaround_title
from testkit.fake_executor import SCRIPT, FakeExecutor, error, failing, job, passing, releases
from workers.known import known_failures
from workers.schema.triage import ReportedFailure
from workers.search.investigate import investigate

BUILTIN = "builtin-default-argument"
REPORTED = ReportedFailure(type="AssertionError", message="builtin_function_or_method")
THE_FAILURE = error(chain=[REPORTED.type], message=REPORTED.message, traceback="in wrap_bound_arg")
TORCH = releases(["2.0.0", "2.0.1", "2.1.0", "2.6.0"])


def as_in_torch(experiment):
    has_bug = experiment.cell.packages["torch"] < "2.1" and "how=torch." in experiment.script
    return failing(THE_FAILURE) if has_bug else passing()


def answer(behave=as_in_torch, torch="2.0.0", script=None, known=BUILTIN, failure=REPORTED):
    asked = job(torch, script, failure).model_copy(update={"known_failures": [known]})
    return investigate(asked, FakeExecutor(behave, torch=TORCH), lambda progress: None)


@pytest.mark.parametrize(("reported", "ran_on"), [("2.0.0", "2.0.0"), (None, "2.0.1")])
def test_the_template_runs_in_the_reporters_versions_or_else_its_own(reported, ran_on):
    found = answer(torch=reported)
    assert (found.status, found.baseline.packages, found.fixed_in) == (
        "known-failure",
        {"torch": ran_on},
        "2.1.0",
    )
    assert found.known.name == BUILTIN


def test_a_template_that_passes_in_the_reporters_versions_says_nothing():
    found = answer(torch="2.6.0")
    assert (found.status, found.known, found.workarounds) == ("needs-repro", None, [])
    assert [trial.packages["torch"] for trial in found.trials] == ["2.6.0"]


def test_nor_does_one_that_fails_in_another_way():
    assert answer(lambda experiment: failing()).status == "needs-repro"


def test_a_remedy_is_offered_only_if_its_trial_passed():
    def behave(experiment):
        return failing(THE_FAILURE) if "lambda" in experiment.script else as_in_torch(experiment)

    assert [(workaround_title(each), each.verified) for each in answer(behave).workarounds] == [
        ("upgrade to torch 2.1.0", True),
        ("default to `None`, and choose the builtin in the body", True),
    ]


def test_the_issues_own_script_comes_first_and_gets_the_remedies():
    own = known_failures()[BUILTIN].script.replace("blend", "mix")
    found = answer(script=own)
    assert (found.status, found.script, found.known.name) == ("reproduced", own, BUILTIN)
    assert sum(each.verified for each in found.workarounds) == 3


def test_a_remedy_that_does_not_fit_the_script_is_untested_and_last():
    found = answer(
        lambda e: failing(THE_FAILURE) if e.cell.packages["torch"] < "2.1" else passing(), script=SCRIPT
    )
    assert [each.verified for each in found.workarounds] == [True, False, False]


def test_a_script_that_passes_is_not_overruled_by_a_template():
    found = answer(script=SCRIPT)
    assert (found.status, found.passes_as_written, found.known) == ("inconclusive", True, None)


def test_what_only_a_gpu_shows_gets_untested_advice_and_no_version():
    found = answer(script=SCRIPT, known="vae-upcast-cuda-graphs")
    assert (found.status, found.trials, found.first_bad, found.fixed_in) == ("needs-gpu", [], None, None)
    assert [each.verified for each in found.workarounds] == [False, False]


def test_a_name_from_a_later_release_is_passed_over():
    assert answer(known="not-written-yet").status == "needs-repro"


def test_the_issues_own_script_keeps_the_cause_that_its_traceback_shows():
    script = f"{SCRIPT}def blend(a, how=torch.add):\n    return how(a, a)\n\nblend(1)\n"
    shortened = THE_FAILURE.model_copy(update={"traceback": "..."})
    found = answer(
        lambda each: failing(shortened) if "how=torch." in each.script else passing(), script=script
    )
    assert (found.status, found.known.name) == ("reproduced", BUILTIN)
    assert "how=lambda *args: torch.add(*args)" in found.workarounds[0].code
