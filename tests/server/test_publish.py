"""The verdict's way to GitHub, and all that GitHub can do to it."""

import time
from datetime import timedelta

import pytest

from bot.github.thread import VERDICT as VERDICT_KEY
from bot.github.thread import marked
from bot.store.columns import now
from bot.store.issues import request_publishing
from bot.store.tables import IssueRow, JobRow
from bot.tasks.github_calls import MAX_NOT_FOUND, MAX_REFUSALS
from testkit.github_server import BAD_GATEWAY, limit
from testkit.github_shapes import APP_LOGIN
from testkit.samples import BODY, ERROR, REPOSITORY, VERDICT, new_key, pem
from tests.server.local_bot import on_sqlite


def assert_published_once(bot, issue):
    assert VERDICT in issue.verdict.splitlines()[0]
    assert {"compile", "regression"} <= set(issue.labels)
    assert bot.rows(IssueRow)[-1].state == "published"


def publish_again(bot):
    with bot.database.begin() as session:
        request_publishing(session, bot.row(IssueRow).id)
    bot.tick()


def test_a_verdict_is_two_writes_and_no_more_later(bot, github):
    issue = bot.triaged()
    publish_again(bot)
    assert_published_once(bot, issue)
    assert github.writes == ["create_comment", "add_labels"]
    row = bot.row(IssueRow)
    assert (row.comment_id, row.title, row.is_open) == (issue.comments[0].id, issue.title, True)
    assert row.taken_up_at < row.commented_at


@on_sqlite
@pytest.mark.parametrize(
    ("when", "route"),
    [
        ("faults_before", "create_token"),
        ("faults_before", "list_comments"),
        ("faults_before", "create_comment"),
        ("faults_after", "create_comment"),
        ("faults_after", "add_labels"),
    ],
)
def test_a_502_is_waited_out_and_doubles_nothing(bot, github, when, route):
    getattr(github, when)[route].append(BAD_GATEWAY)
    issue = bot.triaged()
    bot.tick()
    assert github.requests.count(route) == 1
    bot.tick_later()
    bot.work()
    bot.tick_later()
    assert_published_once(bot, issue)
    assert {"edit_comment", "delete_comment"}.isdisjoint(github.requests)


def test_a_comment_that_github_was_slow_to_list_does_not_stay_doubled(bot, github):
    github.faults_after["create_comment"].append(BAD_GATEWAY)
    issue = bot.triaged()
    github.unlisted.add(issue.comments[0].id)
    bot.tick_later()
    github.unlisted.clear()
    bot.tick_later()
    assert_published_once(bot, issue)


@on_sqlite
def test_a_comment_that_we_know_of_is_edited_though_it_is_not_listed(bot, github):
    issue = bot.triaged()
    github.unlisted.add(issue.comments[0].id)
    publish_again(bot)
    assert github.requests.count("create_comment") == 1


@on_sqlite
@pytest.mark.parametrize("author", ["triage-app", "other[bot]", None])
def test_a_strangers_copy_of_the_marker_is_left_alone(bot, github, author):
    issue = bot.queued()
    copy = github.say(issue, marked("", VERDICT_KEY), author)
    bot.work()
    assert_published_once(bot, issue)
    assert copy.body == marked("", VERDICT_KEY)


@on_sqlite
def test_a_reply_that_quotes_the_marker_is_not_taken_for_the_verdict(bot, github):
    issue = bot.queued()
    reply = github.say(issue, marked(marked("You wrote", VERDICT_KEY), "slip 1"), APP_LOGIN)
    bot.work()
    assert_published_once(bot, issue)
    assert reply.body.startswith("You wrote")


def test_a_task_that_lost_its_lease_does_not_post(bot, github):
    github.hooks["list_comments"] = bot.tick_later
    issue = bot.triaged()
    bot.tick_later()
    assert github.requests.count("create_comment") == 1
    assert_published_once(bot, issue)


def test_what_changes_during_a_write_is_published_next(bot, github):
    issue = bot.queued()
    github.hooks["create_comment"] = lambda: (github.say(issue, "/triage retract"), bot.listen())
    bot.work()
    assert issue.verdict.startswith("**Retracted**")
    assert issue.labels == []


