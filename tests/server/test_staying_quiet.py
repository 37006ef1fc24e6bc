"""A mute, a retraction, an erasure and shadow mode each outlast what comes after them."""

import pytest

from bot.store.tables import JobRow
from bot.tasks.dispatch import CONFIRM, REREAD
from testkit.samples import BODY, REPOSITORY, VERDICT, WORD, WORDY_BODY
from tests.server.local_bot import on_sqlite

PAGE = f"/issues/{REPOSITORY}/1"


def bodies(issue):
    return "".join(comment.body for comment in issue.comments)


@pytest.mark.parametrize("verb", ["mute", "retract"])
@on_sqlite
def test_a_stop_moves_with_a_transferred_issue(bot, github, verb):
    issue = bot.triaged()
    github.say(issue, f"/triage {verb}")
    bot.work()
    moved = github.transfer(issue, "Acme/other")
    bot.work()
    github.say(moved, "/triage run", moved.author)
    bot.work()
    assert bot.rows(JobRow) == []
    github.say(moved, "/triage run")
    bot.work()
    assert VERDICT in moved.verdict


@pytest.mark.parametrize(("writer", "stands"), [("maintainer", False), ("stranger", True)])
@on_sqlite
def test_a_retraction_whose_event_is_lost_is_found_in_the_thread(bot, github, writer, stands):
    issue = bot.triaged()
    github.say(issue, "/triage retract", writer)
    github.outbox.clear()
    bot.tick(REREAD)
    assert (VERDICT in issue.verdict) == stands


def test_events_store_nothing_of_an_erased_issue(bot, github, operate):
    operate("erase", (issue := bot.triaged(WORDY_BODY)).source)
    github.label(issue, "bug")
    github.say(issue, "/triage help", "stranger")
    github.edit(issue, f"{WORDY_BODY}\nAny news?")
    bot.work()
    assert WORD not in bot.stored_text()
    assert WORD in issue.verdict
    github.edit(issue, BODY)
    bot.work()
    assert WORD not in bodies(issue) + bot.stored_text()


@on_sqlite
def test_a_mute_outlasts_an_erasure(bot, github, operate):
    issue = bot.triaged()
    github.say(issue, "/triage mute")
    bot.work()
    operate("erase", issue.source)
    github.say(issue, "/triage run", issue.author)
    bot.work()
    assert bot.rows(JobRow) == []


@pytest.mark.parametrize(
    ("writer", "command", "is_told"),
    [
        ("stranger", "help", False),
        ("stranger", "rnu", False),
        ("maintainer", "help", False),
        ("maintainer", "duplicates", False),
        ("maintainer", "mute", False),
        ("maintainer", "retract", False),
        ("maintainer", "run", True),
        ("reporter", "run", True),
    ],
)
@on_sqlite
def test_a_shadow_verdict_stays_private_until_a_run_is_asked_for(bot, github, writer, command, is_told):
    github.configs[REPOSITORY] = "shadow: true"
    issue = bot.triaged()
    github.configs[REPOSITORY] = "shadow: false"
    bot.let_pass(minutes=6)
    bot.tick(CONFIRM)
    github.say(issue, f"/triage {command}", writer)
    bot.work()
    assert (VERDICT in bodies(issue), VERDICT in bot.public_text()) == (is_told, is_told)


def test_a_page_is_closed_while_an_edit_waits_for_github(bot, github):
    issue = bot.triaged(WORDY_BODY)
    github.say(issue, "Same here.", "stranger")
    bot.listen()
    github.faults_before["get_issue"] += [({"message": "Bad credentials"}, 401)] * 2
    github.edit(issue, BODY)
    bot.listen()
    assert WORD not in bot.public_text()
    for _ in range(3):
        bot.tick_later()
    assert VERDICT in bot.http.get(PAGE).text
    assert WORD not in bot.public_text()


@on_sqlite
def test_the_words_of_a_deleted_try_go(bot, github):
    issue = bot.triaged()
    comment = github.say(issue, f"/triage try dynamo.{WORD}=True")
    bot.work()
    assert WORD in issue.verdict
    github.unsay(issue, comment)
    bot.work()
    assert WORD not in bodies(issue) + bot.public_text() + bot.stored_text()


@pytest.mark.parametrize("verb", ["mute", "retract"])
@on_sqlite
def test_a_stop_that_was_lifted_stays_lifted_after_a_transfer(bot, github, verb):
    issue = bot.triaged()
    for command in (verb, "run"):
        github.say(issue, f"/triage {command}")
        bot.work()
    moved = github.transfer(issue, "Acme/other")
    bot.work()
    assert VERDICT in moved.verdict


@pytest.mark.parametrize("order", [1, -1])
def test_an_erasure_moves_with_a_transferred_issue(bot, github, operate, order):
    operate("erase", (issue := bot.triaged(WORDY_BODY)).source)
    github.transfer(issue, "Acme/other")
    events, github.outbox = [*github.outbox][::order], type(github.outbox)()
    bot.receive(*events)
    bot.work()
    assert WORD not in bot.stored_text()


@on_sqlite
def test_a_comment_without_a_record_is_withdrawn_when_a_line_that_it_quotes_is_removed(bot, github):
    github.configs["Acme/other"] = "unasked: nobody"
    moved = github.transfer(bot.triaged(WORDY_BODY), "Acme/other")
    bot.work()
    assert WORD in moved.verdict
    github.edit(moved, BODY)
    bot.work()
    assert WORD not in bodies(moved)


@on_sqlite
def test_a_retraction_during_shadow_mode_is_carried_out_when_that_ends(bot, github):
    issue = bot.triaged()
    github.configs[REPOSITORY] = "shadow: true"
    github.say(issue, "/triage retract")
    bot.work()
    github.configs[REPOSITORY] = "shadow: false"
    bot.let_pass(minutes=6)
    bot.tick(CONFIRM)
    bot.tick()
    assert ("Retracted" in issue.verdict, issue.labels) == (True, [])


def test_a_shadow_verdict_made_during_a_pause_stays_private(bot, github, operate):
    github.configs[REPOSITORY] = "shadow: true"
    operate("pause")
    issue = bot.triaged()
    github.configs[REPOSITORY] = "shadow: false"
    bot.let_pass(minutes=6)
    bot.tick(CONFIRM)
    operate("resume")
    bot.tick()
    assert VERDICT not in bodies(issue) + bot.public_text()
