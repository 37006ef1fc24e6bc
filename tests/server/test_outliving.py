"""A removal or a retraction is carried out whatever comes between: a pause, an erasure, a restore."""

import json
import time

import pytest

from bot.store.tables import IssueRow, OrphanRow
from bot.tasks.dispatch import CATCH_UP, CONFIRM, REREAD
from testkit.github_server import BAD_GATEWAY
from testkit.samples import BODY, ERROR, REPOSITORY, VERDICT, WORD, WORDY_BODY, WORDY_SCRIPT, fenced, signed
from tests.server.local_bot import on_sqlite


def ours(issue):
    return "".join([*issue.replies, *(each.body for each in issue.verdicts)])


def owed(operate):
    return [what for what in json.loads(operate("status", "--json"))["failures"] if "removal owed" in what]


@pytest.mark.parametrize(
    ("database", "trouble"),
    [
        ("postgresql", "edit_comment"),
        *(("sqlite", each) for each in ("get_issue", "a lost event", "a pause")),
    ],
    indirect=["database"],
)
def test_a_removal_outlives_an_erasure(bot, github, operate, trouble):
    issue = bot.triaged(WORDY_BODY)
    github.say(issue, "Same here.", "stranger")
    bot.listen()
    github.edit(issue, BODY)
    if trouble == "a lost event":
        github.outbox.clear()
    elif trouble == "a pause":
        operate("pause")
        bot.http.post("/webhook", **signed(github.outbox.pop().payload))
        bot.calls.clear()
    else:
        github.faults_before[trouble].append(BAD_GATEWAY)
        bot.listen()
    operate("erase", issue.source)
    assert WORD in issue.verdict and owed(operate) == [f"{issue.source}, removal owed"]
    bot.tick()
    assert WORD not in ours(issue) + bot.stored_text()
    assert (owed(operate), bot.rows(IssueRow)) == ([], [])


@pytest.mark.parametrize("where", ["answer", "run", "try", "typo"])
@on_sqlite
def test_a_comment_that_is_deleted_unheard_after_an_erasure_is_noticed(bot, github, operate, where):
    issue = github.open_issue(ERROR if where == "answer" else BODY)
    text = {"answer": fenced(WORDY_SCRIPT), "run": f"/triage run\n{fenced(WORDY_SCRIPT)}"}
    text |= {"try": f"/triage try dynamo.{WORD}=True", "typo": f"/triage {WORD}"}
    holder = github.say(issue, text[where], "reporter" if where == "answer" else "maintainer")
    other = github.say(issue, "Same here.", "stranger")
    bot.work()
    operate("erase", issue.source)
    github.unsay(issue, other)
    github.edit(issue, f"{issue.body}\nAny news?")
    bot.tick(REREAD)
    assert WORD in ours(issue) and VERDICT in issue.verdict
    github.unsay(issue, holder)
    github.outbox.clear()
    bot.tick(REREAD)
    assert WORD not in ours(issue)


@on_sqlite
def test_a_removal_that_github_refuses_shows_in_status_until_it_is_made(bot, github, operate):
    issue = bot.triaged(WORDY_BODY)
    github.faults_before["edit_comment"] += [BAD_GATEWAY, ({"message": "Nope"}, 400)]
    github.edit(issue, BODY)
    bot.listen()
    assert owed(operate)
    operate("erase", issue.source)
    bot.tick()
    assert "removal owed: GitHub answered 400" in operate("status")
    operate("retry")
    bot.tick()
    assert WORD not in ours(issue) and not owed(operate)


@on_sqlite
def test_a_removal_outlives_an_erasure_and_then_a_restore(bot, github, operate, restore, backup):
    bot.triaged()
    operate("backup", backup)
    issue = bot.triaged(WORDY_BODY)
    github.faults_before["edit_comment"].append(BAD_GATEWAY)
    github.edit(issue, BODY)
    bot.listen()
    operate("erase", issue.source)
    restore(backup).tick(CATCH_UP)
    assert WORD not in ours(issue)


@on_sqlite
def test_a_removal_reaches_a_comment_that_a_restore_has_forgotten(bot, github, operate, restore, backup):
    operate("backup", backup)
    issue = bot.triaged(WORDY_BODY)
    github.change(issue, "edited", title="Never mind")
    github.edit(issue, "Gone.")
    github.outbox.clear()
    restored = restore(backup)
    operate("pause")
    restored.tick(CATCH_UP)
    assert WORD not in ours(issue)


@on_sqlite
def test_an_erasure_can_be_repeated_before_a_restored_bot_has_fetched_the_issue(
    bot, github, operate, restore, backup, tmp_path
):
    github.set_clock(time.time() - 600)
    bot.triaged()
    operate("backup", backup)
    issue = bot.triaged(WORDY_BODY)
    operate("erase", issue.source)
    for journal in list(tmp_path.rglob("*.journal")):
        journal.unlink()
    restore(backup)
    operate("erase", issue.source)
    operate("erase", f"{REPOSITORY}#3")  # a typo, as there is no such issue yet
    restored = restore(backup, home="newer")
    operate("resume")
    restored.tick(CATCH_UP, CONFIRM, REREAD)
    restored.work()
    assert WORD not in restored.stored_text()
    github.set_clock(time.time() + 5)
    assert VERDICT in restored.triaged().verdict


