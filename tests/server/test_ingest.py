import pytest

from bot.store.tables import DeliveryRow, IssueRow, JobRow
from bot.store.work import take
from bot.tasks.sending import INGEST, Call
from tests.server.samples import ERROR, NUMBER, SCRIPT, opened, signed
from workers.broker import INVESTIGATE


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_compile_issue_is_queued_for_its_device(make_bot, github, device):
    bot = make_bot(device)
    bot.deliver(opened())
    job = bot.row(JobRow)
    assert job.job["snippet"].strip() == SCRIPT.strip()
    assert bot.calls == [Call(INVESTIGATE, job.id, f"runner-{device}")]
    assert github.requests == []


@pytest.mark.parametrize(
    ("event", "payload", "why"),
    [
        ("issues", opened(title="Typo in the README", body="'recieve'"), "not about torch.compile"),
        ("issues", opened(user={"login": "ci", "type": "Bot"}), "filed by a bot"),
        ("issues", opened(user={"login": "ci[bot]"}), "filed by a bot"),
        ("issues", opened(pull_request={}), "a pull request"),
        ("issues", opened("acme-fork/models"), "acme-fork is not among the owners served"),
        ("issues", {**opened(), "action": "closed"}, "not a new issue"),
        ("pull_request", opened(), "not a new issue"),
        ("ping", {"zen": "?"}, "not a new issue"),
    ],
)
def test_what_is_not_ours_gets_no_answer(bot, github, event, payload, why):
    bot.deliver(payload, event=event)
    bot.tick_later()
    delivery = bot.row(DeliveryRow)
    assert (delivery.state, delivery.note) == ("ignored", why)
    assert bot.rows(IssueRow) == bot.calls == github.requests == []


def test_without_owners_nobody_is_served(make_bot):
    bot = make_bot(OWNERS="")
    bot.deliver(opened())
    assert bot.row(DeliveryRow).state == "ignored"


@pytest.mark.parametrize(
    ("payload", "field"),
    [
        ({"action": "opened"}, "payload.issue"),
        (opened(number=2**40), "payload.issue.number"),
        (opened("acme/.."), "payload.repository.full_name"),
        ({**opened(), "installation": None}, "payload.installation"),
    ],
)
def test_a_malformed_event_is_kept_with_its_fault(bot, payload, field):
    bot.deliver(payload)
    delivery = bot.row(DeliveryRow)
    assert (delivery.state, delivery.due_at) == ("failed", None)
    assert delivery.note.startswith(f"{field}: ")


def test_an_issue_without_body_or_author_is_taken_up(bot, github):
    bot.deliver(opened(body=None, user=None))
    assert bot.row(IssueRow).state == "published"
    assert "compile" in github.labels[NUMBER]


def test_an_issue_without_a_script_is_answered_without_a_runner(bot, github):
    bot.deliver(opened(body=ERROR))
    assert bot.row(JobRow).findings["status"] == "needs-repro"
    assert len(github.bodies(NUMBER)) == 1
    assert bot.calls == []


def test_an_issue_is_taken_up_once(bot):
    bot.deliver(opened(), guid="one")
    bot.calls.append(Call(INGEST, 1))
    bot.deliver(opened(), guid="two")
    assert {row.guid: row.state for row in bot.rows(DeliveryRow)} == {"one": "taken-up", "two": "ignored"}
    assert len(bot.rows(JobRow)) == len(bot.calls) == 1


def test_a_delivery_whose_message_was_lost_is_recovered(bot):
    bot.http.post("/webhook", **signed(opened()))
    bot.calls.clear()
    bot.tick()
    assert bot.row(JobRow).state == "queued"


@pytest.mark.parametrize(("deaths", "state"), [(1, "taken-up"), (2, "failed")])
def test_a_delivery_that_kills_its_reader_is_tried_again_up_to_the_cap(make_bot, deaths, state):
    bot = make_bot(MAX_ATTEMPTS=2)
    bot.http.post("/webhook", **signed(opened()))
    for _ in range(deaths):
        bot.end_waits()
        with bot.database.begin() as session:
            take(session, DeliveryRow, 1, 600)
    bot.tick()
    assert bot.row(DeliveryRow).state == "pending"
    bot.tick_later()
    assert bot.row(DeliveryRow).state == state
