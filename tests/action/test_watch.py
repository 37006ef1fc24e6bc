"""Tests how the Action runs a repository's watched tests, on fake releases."""

import json

import pytest

from bot.action.workflow import WorkFolder
from testkit.git_repository import GitRepository
from testkit.samples import REPOSITORY
from tests.action.local_steps import CLOCK, WRITE_TOKEN, record_of
from tests.sweep.projects import FILE, ProjectIndex, file_with
from workers.errors import InfrastructureError
from workers.schema.follow_up import FollowUpResult
from workers.search.investigate import investigate

pytestmark = pytest.mark.slow
FIVE = dict.fromkeys("abcde", "set")
DAY = "2.7.0.dev202501"


@pytest.fixture
def origin(steps, tmp_path):
    origin = GitRepository(tmp_path / "origin")
    steps.github.id_of(REPOSITORY)
    steps.github.clones[REPOSITORY] = origin.folder
    steps.configure("watch: tests")
    return origin


def run_until_post(steps, history, event=CLOCK):
    """Run the steps before `post`, and check that `run` needs only the folder and never calls GitHub."""
    run = steps.start(event).read().answer()
    index = ProjectIndex(f"2.5.1+ 2.6.0+ {history}", run.place / "runner", WorkFolder(run.folder).git_source)
    index.investigate = lambda job, on_progress: investigate(
        index.projects.completed(job), index, on_progress
    )
    index.follow_up = lambda asked, *rest: FollowUpResult(wants_upstream="upstream" in asked.request.unasked)
    index.close = lambda: None
    steps.runner = index
    steps.github.requests.clear()
    run.run()
    assert steps.github.requests == []
    return run


def run_nightly(steps, history=""):
    """Run the whole scheduled workflow, and return its writes to GitHub."""
    run_until_post(steps, history).post()
    return steps.github.writes


def filed(steps):
    return list(steps.github.issues.values())


def test_a_nightly_that_breaks_five_tests_for_one_reason_is_one_issue_until_it_is_fixed(steps, origin):
    origin.commit(file_with(**FIVE, other="passes"))
    assert (run_nightly(steps, f"{DAY}01+"), steps.runner.surveys) == ([], ["2.6.0", f"{DAY}01"])
    history = f"{DAY}01+ {DAY}02x {DAY}03x"
    run_nightly(steps, history)
    [issue] = filed(steps)
    assert issue.title.startswith(f"Regression in torch {DAY}02") and issue.title.endswith("and 4 more")
    assert "A draft for PyTorch's tracker" in issue.verdict and "regression" in issue.labels
    report = record_of(issue).verdict.report  # `/triage run` would use this report
    assert (report.test, report.snippet, report.environment.torch) == (f"{FILE}::test_a", None, f"{DAY}03")

    origin.commit(file_with(**FIVE, other="passes", sixth="set"))
    assert {*run_nightly(steps, f"{history} {DAY}04x")} == {"edit_comment"}
    assert f"{FILE}::test_sixth" in record_of(issue).filed_for.failures
    assert run_nightly(steps, f"{history} {DAY}04x") == []
    run_nightly(steps, f"{history} {DAY}04x {DAY}05+")
    [reply] = issue.replies
    assert f"fixed in {DAY}05" in reply and filed(steps) == [issue]


def test_a_commit_that_breaks_a_test_is_named_and_so_is_the_one_that_fixes_it(steps, origin):
    origin.commit(file_with(a="passes"))
    culprit = origin.commit(file_with(a="broken"), "Thank @someone for #3")
    origin.commit()
    run_nightly(steps)
    [issue] = filed(steps)
    assert culprit in issue.body and run_nightly(steps) == []
    fix = origin.commit(file_with(a="passes"))
    run_nightly(steps)
    assert f"fixed in main at {fix[:12]}" in issue.replies[0]


def test_a_broken_nightly_a_flaky_test_and_shadow_mode_file_nothing(steps, origin):
    origin.commit(file_with(a="flaky", b="set"))
    summary = run_until_post(steps, f"{DAY}01!").post().summary
    assert "can't compile even one linear layer" in summary and "test_a" in summary
    steps.configure("watch: tests\nshadow: true")
    assert "test_b" in run_until_post(steps, "2.6.0x").post().summary and filed(steps) == []


def test_the_broken_nightly_of_an_earlier_night_is_not_blamed(steps, origin):
    origin.commit(file_with(a="set"))
    run_nightly(steps, f"{DAY}01+ {DAY}02! {DAY}03x")
    [issue] = filed(steps)
    assert issue.title.startswith(f"Regression in torch {DAY}03")


def test_a_forged_regression_that_would_mention_someone_is_not_filed(steps, origin):
    origin.commit(file_with(a="set"))
    run = run_until_post(steps, "2.6.0x")
    path = run.folder / "results/0.json"
    result = json.loads(path.read_text())
    result["checked"]["regressions"][0]["findings"]["package"] = "@everyone"
    path.write_text(json.dumps(result))
    with pytest.raises(InfrastructureError, match="the watched tests"):
        run.command("post", GITHUB_TOKEN=WRITE_TOKEN)
    assert filed(steps) == []


def test_an_issue_that_names_a_test_is_triaged_by_it(steps, origin):
    steps.configure("follow_ups: []")
    origin.commit(file_with(a="set"))
    issue = steps.github.open_issue(f"With torch.compile on torch 2.6.0, `pytest {FILE}::test_a` fails.")
    run = run_until_post(steps, "2.6.0x", event=None).post()
    assert "**Regression in torch 2.6.0**" in issue.verdict
    assert not any(b"x-access-token" in path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
