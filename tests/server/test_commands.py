"""Slash commands, from the comment on GitHub to their answer there."""

import pytest

from bot.store.tables import IssueRow, JobRow
from bot.tasks.intake import commands
from testkit.github_server import BAD_GATEWAY
from testkit.samples import ERROR, SCRIPT, VERDICT, fenced
from tests.server.local_bot import on_sqlite

OTHER_SCRIPT = SCRIPT.replace("x + 1", "x * 7")


@pytest.fixture
def issue(bot):
    return bot.triaged()


@pytest.fixture
def command(bot, github, issue):
    """Gives the reactions that the comment got, once all is done."""

    def say(text, author="maintainer"):
        comment = github.say(issue, text, author)
        bot.work()
        return comment.reactions

    return say


@on_sqlite
def test_run_starts_afresh_with_the_comments_script_or_else_the_issues(bot, issue, command):
    assert command(f"/triage run\n{fenced(OTHER_SCRIPT)}") == {"+1"}
    assert "x * 7" in issue.verdict
    assert "`/triage run` by `maintainer`: with the comment's own script" in issue.verdict
    command("/triage run")
    command("/triage run")
    assert "x + 1" in issue.verdict
    assert [claim.known for claim in bot.claims] == [[]] * 4
    assert bot.claims[1].job.failure == bot.claims[0].job.failure


@on_sqlite
def test_versions_limits_the_matrix_and_reuses_the_trials_inside_it(bot, issue, command):
    assert command("/triage versions torch=2.4.1,2.6.0") == {"+1"}
    assert [trial.packages["torch"] for trial in bot.claims[-1].known] == ["2.4.1"]
    assert "Regression in torch 2.6.0" in issue.verdict.splitlines()[0]
    assert "limited to `torch=2.4.1,2.6.0`" in issue.verdict


@on_sqlite
def test_bisect_names_the_package_and_reuses_nothing(bot, issue, command):
    assert command("/triage bisect diffusers") == {"+1"}
    assert (bot.claims[-1].job.matrix.vary, bot.claims[-1].known) == ("diffusers", [])
    assert "the releases of diffusers are searched" in issue.verdict


@on_sqlite
def test_device_moves_the_job(bot, github, issue):
    github.say(issue, "/triage device cuda")
    bot.work(device="cuda")
    assert (bot.claims[-1].job.matrix.device, bot.claims[-1].known) == ("cuda", [])
    assert "the device is cuda" in issue.verdict


@on_sqlite
def test_try_adds_attempts_to_the_same_script(bot, issue, command):
    assert command("/triage try dynamic=False") == command(f"/triage try\n{fenced(OTHER_SCRIPT)}") == {"+1"}
    first, *_, last = bot.claims
    setting, script = last.job.attempts
    assert (setting.override.arguments, script.script.strip()) == ({"dynamic": False}, OTHER_SCRIPT.strip())
    assert (last.job.snippet, len(last.known)) == (first.job.snippet, 2)
    assert "also with `dynamic=False`" in issue.verdict


def test_cancel_stops_the_job_and_the_authors_edit_does_not_restart_it(bot, github):
    issue = bot.queued()
    comment = github.say(issue, "/triage cancel")
    github.edit(issue, ERROR)
    bot.work()
    assert (comment.reactions, bot.claims, bot.row(JobRow).state) == ({"+1"}, [], "cancelled")
    assert issue.verdict.startswith("**Cancelled**")


@on_sqlite
def test_retract_withdraws_the_verdict_and_our_labels_alone(bot, github):
    issue = github.open_issue(labels=["bug", "regression"])
    bot.work()
    github.say(issue, "/triage retract")
    github.say(issue, "/triage run", "reporter")
    bot.work()
    assert issue.verdict.startswith("**Retracted**")
    assert issue.labels == ["bug", "regression"]
    assert "only a maintainer can run it again" in issue.replies[0]
    assert bot.row(IssueRow).retracted
    github.say(issue, "/triage run")
    bot.listen()
    assert VERDICT not in issue.verdict
    bot.work()
    assert VERDICT in issue.verdict
    assert "reproduced" in issue.labels


def test_mute_silences_the_bot_until_a_maintainer_runs_it(bot, github, issue, command):
    assert command("/triage mute") == {"+1"}
    assert "**Muted**" in issue.verdict
    assert bot.row(IssueRow).muted
    github.unsay(issue, issue.verdicts[0])
    assert command("/triage run", "reporter") == command("/triage rnu", "stranger") == set()
    assert (issue.verdicts, issue.replies, len(bot.claims)) == ([], [], 1)
    command("/triage run")
    assert "**Muted**" not in issue.verdict


