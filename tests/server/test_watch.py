"""A repository's own tests in the App, from real git repositories, on releases that behave as told."""

import pytest

from bot.store.tables import ChangeRow, CheckRow, RegressionRow, RepositoryRow
from bot.tasks.sweep import begin
from testkit.git_repository import GitRepository
from testkit.samples import REPOSITORY
from tests.server.local_bot import TOKEN, on_sqlite
from tests.server.test_sweep import RUNNER, swept, told
from tests.sweep.projects import FILE, ProjectIndex, file_with
from workers.schema.follow_up import FollowUpResult
from workers.search.investigate import investigate

FIVE = dict.fromkeys("abcde", "set")
DAY = "2.7.0.dev202501"


@pytest.fixture
def origin(github, tmp_path):
    origin = GitRepository(tmp_path / "origin")
    github.id_of(REPOSITORY)
    github.clones[REPOSITORY] = origin.folder
    github.configs[REPOSITORY] = "watch: [tests]"
    return origin


@pytest.fixture
def index(bot, tmp_path):
    return ProjectIndex(f"2.5.1+ 2.6.0+ {DAY}01+", tmp_path / "runner", bot.client.git_source)


def filed(bot):
    return list(bot.github.issues.values())


def follow_ups(bot):
    """Run the follow-ups that wait, and return their steps."""
    steps = []

    def follow(asked, job, on_progress, known):
        steps.extend(asked.request.unasked)
        return FollowUpResult(wants_upstream="upstream" in asked.request.unasked)

    bot.work(follow=follow)
    return steps


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_a_nightly_that_breaks_five_tests_for_one_reason_is_one_issue_until_it_is_fixed(bot, origin, index):
    origin.commit(file_with(**FIVE, other="passes"))
    assert swept(bot, index) == []
    origin.commit()
    swept(bot, index, f"{DAY}02+ {DAY}03x {DAY}04x")
    [issue] = filed(bot)
    assert issue.title.startswith(f"Regression in torch {DAY}03") and issue.title.endswith("and 4 more")
    assert issue.body.startswith("**torch moved**") and all(f"test_{name}`" in issue.body for name in FIVE)
    assert f"**Regression in torch {DAY}03**" in issue.verdict and "dynamic=False" in issue.verdict
    assert {"cause", "upstream"} <= {*follow_ups(bot)} and "A draft for PyTorch's tracker" in issue.verdict

    assert swept(bot, index, f"{DAY}05x") == []
    swept(bot, index, f"{DAY}06+")
    [reply] = issue.replies
    assert f"fixed in {DAY}06" in reply
    swept(bot, index, f"{DAY}07x")
    assert f"back in {DAY}07" in issue.replies[-1] and filed(bot) == [issue]


@on_sqlite
def test_a_passing_night_is_one_run_for_each_new_torch_or_commit(bot, origin, index):
    tests = {f"number{number:03}": "passes" for number in range(200)}
    origin.commit(file_with(**tests))
    bot.github.configs[REPOSITORY] = f"watch:\n- {FILE}::test_number000\n- tests\n- tests/gone.py"
    assert (swept(bot, index), index.surveys) == ([], ["2.6.0", f"{DAY}01"])
    assert len(index.experiments) == 2
    assert (swept(bot, index), index.surveys) == ([], [])
    assert (swept(bot, index, f"{DAY}02+"), index.surveys) == ([], [f"{DAY}02"])
    assert list(told(bot)) == [f"{REPOSITORY}: tests/gone.py, not watched"]


@on_sqlite
def test_a_commit_that_breaks_tests_is_named_and_so_is_the_one_that_fixes_them(bot, origin, index):
    origin.commit(file_with(a="passes", b="passes", c="passes"))
    swept(bot, index)
    parent = origin.commit()
    culprit = origin.commit(file_with(a="broken", b="broken", c="passes"), "Print in the model (#12)")
    later = origin.commit(file_with(a="broken", b="broken", c="broken"))
    origin.commit()
    swept(bot, index, f"{DAY}02+")
    first, second = filed(bot)
    assert first.body.startswith("**This repository moved**") and first.title.endswith("and 1 more")
    assert all(part in first.body for part in (parent, culprit, "/pull/12", "Print in the model"))
    assert later[:12] in second.title and "upstream" not in follow_ups(bot)

    origin.commit()
    assert swept(bot, index) == []
    fix = origin.commit(file_with(a="passes", b="passes", c="broken"))
    origin.commit()
    swept(bot, index)
    [reply] = first.replies
    assert f"fixed in main at {fix[:12]}" in reply and second.replies == []
    assert swept(bot, index) == []


