"""From events, in any order, to jobs."""

import pytest

from bot.store.tables import DeliveryRow, IssueRow, JobRow, RepositoryRow
from bot.store.work import BATCH, acquire
from bot.tasks import catch_up
from bot.tasks.dispatch import CATCH_UP, INGEST, TaskCall, wake
from bot.tasks.recover import recover
from testkit.github_schema import check_event
from testkit.github_server import BAD_GATEWAY
from testkit.samples import BODY, ERROR, REPOSITORY, SCRIPT, VERDICT, fenced, opened, signed

CHANGED = BODY.replace("x + 1", "x + 2")


def test_a_compile_issue_becomes_a_job_and_wakes_a_runner(bot, github):
    bot.queued()
    assert bot.row(JobRow).job["snippet"].strip() == SCRIPT.strip()
    assert bot.calls == [wake("cpu")]
    assert github.writes == []


def test_what_is_not_ours_costs_no_request(bot, github):
    cases = [
        ("issues", opened(title="Typo in the README", body="'recieve'"), "not about torch.compile"),
        ("issues", opened(number=2, user={"login": "ci", "type": "Bot"}), "filed by a bot"),
        ("issues", opened(number=3, user={"login": "ci[bot]"}), "filed by a bot"),
        ("issues", opened(number=4, pull_request={}), "a pull request"),
        ("issues", {**opened(number=5), "action": "assigned"}, "nothing new to triage"),
        ("issues", opened("acme-fork/models"), "acme-fork is not among the owners served"),
        ("pull_request", opened(), "not an event that we use"),
        ("ping", {"zen": "?"}, "not an event that we use"),
    ]
    for event, payload, _ in cases:
        bot.deliver(payload, event)
    bot.tick_later()
    assert [(row.state, row.note) for row in bot.rows(DeliveryRow)] == [("ignored", why) for *_, why in cases]
    assert bot.rows(JobRow) == bot.calls == github.requests == []


def test_without_owners_nobody_is_served(make_bot):
    bot = make_bot(OWNERS="")
    bot.queued()
    assert (bot.row(DeliveryRow).state, bot.rows(IssueRow)) == ("ignored", [])


def test_a_malformed_event_is_kept_with_its_fault(bot):
    cases = {
        "payload.issue": {**opened(), "issue": None},
        "payload.issue.number": opened(number=2**40),
        "payload.repository.full_name": opened("acme/.."),
        "payload.installation": {**opened(), "installation": None},
    }
    for payload in cases.values():
        bot.deliver(payload)
    found = [(row.state, row.due_at, row.note.partition(":")[0]) for row in bot.rows(DeliveryRow)]
    assert found == [("failed", None, field) for field in cases]


def test_an_issue_without_body_or_author_is_taken_up(bot):
    assert "compile" in bot.triaged(None, "torch.compile \0 raises an error", author=None).labels


def test_an_edit_that_overtakes_the_opening_counts(bot, github):
    issue = github.open_issue()
    github.edit(issue, CHANGED)
    github.outbox.reverse()
    bot.work()
    assert "x + 2" in issue.verdict
    assert len(bot.rows(JobRow)) == 1


def test_a_late_edit_does_not_undo_a_later_one(bot, github):
    issue = bot.queued()
    github.edit(issue, ERROR)
    github.edit(issue, CHANGED)
    github.outbox.reverse()
    bot.work()
    assert "x + 2" in issue.verdict
    assert [job.state for job in bot.rows(JobRow)] == ["cancelled", "done"]


@pytest.mark.parametrize(
    ("action", "values"), [("closed", {"state": "closed"}), ("deleted", {"deleted": True})]
)
def test_an_issue_that_ends_before_we_hear_of_it_is_left(bot, github, action, values):
    github.change(github.open_issue(), action, **values)
    github.outbox.reverse()
    bot.work()
    assert bot.rows(JobRow) == github.requests == []


def test_an_event_that_is_overtaken_while_it_is_read_is_read_again(bot, github):
    issue = github.open_issue()
    github.hooks["get_file"] = lambda: (github.edit(issue, CHANGED), bot.listen())
    bot.work()
    assert "x + 2" in issue.verdict


