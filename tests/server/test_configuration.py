"""Tests how a repository's configuration file changes what the running bot does."""

import pytest

from bot.store.tables import JobRow
from bot.tasks.dispatch import CONFIRM, REREAD
from testkit.samples import REPOSITORY, VERDICT
from tests.server.local_bot import on_sqlite
from workers.errors import UnusableInputError

NAMES = 'profile: pytorch\nlabels:\n  regression: "kind/regression #1"\n'


@on_sqlite
def test_labels_and_matrix_are_the_repositorys(bot, github):
    github.configs[REPOSITORY] = f"{NAMES}python: 3.10\nversions:\n  torch: [2.3.1, 2.5.1]\n"
    issue, elsewhere = bot.triaged(), bot.triaged(repository="Acme/other")
    assert issue.labels == ["oncall: pt2", "kind/regression #1"]
    assert "Last good: 2.3.1" in issue.verdict
    assert [claim.job.matrix.python for claim in bot.claims] == ["3.10", None]
    assert "regression" in elsewhere.labels
    github.say(issue, "/triage retract")
    bot.work()
    assert issue.labels == []


@pytest.mark.parametrize(
    "mistaken", ["shadow: ture", "shadwo: true", "labels:\n\tbug: x", "unasked: nobody\nlables: {}"]
)
def test_a_mistake_keeps_the_bot_quiet_but_for_telling_who_commands(bot, github, operate, mistaken):
    github.configs[REPOSITORY] = mistaken
    issue = bot.triaged()
    assert (github.writes, bot.claims) == ([], [])
    assert f"{REPOSITORY}, configuration: line" in operate("status")
    for _ in range(2):
        github.say(issue, "/triage run")
        bot.work()
    [reply] = issue.replies
    assert "`.github/compile-triage.yml` has a mistake, `line" in reply
    assert github.writes == ["create_comment"]
    assert bot.http.get("/api/issues").json["issues"] == []


@pytest.mark.parametrize(
    ("mended", "answered"), [(NAMES, [1, 1]), ("unasked: nobody", [1, 0]), ("shadow: true", [0, 0])]
)
@on_sqlite
def test_the_mended_file_decides_what_the_mistake_held_back(bot, github, operate, mended, answered):
    running = bot.queued()
    github.configs[REPOSITORY] = "device: tpu"
    bot.work()
    opened_meanwhile = bot.triaged()
    assert github.writes == []
    github.configs[REPOSITORY] = mended
    bot.tick(CONFIRM)
    bot.tick(REREAD)
    bot.work()
    assert [len(issue.verdicts) for issue in (running, opened_meanwhile)] == answered
    assert "failures: none" in operate("status")


def test_shadow_mode_outlasts_a_404_but_not_the_files_deletion(bot, github):
    github.configs[REPOSITORY] = "shadow: true"
    bot.triaged()
    github.faults_before["get_file"] += [({"message": "Not Found"}, 404)] * 2
    bot.triaged()
    bot.let_pass(minutes=6)
    bot.triaged()
    del github.configs[REPOSITORY]
    bot.tick(CONFIRM)
    assert (github.writes, bot.http.get("/api/issues").json["issues"]) == ([], [])
    bot.let_pass(minutes=6)
    posted = bot.triaged()
    assert VERDICT in posted.verdict
    assert [each["number"] for each in bot.http.get("/api/issues").json["issues"]] == [posted.number]


@on_sqlite
@pytest.mark.parametrize(("unasked", "run"), [("maintainers", ["maintainer"]), ("nobody", [])])
def test_whose_issues_run_unasked(bot, github, unasked, run):
    github.configs[REPOSITORY] = f"unasked: {unasked}"
    issues = [bot.triaged(author=author) for author in ("reporter", "maintainer")]
    assert [issue.author for issue in issues if issue.comments] == run
    github.say(issues[0], "/triage run")
    bot.work()
    assert VERDICT in issues[0].verdict


def test_shadow_mode_records_verdicts_and_posts_nothing(bot, github, operate):
    issue = bot.queued()
    github.configs[REPOSITORY] = "shadow: true"
    bot.work()
    github.say(issue, "/triage run\n/triage rnu")
    bot.work()
    assert [job.status for job in bot.rows(JobRow)] == ["reproduced"] * 2
    assert f"{issue.source}: **{VERDICT}" in operate("status")
    assert VERDICT not in bot.public_text()
    github.configs.clear()
    bot.tick_later()
    assert github.writes == []


def test_a_file_can_be_checked_before_it_is_committed(operate, tmp_path):
    file = tmp_path / "config.yml"
    file.write_text(NAMES)
    assert "is good" in operate("check-config", file)
    file.write_text(f"{NAMES}shadwo: true")
    with pytest.raises(UnusableInputError, match="line 4: shadwo: unknown; did you mean shadow"):
        operate("check-config", file)
