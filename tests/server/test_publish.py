import time
from datetime import timedelta

import pytest

from bot.github.app import MARKER
from bot.store.tables import IssueRow, now
from bot.tasks.publish import MAX_ATTEMPTS, publish
from tests.server.github_server import APP_USER
from tests.server.samples import NUMBER, VERDICT, investigate, new_key, opened, pem

BAD_GATEWAY = ("<html>Bad gateway</html>", 502)


def triage(bot):
    bot.deliver(opened())
    bot.run_runner(investigate)
    return bot.row(IssueRow)


def assert_published_once(bot, github):
    [body] = github.bodies(NUMBER)
    assert VERDICT in body
    assert body.endswith(MARKER)
    assert {"compile", "regression"} <= set(github.labels[NUMBER])
    assert bot.row(IssueRow).state == "published"


def test_a_verdict_takes_four_requests_and_no_more_later(bot, github):
    issue = triage(bot)
    publish(bot.context, issue.id)
    bot.tick_later()
    assert_published_once(bot, github)
    assert issue.comment_id == github.comments[NUMBER][0]["id"]
    assert github.requests == ["create_token", "list_comments", "create_comment", "add_labels"]


@pytest.mark.parametrize("route", ["create_token", "list_comments", "create_comment", "add_labels"])
@pytest.mark.parametrize("when", ["faults_before", "faults_after"])
def test_a_502_is_waited_out_and_doubles_nothing(bot, github, when, route):
    getattr(github, when)[route].append(BAD_GATEWAY)
    issue = triage(bot)
    bot.tick()
    assert (issue.state, github.requests.count(route)) == ("publishing", 1)
    bot.tick_later()
    assert_published_once(bot, github)
    assert "edit_comment" not in github.requests


def test_our_comment_is_found_past_the_first_page_and_edited(bot, github):
    for _ in range(150):
        github.add_comment(NUMBER, {"login": "someone", "type": "User"}, "+1")
    github.add_comment(NUMBER, APP_USER, f"An old verdict\n\n{MARKER}")
    triage(bot)
    assert_published_once(bot, github)
    assert "create_comment" not in github.requests


@pytest.mark.parametrize(
    "user", [{"login": "triage-app", "type": "User"}, {"login": "other[bot]", "type": "Bot"}, None]
)
def test_a_strangers_copy_of_the_marker_is_left_alone(bot, github, user):
    copy = github.add_comment(NUMBER, user, MARKER)
    triage(bot)
    assert_published_once(bot, github)
    assert copy["body"] == MARKER


def test_a_task_that_lost_its_lease_does_not_post(bot, github):
    github.hooks["list_comments"] = bot.tick_later
    triage(bot)
    assert github.requests.count("list_comments") == 2
    assert_published_once(bot, github)


@pytest.mark.parametrize("status", [403, 429])
@pytest.mark.parametrize("by_reset", [False, True])
def test_a_rate_limit_sets_the_wait(bot, github, status, by_reset):
    reset = {
        "X-RateLimit-Limit": "500",
        "X-RateLimit-Remaining": "0",
        "X-RateLimit-Reset": int(time.time()) + 3000,
    }
    answer = ({"message": "API rate limit exceeded"}, status, reset if by_reset else {"Retry-After": "3000"})
    github.faults_before["create_comment"].append(answer)
    assert triage(bot).due_at > now() + timedelta(seconds=1500)


def test_a_revoked_token_is_replaced(bot, github):
    github.hooks["list_comments"] = github.tokens.clear
    assert "401" in triage(bot).note
    bot.tick_later()
    assert_published_once(bot, github)


def test_a_deleted_issue_is_given_up_at_once(bot, github):
    github.faults_before["list_comments"].append(({"message": "This issue was deleted"}, 410))
    issue = triage(bot)
    assert (issue.state, issue.due_at) == ("failed", None)
    assert "This issue was deleted" in issue.note


def test_another_apps_key_ends_in_a_recorded_failure(make_bot, github):
    bot = make_bot(PRIVATE_KEY=pem(new_key()))
    triage(bot)
    for _ in range(MAX_ATTEMPTS + 3):
        bot.tick_later()
    assert github.requests == ["create_token"] * MAX_ATTEMPTS
    assert bot.row(IssueRow).state == "failed"
    assert "401" in bot.row(IssueRow).note
