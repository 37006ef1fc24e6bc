"""Closing fixed issues, which a repository must ask for."""

import pytest

from bot.tasks.dispatch import CLOSE
from testkit.github_server import BAD_GATEWAY
from testkit.samples import REPOSITORY
from tests.server.test_sweep import swept, triaged
from tests.sweep.releases import Index

ASKING = "close_fixed_after_days: 7"


@pytest.fixture
def index():
    return Index("2.4.1+ 2.5.1x 2.6.0+")


@pytest.fixture
def issue(bot, github, index):
    github.configs[REPOSITORY] = ASKING
    return triaged(bot, index)[0]


def wait(bot, days):
    bot.let_pass(days=days)
    bot.tick(CLOSE)


def test_it_is_announced_closed_with_its_evidence_and_reopened(bot, index, issue):
    assert "passes on torch 2.6.0" in issue.replies[0] and "in 7 days" in issue.replies[0]
    wait(bot, 6)
    assert (issue.state, len(issue.replies)) == ("open", 1)
    wait(bot, 2)
    assert issue.state == "closed" and "| pass | FAIL | pass |" in issue.replies[1]
    swept(bot, index, "2.7.0x")
    assert issue.state == "open" and "back in 2.7.0" in issue.replies[2]
    swept(bot, index, "2.8.0+")
    wait(bot, 8)
    assert issue.state == "closed" and "passed on 2.8.0" in issue.replies[-1]


@pytest.mark.parametrize(
    ("config", "history"),
    [
        ("", "2.5.1x 2.6.0+"),
        (ASKING, "2.5.1x 2.6.0x"),
        (ASKING, "2.5.1x 2.6.0+ 2.7.0?"),
        (f"{ASKING}\nshadow: true", "2.5.1x 2.6.0+"),
    ],
)
def test_nothing_else_is_closed(bot, github, config, history):
    github.configs[REPOSITORY] = config
    [issue] = triaged(bot, Index(history))
    wait(bot, 30)
    wait(bot, 30)
    assert (issue.state, issue.replies) == ("open", [])


@pytest.mark.parametrize(
    "objection", ["a comment", "a lost comment", "deleting it", "the configuration", "a relapse"]
)
def test_an_objection_keeps_it_open(bot, github, index, issue, objection):
    if "comment" in objection:
        github.say(issue, "It still fails for me.", "someone")
    elif objection == "deleting it":
        github.unsay(issue, issue.comments[-1])
    elif objection == "a relapse":
        swept(bot, index, "2.7.0x")
    else:
        github.configs[REPOSITORY] = "follow_ups: []"
    if objection == "a lost comment":
        github.outbox.clear()
    wait(bot, 8)
    wait(bot, 8)
    assert issue.state == "open" and "will close" not in "".join(issue.replies)


def test_one_that_a_person_reopens_stays_open_and_one_that_they_close_stays_closed(bot, github, index, issue):
    wait(bot, 8)
    github.change(issue, "reopened", state="open")
    wait(bot, 8)
    wait(bot, 8)
    assert issue.state == "open"
    github.change(issue, "closed", state="closed")
    swept(bot, index, "2.7.0x")
    assert issue.state == "closed"


@pytest.mark.parametrize("when", ["faults_before", "faults_after"])
def test_a_failed_request_closes_it_once_and_as_our_own_doing(bot, github, index, issue, when):
    getattr(github, when)["edit_issue"].append(BAD_GATEWAY)
    wait(bot, 8)
    bot.tick_later()
    assert (issue.state, len(issue.replies), github.doubled) == ("closed", 2, 0)
    swept(bot, index, "2.7.0x")
    assert issue.state == "open"