@on_sqlite
def test_help_opens_the_list_of_commands(bot, issue, command):
    assert "<details><summary>Commands" in issue.verdict
    assert command("/triage help") == {"+1"}
    assert "<details open><summary>Commands" in issue.verdict
    assert VERDICT in issue.verdict.splitlines()[0]
    assert len(bot.claims) == 1


@on_sqlite
def test_a_slip_gets_one_reply_even_after_a_502(bot, github, issue, command):
    github.faults_after["create_comment"].append(BAD_GATEWAY)
    assert command("/triage bisect @everyone") == {"confused"}
    bot.tick_later()
    [reply] = issue.replies
    assert "Did you mean `/triage bisect torch`?" in reply
    assert "@" not in reply
    assert len(bot.claims) == 1


@on_sqlite
def test_the_role_is_asked_of_github(bot, github, issue, command):
    github.roles = {role: role for role in ("read", "triage", "write", "maintain", "admin", "custom")}
    reactions = {role: command("/triage help", role) for role in github.roles}
    assert reactions == {role: {"-1" if role == "read" else "+1"} for role in github.roles}


@on_sqlite
def test_a_stranger_is_told_once_and_then_ignored(bot, issue, command, monkeypatch):
    monkeypatch.setattr(commands, "MOST_NOTICES_A_DAY", 3)
    assert [command(f"/triage {verb}", "stranger") for verb in ("run", "retract", "mute")] == [
        {"-1"},
        {"-1"},
        set(),
    ]
    [reply] = issue.replies
    assert "triage role or higher" in reply
    assert len(bot.claims) == 1
    assert VERDICT in issue.verdict


@on_sqlite
def test_the_author_may_run_within_a_quota_and_do_no_more(make_bot, github):
    bot = make_bot(AUTHOR_QUOTA=2)
    issue, reactions = bot.triaged(), []
    for text in ("/triage run", "/triage run", "/triage device cuda"):
        reactions.append(github.say(issue, text, "reporter").reactions)
        bot.work()
    assert (reactions, len(bot.claims)) == ([{"+1"}, {"-1"}, {"-1"}], 2)
    assert "used up your runs" in issue.replies[0]


@on_sqlite
def test_only_a_maintainer_can_run_what_seems_off_our_subject(bot, github):
    issue = bot.triaged(fenced("import torch\nprint(torch.ones(2).sum(5))\n"), "An error")
    github.say(issue, "/triage run", "reporter")
    bot.work()
    assert (issue.verdicts, len(issue.replies)) == ([], 1)
    github.say(issue, "/triage run")
    bot.work()
    assert VERDICT in issue.verdict


@on_sqlite
def test_bots_quotes_and_pull_requests_command_nothing(bot, github, issue, command):
    github.roles["helper[bot]"] = "admin"
    assert command("/triage run", "helper[bot]") == command("> /triage run") == set()
    assert "get_permission" not in github.requests
    github.say(github.open_issue(is_pull_request=True), "/triage run")
    bot.work()
    assert len(bot.claims) == 1


@on_sqlite
def test_an_edit_runs_only_its_new_commands_and_in_the_editors_name(bot, github, issue):
    comment = github.say(issue, "/triage run")
    bot.work()
    github.reword(issue, comment, "As I said:\n/triage  RUN\n/triage help")
    strangers = github.say(issue, "/triage mute", "stranger")
    github.reword(issue, strangers, "/triage mute\n/triage cancel", editor="maintainer")
    bot.work()
    assert (len(bot.claims), bot.row(IssueRow).muted) == (2, False)
    assert "`/triage help` by" in issue.verdict
    assert "`/triage cancel` by `maintainer`" in issue.verdict


def test_commands_count_in_the_order_written_and_once(bot, github, issue):
    for text in ("versions torch=2.4.1,2.7.1", "retract", "versions torch=2.4.1,2.6.0"):
        github.say(issue, f"/triage {text}")
    github.outbox.reverse()
    events = list(github.outbox)
    bot.work()
    for event in events:
        bot.deliver(event.payload, event.name)
    bot.work()
    assert "Regression in torch 2.6.0" in issue.verdict
    assert len(bot.claims) == 2


@pytest.mark.parametrize("told", [True, False])
def test_a_label_that_a_person_removed_is_never_put_back(bot, github, issue, command, told):
    github.unlabel(issue, "regression")
    if not told:
        github.outbox.clear()
    command("/triage retract")
    command("/triage run")
    assert "reproduced" in issue.labels
    assert "regression" not in issue.labels


@on_sqlite
def test_nor_is_one_that_was_removed_before_we_came(bot, github):
    issue = github.open_issue(labels=["regression"])
    github.unlabel(issue, "regression")
    github.outbox.clear()
    github.say(issue, "/triage run")
    bot.work()
    assert sorted(issue.labels) == ["compile", "reproduced"]