@pytest.mark.parametrize("status", [403, 429])
@pytest.mark.parametrize("by_reset", [False, True])
def test_a_rate_limit_holds_the_whole_installation_back(bot, github, status, by_reset):
    reset = {
        "X-RateLimit-Limit": 5000,
        "X-RateLimit-Remaining": 0,
        "X-RateLimit-Reset": int(time.time()) + 3000,
    }
    used_up = ({"message": "API rate limit exceeded"}, status, reset)
    github.faults_before["create_comment"].append(used_up if by_reset else limit(status, 3000))
    first = bot.triaged()
    assert bot.row(IssueRow).due_at > now() + timedelta(seconds=1500)
    asked = len(github.requests)
    second = bot.triaged(ERROR)
    assert len(github.requests) == asked
    bot.tick_later()
    assert (len(first.verdicts), len(second.verdicts)) == (1, 1)


@pytest.mark.parametrize(("setting", "seconds"), [("WRITES_PER_MINUTE", 61), ("WRITES_PER_HOUR", 3601)])
def test_writes_keep_to_the_pace(make_bot, github, setting, seconds):
    bot = make_bot(**{setting: 3})
    issues = [bot.triaged(ERROR) for _ in range(3)]
    bot.let_pass(seconds=seconds / 3)
    bot.tick()
    assert len(github.writes) == 3
    bot.let_pass(seconds=seconds)
    bot.tick()
    assert all(issue.verdicts and issue.labels for issue in issues)


@on_sqlite
def test_a_token_is_replaced_before_it_expires(bot, github):
    github.token_seconds = 1
    assert_published_once(bot, bot.triaged())
    assert len(github.tokens) > 1


@on_sqlite
def test_an_issue_that_we_may_no_longer_see_is_given_up_soon(bot, github):
    bot.queued()
    github.issues.clear()
    bot.work()
    for _ in range(MAX_NOT_FOUND + 1):
        bot.tick_later()
    assert github.requests.count("get_issue") == MAX_NOT_FOUND
    assert (bot.row(IssueRow).state, bot.row(IssueRow).due_at) == ("failed", None)


def test_an_issue_deleted_without_a_word_is_given_up_at_once(bot):
    bot.queued().deleted = True
    bot.work()
    row = bot.row(IssueRow)
    assert (row.state, row.due_at, row.note) == ("gone", None, "GitHub answered 410: This issue was deleted")


def test_an_issue_locked_at_the_last_moment_waits_to_be_unlocked(bot, github):
    issue = bot.queued()
    github.hooks["list_comments"] = lambda: github.change(issue, "locked", locked=True)
    bot.work()
    assert (bot.row(IssueRow).state, issue.comments) == ("locked", [])
    github.change(issue, "unlocked", locked=False)
    bot.listen()
    assert_published_once(bot, issue)


def test_nothing_follows_an_issue_to_an_owner_that_we_do_not_serve(bot, github):
    moved = github.transfer(bot.queued(), "stranger/models")
    github.outbox.clear()
    bot.work()
    assert (moved.comments, moved.labels) == ([], [])
    assert bot.row(IssueRow).note == "the issue was transferred to stranger/models#1"


def test_a_transferred_issue_keeps_its_one_comment(bot, github):
    moved = github.transfer(bot.triaged(), "Acme/other")
    bot.work()
    assert_published_once(bot, moved)
    assert github.requests.count("create_comment") == 1


@pytest.mark.parametrize("told", [True, False])
def test_a_renamed_repository_is_followed(bot, github, told):
    issue = bot.queued()
    github.rename(REPOSITORY, "Acme/renamed")
    if not told:
        github.outbox.clear()
    bot.work()
    bot.tick()
    assert_published_once(bot, issue)
    assert bot.row(IssueRow).source == "Acme/renamed#1"


@on_sqlite
def test_lasting_refusals_end_in_a_failure_that_the_operator_can_undo(bot, github, operate):
    issue = bot.queued()
    github.faults_before["get_file"] += [BAD_GATEWAY] * MAX_REFUSALS
    bot.work()
    for _ in range(MAX_REFUSALS):
        bot.tick_later()
    assert f"{issue.source}, failed: GitHub answered 502" in operate("status")
    operate("retry")
    bot.tick()
    assert_published_once(bot, issue)


@on_sqlite
def test_another_apps_key_shows_in_the_status(make_bot, operate):
    bot = make_bot(PRIVATE_KEY=pem(new_key()))
    bot.triaged()
    assert bot.rows(JobRow) == []
    assert "401" in operate("status")


def test_the_longest_comment_fits(bot, github):
    issue = bot.triaged(BODY.replace("print(", "x = 1\n" * 9000 + "print("))
    github.say(issue, "\n".join(f"/triage versions torch=2.4.1,2.5.1,{f'2.6.{n},' * 150}" for n in range(9)))
    bot.work()
    assert_published_once(bot, issue)