@on_sqlite
def test_the_first_night_files_each_cause_also_where_the_test_fails_uncompiled(bot, origin, index):
    origin.commit(file_with(a="set", b="dict", c="private"))
    swept(bot, index, f"2.6.0x {DAY}01x")
    assert [issue.title[:25] for issue in filed(bot)] == ["Regression in torch 2.6.0"] * 3
    assert "also fails uncompiled" in filed(bot)[2].title
    swept(bot, index, f"{DAY}02+")
    assert [f"fixed in {DAY}02" in issue.replies[0] for issue in filed(bot)] == [True] * 3
    origin.commit()
    assert swept(bot, index) == []  # the release still fails


@on_sqlite
def test_nothing_is_filed_for_a_flaky_an_ever_failing_or_an_uncompiled_test(bot, origin, index):
    origin.commit(file_with(flaky="flaky", old="broken", plain="plain"))
    origin.commit(file_with(flaky="flaky", old="broken", plain="uncompiled"))
    assert swept(bot, index) == []
    assert {f"{REPOSITORY}: {FILE}::test_{name}, not watched" for name in ("flaky", "old")} == {*told(bot)}


@on_sqlite
def test_a_nightly_that_is_broken_as_a_whole_files_nothing(bot, origin, index):
    origin.commit(file_with(**FIVE))
    assert swept(bot, index, f"{DAY}02!") == []
    assert [row.kind for row in bot.rows(ChangeRow)] == ["broken"]
    swept(bot, index, f"{DAY}03x")
    [issue] = filed(bot)
    assert f"{DAY}02" not in issue.body + issue.title


@on_sqlite
def test_a_private_repository_is_lent_only_for_its_own_work_and_is_forgotten(bot, origin, index):
    def fetch(name, token=TOKEN):
        return bot.http.get(f"/runner/git/{name}/info/refs", headers={"Authorization": f"Bearer {token}"})

    origin.commit(file_with(secret_model="set"))
    bot.github.private.add(REPOSITORY)
    bot.github.configs[REPOSITORY] += "\nshadow: true"
    bot.github.id_of("Acme/other")
    begin(bot.context, nightly=False)
    assert [row.name for row in bot.rows(RepositoryRow)] == [REPOSITORY]
    assert fetch(REPOSITORY).status_code == 403
    held = bot.client.claim_round(RUNNER)
    statuses = [fetch(*each).status_code for each in ([REPOSITORY], ["Acme/other"], [REPOSITORY, "wrong"])]
    assert statuses == [200, 403, 401]
    assert not any(token in fetch(REPOSITORY).text + held.model_dump_json() for token in bot.github.tokens)
    bot.client.release(held)

    assert swept(bot, index, f"{DAY}02x") == []
    assert "shadow mode" in bot.row(RegressionRow).note and "secret_model" not in bot.public_text()
    bot.github.delete_repository(REPOSITORY)
    bot.listen()
    assert bot.rows(CheckRow) == [] and "secret_model" not in bot.stored_text()


@on_sqlite
def test_an_issue_that_names_a_test_is_triaged_by_it(bot, origin, index):
    bot.github.configs[REPOSITORY] = "follow_ups: []\ntest_variables: {RUN_SLOW: 1}"
    head = origin.commit(file_with(a="passes", b="set"))
    index.publish("2.6.0x")
    issue = bot.github.open_issue(f"With torch.compile on torch 2.6.0, `pytest {FILE}::test_b` fails.")
    bot.work(lambda job, on_progress, known: investigate(index.projects.completed(job), index, on_progress))
    assert "**Regression in torch 2.6.0**" in issue.verdict
    assert {(each.test.project.commit, *each.test.project.variables) for each in index.experiments} == {
        (head, "RUN_SLOW")
    }
    fix = origin.commit(file_with(a="passes", b="passes"))
    swept(bot, index, f"{DAY}01x")
    assert f"fixed in main at {fix[:12]}" in issue.replies[0]