@pytest.mark.parametrize("by_edit", [True, False])
def test_the_authors_answer_starts_triage_again_and_the_asking_label_goes(bot, github, by_edit):
    issue = bot.triaged(ERROR)
    assert "needs repro" in issue.labels
    if by_edit:
        github.edit(issue, BODY)
    else:
        github.say(issue, f"Here it is:\n{fenced(SCRIPT)}", "reporter")
    bot.listen()
    assert issue.labels == ["compile"]
    assert "under way" in issue.verdict
    bot.work()
    assert VERDICT in issue.verdict
    assert "under way" not in issue.verdict


def test_a_version_that_we_asked_for_takes_its_label_away(bot, github):
    issue = bot.triaged(ERROR.replace("PyTorch version: 2.5.1", ""))
    assert "needs versions" in issue.labels
    github.say(issue, "PyTorch version: 2.5.1", "reporter")
    bot.work()
    assert sorted(issue.labels) == ["compile", "needs repro"]


def test_talk_starts_nothing(bot, github):
    asked, answered = bot.triaged(ERROR), bot.triaged()
    writes = len(github.writes)
    github.say(asked, "Thanks, I will look.", "reporter")
    bot.listen()
    github.say(asked, fenced(SCRIPT), "passer-by")
    github.edit(answered, f"{BODY}\nThanks!")
    bot.work()
    assert (len(bot.rows(JobRow)), len(github.writes)) == (2, writes)


def test_an_issue_that_is_edited_into_our_subject_is_taken_up(bot, github):
    issue = bot.triaged("To follow.", "An error")
    github.edit(issue, BODY)
    bot.work()
    assert VERDICT in issue.verdict


def test_the_record_follows_the_issue_and_its_repository(bot, github):
    issue = bot.triaged()
    assert not bot.row(RepositoryRow).private
    github.change(issue, "closed", state="closed", title="Mended")
    github.private.add(REPOSITORY)
    github.tell_of_repository("privatized", REPOSITORY)
    github.outbox.reverse()
    bot.listen()
    row = bot.row(IssueRow)
    assert (row.is_open, row.title, row.repository.private) == (False, "Mended", True)
    github.private.clear()
    github.tell_of_repository("publicized", REPOSITORY)
    bot.listen()
    assert not bot.row(RepositoryRow).private


@pytest.mark.parametrize(("deaths", "state"), [(1, "done"), (2, "failed")])
def test_a_delivery_that_kills_its_reader_is_tried_again_up_to_the_cap(make_bot, deaths, state):
    bot = make_bot(MAX_ATTEMPTS=2)
    bot.http.post("/webhook", **signed(opened()))
    for _ in range(deaths):
        bot.end_waits()
        with bot.database.begin() as session:
            acquire(session, DeliveryRow, 1, 600)
    bot.tick()
    assert bot.row(DeliveryRow).state == "pending"
    bot.tick_later()
    assert bot.row(DeliveryRow).state == state


def test_a_long_queue_is_not_filled_with_copies(bot):
    bot.http.post("/webhook", **signed(opened()))
    [call] = bot.calls
    bot.calls += [TaskCall(INGEST, 2)] * BATCH
    recover(bot.context)
    assert bot.calls.count(call) == 1
    bot.calls.clear()
    bot.let_pass(minutes=1)
    recover(bot.context)
    assert bot.calls == [call]


def test_missed_deliveries_are_fetched_once_however_many(bot, github, monkeypatch):
    monkeypatch.setattr(catch_up, "MOST_AT_ONCE", 2)
    bot.queued()
    for _ in range(5):
        github.open_issue()
    github.outbox.clear()
    github.faults_before["get_delivery"].append(BAD_GATEWAY)
    for _ in range(3):
        bot.tick(CATCH_UP)
    assert len(bot.rows(JobRow)) == 6
    assert github.requests.count("get_delivery") == 5 + 1


def test_the_local_githubs_webhooks_agree_with_the_schema(github):
    issue = github.open_issue()
    github.edit(issue, CHANGED)
    github.reword(issue, comment := github.say(issue, "one"), "two")
    github.unsay(issue, comment)
    github.label(issue, "bug")
    github.unlabel(issue, "bug")
    github.change(issue, "locked", locked=True)
    github.change(issue, "unlocked", locked=False)
    github.change(issue, "closed", state="closed")
    github.change(github.transfer(issue, "Acme/other"), "deleted", deleted=True)
    github.rename(REPOSITORY, "Acme/renamed")
    for event in github.log:
        check_event(event)
