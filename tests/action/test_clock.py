"""Tests the Action's nightly recheck, with fake releases that pass or fail as each test says."""

from datetime import UTC, datetime

import pytest

from bot.action.record import with_record
from bot.action.tracker import Tracker
from bot.action.workflow import WorkflowEvent
from bot.cli import machine
from bot.github.app import WORKFLOW_LOGIN
from testkit.fake_executor import SCRIPT, history_executor, passing
from testkit.samples import REPOSITORY, fenced
from tests.action.local_steps import CLOCK, READ_TOKEN, record_of
from workers.execution.runner import investigate
from workers.schema.follow_up import FollowUpResult
from workers.schema.triage import Design

pytestmark = pytest.mark.slow
BODY = (
    f"{fenced(SCRIPT)}\n\n```\ntorch._dynamo.exc.Unsupported: cannot trace this\n```\nPyTorch version: 2.5.1"
)


def release(steps, history):
    """Give the runner these fake releases, such as "2.4.1+ 2.5.1x" (+ passes, x fails)."""
    executor = history_executor(history)
    with_the_bug = executor.behave
    executor.behave = lambda each: with_the_bug(each) if "x + 1" in each.script else passing()
    executor.investigate = lambda job, on_progress: investigate(job, executor, on_progress)
    executor.prepare_for = executor.close = lambda *arguments: None
    steps.runner = executor


@pytest.fixture
def issue(steps):
    steps.configure("follow_ups: []\nclose_fixed_after_days: 3")
    release(steps, "2.4.1+ 2.5.1x")
    return steps.triaged(BODY)


def test_a_night_with_nothing_new_writes_nothing(steps, issue):
    writes = len(steps.github.writes)
    assert steps.handle(CLOCK).outputs["run"]
    assert len(steps.github.writes) == writes


def test_a_fix_is_told_once_and_closes_the_issue_until_the_bug_is_back(steps, issue):
    release(steps, "2.4.1+ 2.5.1x 2.6.0+")
    assert "fixed in 2.6.0" in steps.handle(CLOCK).summary
    steps.handle(CLOCK)
    assert "fixed in 2.6.0" in issue.verdict and "fixed in newer release" in issue.labels
    assert [reply[:22] for reply in issue.replies] == ["torch: **fixed in 2.6.", "**This seems fixed**: "]
    due = record_of(issue).model_copy(update={"closes_at": datetime.now(UTC)})
    issue.verdicts[0].body = with_record("", due)
    steps.handle(CLOCK)
    assert issue.state == "closed"
    release(steps, "2.4.1+ 2.5.1x 2.6.0+ 2.7.0x")
    steps.handle(CLOCK)
    assert issue.state == "open" and "back in 2.7.0" in issue.replies[-1]


def test_the_usual_follow_ups_come_with_the_verdict(steps):
    release(steps, "2.4.1+ 2.5.1x")
    steps.runner.follow_up = lambda asked, job, on_progress: FollowUpResult(
        empty_steps=dict.fromkeys(asked.request.unasked, "it was looked for")
    )
    assert "**No cause**: it was looked for" in steps.triaged(BODY).verdict


def test_the_cache_gets_the_last_patch_of_the_newest_minors(steps, monkeypatch):
    release(steps, "2.8.0+ 2.9.0+ 2.9.1+ 2.10.0+ 2.11.0+ 2.12.0+")
    steps.github.id_of(REPOSITORY)
    prepared = []
    monkeypatch.setattr(machine, "prepare", lambda versions, python, device: prepared.extend(versions))
    steps.start(CLOCK).read().command("prepare")
    assert prepared == ["torch=2.9.1,2.10.0,2.11.0,2.12.0"]


def test_an_issue_that_another_workflow_closed_is_told_of_a_relapse_but_stays_closed(steps, issue):
    issue.state, issue.closed_by = "closed", WORKFLOW_LOGIN
    issue.history.append(("closed", WORKFLOW_LOGIN, None))
    for history in ("2.4.1+ 2.5.1x 2.6.0+", "2.4.1+ 2.5.1x 2.6.0+ 2.7.0x"):
        release(steps, history)
        steps.handle(CLOCK)
    assert issue.state == "closed" and ["back in 2.7.0" in reply for reply in issue.replies] == [True]


def test_expected_behaviour_is_rechecked_too(steps):
    expected = {"design": Design(kind="limit"), "last_good": None, "first_bad": None}
    usual = steps.runner.findings_for
    steps.runner.findings_for = lambda job: usual(job).model_copy(update=expected)
    issue = steps.triaged()
    assert issue.labels == ["compile", "expected behaviour"]
    assert steps.start(CLOCK).read().outputs["run"]


@pytest.mark.parametrize("is_private", [False, True])
def test_the_clock_asks_whether_the_repository_is_public(steps, is_private, monkeypatch):
    steps.github.open_issue()
    steps.github.set_private(REPOSITORY, is_private)
    monkeypatch.setenv("GITHUB_API_URL", steps.github.address)
    monkeypatch.setenv("GITHUB_REPOSITORY", REPOSITORY)
    monkeypatch.setenv("GITHUB_TOKEN", READ_TOKEN)
    assert Tracker(WorkflowEvent(name="schedule")).is_public != is_private


def test_a_muted_issue_is_not_rechecked(steps, issue):
    steps.say(issue, "/triage mute")
    assert not steps.start(CLOCK).read().outputs["run"]


def test_a_recheck_does_not_replace_a_newer_verdict(steps, issue):
    release(steps, "2.4.1+ 2.5.1x 2.6.0+")
    scheduled = steps.start(CLOCK).read().run()
    steps.say(issue, "/triage versions torch=2.5.1")
    newer = issue.verdict
    scheduled.post()
    assert issue.verdict == newer and issue.replies == []


def test_the_clock_finds_an_edit_whose_event_was_lost(steps, issue):
    steps.github.edit(issue, "It is gone. torch.compile")
    assert not steps.handle(CLOCK).outputs["run"]
    assert "return x + 1" not in issue.verdict and record_of(issue).verdict.job is None


def test_a_night_takes_no_more_issues_than_the_setting_allows(steps, issue):
    steps.triaged(BODY)
    steps.set(RECHECK_ISSUES="1")
    assert steps.start(CLOCK).command("read", GITHUB_TOKEN="reads").output.count("will run") == 1
