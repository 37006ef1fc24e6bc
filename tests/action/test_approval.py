"""On a self-hosted runner, a stranger's script waits for a maintainer."""

import pytest

from testkit.samples import BODY, SCRIPT, VERDICT, WORD, WORDY_BODY, WORDY_SCRIPT, fenced
from tests.action.local_steps import CLOCK

pytestmark = pytest.mark.slow
WAITING = "Waiting for a maintainer"
LABEL = "triage: run"


@pytest.fixture
def steps(steps):
    steps.set(SELF_HOSTED="true")
    return steps


@pytest.mark.parametrize("way", ["label", "command"])
def test_a_maintainer_lets_it_run(steps, way):
    issue = steps.github.open_issue()
    assert not steps.handle().outputs["run"]
    assert WAITING in issue.verdict and LABEL in issue.verdict
    if way == "label":
        steps.github.label(issue, LABEL)
    else:
        steps.github.say(issue, "/triage run")
    steps.handle()
    assert VERDICT in issue.verdict and WAITING not in issue.verdict


def test_the_author_cannot_and_nor_can_another_label(steps):
    issue = steps.triaged()
    steps.say(issue, "/triage run", "reporter")
    steps.github.label(issue, LABEL, by="reporter")  # as an issue form does
    steps.handle()
    steps.github.label(issue, "bug")
    steps.handle()
    assert steps.runner.jobs == [] and WAITING in issue.verdict


@pytest.mark.parametrize("swap", ["edit", "command"])
def test_an_approval_is_for_the_script_that_the_maintainer_saw(steps, swap):
    issue = steps.triaged()
    steps.github.label(issue, LABEL)
    approval = steps.start()
    if swap == "edit":
        steps.github.edit(issue, WORDY_BODY)
    else:
        steps.github.say(issue, f"/triage run\n{fenced(WORDY_SCRIPT)}", "reporter")
    steps.handle()
    approval.read().answer().finish()
    assert steps.runner.jobs == [] and WAITING in issue.verdict


def test_the_author_may_run_an_approved_script_again_but_no_other(steps):
    issue = steps.triaged()
    steps.say(issue, "/triage run")
    steps.say(issue, "/triage run", "reporter")
    steps.say(issue, f"/triage run\n{fenced(WORDY_SCRIPT)}", "reporter")
    assert [WORD in job.snippet for job in steps.runner.jobs] == [False, False] and WAITING in issue.verdict


def test_a_maintainers_own_issue_runs_but_not_with_a_strangers_script(steps):
    assert VERDICT in steps.triaged(author="maintainer").verdict
    issue = steps.triaged(BODY.replace(fenced(SCRIPT), ""), author="maintainer")
    steps.say(issue, fenced(WORDY_SCRIPT), "stranger")
    steps.say(issue, "PyTorch version: 2.6.0")
    assert not any(WORD in job.snippet for job in steps.runner.jobs)


def test_the_configuration_may_let_everyones_script_run(steps):
    steps.configure("unasked: everyone")
    assert VERDICT in steps.triaged().verdict


def test_run_holds_the_script_back_even_if_read_was_not_told(steps):
    steps.set(SELF_HOSTED="false")
    issue = steps.github.open_issue()
    steps.start().read().run(RUNNER_ENVIRONMENT="self-hosted").post()
    assert steps.runner.jobs == [] and WAITING in issue.verdict


def test_the_clock_rechecks_only_approved_scripts(steps):
    steps.set(SELF_HOSTED="false")
    issue = steps.triaged()
    steps.set(SELF_HOSTED="true")
    assert not steps.start(CLOCK).read().outputs["run"]
    steps.say(issue, "/triage run")
    assert steps.start(CLOCK).read().outputs["run"]