def test_an_issue_that_is_erased_before_it_is_read_stays_erased(bot, github, operate):
    issue = github.open_issue(WORDY_BODY)
    bot.http.post("/webhook", **signed(github.outbox.pop().payload))
    operate("erase", issue.source)
    github.label(issue, "bug")
    bot.work()
    assert WORD not in bot.stored_text()


@on_sqlite
def test_a_removal_outlives_a_transfer(bot, github):
    github.configs["Acme/other"] = "unasked: nobody"
    issue = bot.triaged(WORDY_BODY)
    github.faults_before["edit_comment"].append(BAD_GATEWAY)
    github.edit(issue, BODY)
    bot.listen()
    moved = github.transfer(issue, "Acme/other")
    bot.listen()
    bot.tick()
    assert WORD not in ours(moved)


def test_a_pause_lets_removals_through_and_nothing_else(bot, github, operate):
    issue = bot.triaged(WORDY_BODY)
    typo = github.say(issue, f"/triage {WORD}")
    bot.listen()
    operate("pause")
    github.requests.clear()
    github.faults_before["edit_comment"].append(BAD_GATEWAY)
    github.edit(issue, BODY)
    github.unsay(issue, typo)
    github.say(issue, "/triage help")
    bot.triaged()
    bot.tick_later()
    assert WORD not in ours(issue) and set(github.writes) == {"edit_comment", "delete_comment"}
    github.requests.clear()
    bot.tick_later()
    assert github.requests == []
    operate("resume")
    bot.tick()
    assert VERDICT in issue.verdict and WORD not in ours(issue)


@pytest.mark.parametrize("order", ["erase, retract", "retract, erase", "erase, pause, retract"])
@on_sqlite
def test_a_retraction_of_an_erased_issue_takes_our_labels_and_stores_nothing(bot, github, operate, order):
    issue = github.open_issue(WORDY_BODY)
    github.label(issue, "compile")
    bot.work()
    assert "regression" in issue.labels
    github.faults_before["edit_comment"].append(BAD_GATEWAY)
    for step in order.split(", "):
        if step == "retract":
            asked = github.say(issue, "/triage retract")
        else:
            operate(step, *[issue.source] * (step == "erase"))
        bot.listen()
    if "pause" in order:
        bot.tick_later()
        assert "regression" in issue.labels
        operate("resume")
    for _ in range(2):
        bot.tick_later()
    assert (issue.labels, asked.reactions) == (["compile"], {"+1"}) and "**Retracted**" in issue.verdict
    assert WORD not in ours(issue) + bot.stored_text() and bot.rows(IssueRow) == []


@on_sqlite
def test_an_erased_issue_obeys_no_stranger_and_its_labels_are_ours_again_after_a_run(bot, github, operate):
    operate("erase", (issue := bot.triaged()).source)
    github.say(issue, "/triage retract", "stranger")
    bot.tick()
    assert VERDICT in issue.verdict and "regression" in issue.labels
    for command in ("run", "retract"):
        github.say(issue, f"/triage {command}")
        bot.work()
    assert issue.labels == []
    bot.let_pass(hours=2)
    bot.tick(REREAD)
    bot.tick(REREAD)
    assert bot.rows(OrphanRow) == []


@pytest.mark.parametrize(
    ("backed_up", "has_journal"),
    [
        ("before shadow mode", True),
        ("before the issue", True),
        ("in the queue", True),
        ("in the queue", False),
    ],
)
@on_sqlite
def test_a_shadow_verdict_that_a_restore_has_lost_is_made_again_in_private(
    bot, github, operate, restore, backup, tmp_path, backed_up, has_journal
):
    def reach(moment):
        if moment == backed_up:
            operate("backup", backup)

    github.set_clock(time.time() - 3600)
    bot.triaged(repository="Acme/other")
    reach("before shadow mode")
    github.configs[REPOSITORY] = "shadow: true"
    bot.triaged()
    reach("before the issue")
    issue = bot.queued(WORDY_BODY)
    github.say(issue, "/triage run")
    bot.listen()
    reach("in the queue")
    bot.work()
    github.configs[REPOSITORY] = "shadow: false"
    for journal in [] if has_journal else tmp_path.rglob("*.journal"):
        journal.unlink()

    restored = restore(backup)
    operate("resume")
    restored.tick(CATCH_UP, CONFIRM, REREAD)
    restored.work()
    assert issue.verdicts == [] and WORD not in restored.public_text()
    assert issue.source in json.loads(operate("status", "--json"))["shadow"]
    github.set_clock(time.time() + 5)
    assert VERDICT in restored.triaged().verdict
    github.say(issue, "/triage run")
    restored.work()
    assert VERDICT in issue.verdict
