"""A repository's configuration at work."""

import pytest

from bot.store.tables import JobRow
from tests.server.samples import REPOSITORY, VERDICT
from workers.errors import UnusableInputError

NAMES = 'profile: pytorch\nlabels:\n  regression: "kind/regression #1"\n'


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


def test_a_mistake_is_reported_with_its_line_and_the_last_good_file_stays(bot, github, operate):
    github.configs[REPOSITORY] = NAMES
    bot.triaged()
    github.configs[REPOSITORY] = "profile: neutral\ndevice: tpu\n"
    issue = bot.triaged()
    assert "oncall: pt2" in issue.labels
    assert "`.github/compile-triage.yml` has a mistake, `line 2: device: " in issue.verdict
    assert f"{REPOSITORY}, configuration: line 2" in operate("status")
    del github.configs[REPOSITORY]
    assert "compile" in bot.triaged().labels
    assert "failures: none" in operate("status")


@pytest.mark.parametrize(("unasked", "run"), [("maintainers", ["maintainer"]), ("nobody", [])])
def test_whose_issues_run_unasked(bot, github, unasked, run):
    github.configs[REPOSITORY] = f"unasked: {unasked}"
    issues = [bot.triaged(author=author) for author in ("reporter", "maintainer")]
    assert [issue.author for issue in issues if issue.comments] == run
    github.say(issues[0], "/triage run")
    bot.work()
    assert VERDICT in issues[0].verdict


@pytest.mark.parametrize("config", ["shadow: true", "shadow: true\ndevice: a first file with a slip"])
def test_shadow_mode_records_verdicts_and_posts_nothing(bot, github, operate, config):
    issue = bot.queued()
    github.configs[REPOSITORY] = config
    bot.work()
    github.say(issue, "/triage run\n/triage rnu")
    bot.work()
    assert [job.status for job in bot.rows(JobRow)] == ["reproduced"] * 2
    assert f"{issue.source}: **{VERDICT}" in operate("status")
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


@pytest.mark.parametrize("mistaken", ["shadow: true\nlables: {}\n", "shadow_mode: true\n"])
def test_a_wish_for_silence_counts_though_the_file_has_a_mistake(bot, github, mistaken):
    github.configs[REPOSITORY] = "profile: pytorch\n"
    assert bot.triaged().verdicts
    github.configs[REPOSITORY] = mistaken
    issue = bot.triaged()
    assert (issue.comments, issue.labels, len(bot.claims)) == ([], [], 2)
