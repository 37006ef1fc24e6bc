"""Comments on issues with libraries, stand-ins and known failures."""

import shlex

from bot.jobs import parse_versions
from bot.reading.report import Report
from bot.writing.comment import write_comment
from testkit.fake_executor import failing, triage
from tests.investigation import test_blame, test_forms, test_templates
from workers.schema.reasons import Reason
from workers.schema.triage import Findings, Override, TryRequest, TryResult

REPORT = Report(is_compile=True)


def comment(findings, report=REPORT):
    return write_comment(report, findings, "acme/widgets#7")


def two_packages():
    return test_blame.executor(lambda each: each["diffusers"] >= "0.31.0" and each["torch"] < "2.7.0")


def test_the_first_line_names_the_package_that_broke_it_and_the_one_that_fixes_it():
    first = comment(test_blame.blamed(two_packages())).splitlines()[0]
    assert first.startswith("**Regression in diffusers 0.31.0**, still failing in 0.32.0")
    assert "torch 2.7.0 fixes it." in first


def test_two_packages_that_matter_get_a_grid():
    assert (
        "|  | diffusers 0.30.0 | diffusers 0.31.0 |\n| --- | --- | --- |\n"
        "| torch 2.6.0 | pass | FAIL |\n| torch 2.7.0 | pass | pass |"
    ) in comment(test_blame.blamed(two_packages()))


def test_the_command_repeats_a_search_that_moved_a_neighbour_along():
    def executor():
        return test_blame.executor(
            lambda each: each["diffusers"] < "0.32.0", test_blame.needs_its_own_transformers
        )

    text = comment(test_blame.blamed(executor()).model_copy(update={"reproducer": None}))
    words = shlex.split(next(line for line in text.splitlines() if line.startswith("compile-triage")))
    versions = parse_versions(" ".join(word for word in words if "=" in word))
    assert "- 0.32.0: with the libraries of its own date" in text
    assert comment(test_blame.blamed(executor(), versions=versions)).splitlines()[:2] == text.splitlines()[:2]


def test_the_first_line_mentions_a_stand_in():
    found = triage(
        test_forms.executor(lambda each: failing()), "2.6.0", test_forms.ON_A_GPU, test_forms.REPORTED
    )
    assert "Seen on a CPU, not on the script's GPU, and with tiny stand-ins" in comment(found).splitlines()[0]


def test_a_known_failure_says_that_its_proof_is_the_templates():
    text = comment(test_templates.answer())
    assert text.startswith("**Known failure**: a torch builtin as a default argument.")
    assert "fixed in 2.1.0" in text.splitlines()[0]
    assert "(verified on the template)" in text.splitlines()[1]
    assert "- Make the default a lambda (verified)" in text


def test_advice_that_no_trial_verified_is_marked_untested():
    text = comment(test_templates.answer(known="vae-upcast-cuda-graphs"))
    assert "which was not confirmed here" in text
    assert "(untested)" in text
    assert "verified" not in text


def test_under_another_projects_backend_it_asks_about_inductor():
    text = comment(Findings(status="needs-repro"), Report(is_compile=True, backend="nexfort"))
    assert "third-party backend, nexfort" in text
    assert "plain Inductor" in text


def test_each_attempt_gets_its_line():
    answers = [
        TryResult(attempt=TryRequest(override=Override(arguments={"dynamic": False})), outcome="good"),
        TryResult(attempt=TryRequest(script="x"), outcome="other", why=Reason("no-graph")),
    ]
    text = comment(test_templates.answer().model_copy(update={"answers": answers}))
    assert "- With `dynamic=False` it **passes** on torch 2.0.0." in text
    assert "- With the changed script it gives no answer: no graph was compiled." in text


def test_an_issue_that_is_labelled_for_its_versions_is_asked_for_them():
    assert "collect_env" in comment(Findings(status="needs-repro"))
