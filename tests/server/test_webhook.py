import json
import threading

import pytest
import requests
from sqlalchemy import text

from bot.store.tables import DeliveryRow
from bot.tasks.sending import BACKLOG, INGEST, Call, in_background
from bot.web.webhook import MAX_BYTES
from tests.server.samples import opened, signed


def test_a_signed_event_is_stored_as_it_came(bot):
    delivery = signed(opened(title="'); DROP TABLE deliveries; -- \0 é"), guid="one")
    assert bot.http.post("/webhook", **delivery).status_code == 202
    row = bot.row(DeliveryRow)
    assert (row.guid, row.event, row.payload) == ("one", "issues", delivery["data"])
    assert bot.calls == [Call(INGEST, row.id)]


def test_a_repeated_delivery_is_stored_once(bot):
    answers = [bot.http.post("/webhook", **signed(opened(), guid="one")) for _ in range(2)]
    assert [(each.status_code, each.json["status"]) for each in answers] == [
        (202, "stored"),
        (202, "repeated"),
    ]
    assert len(bot.rows(DeliveryRow)) == len(bot.calls) == 1


@pytest.mark.parametrize(
    "signature",
    [None, "", "sha256=", "sha256=é", signed(opened(), secret="other")["headers"]["X-Hub-Signature-256"]],
)
def test_a_bad_signature_stores_nothing(bot, signature):
    delivery = signed(opened())
    delivery["headers"]["X-Hub-Signature-256"] = signature
    assert requests.post(f"{bot.address}/webhook", **delivery).status_code == 401
    assert bot.rows(DeliveryRow) == bot.calls == []


@pytest.mark.parametrize("body", [b"", b'{"action": ', b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=range(5))
def test_a_signed_body_that_is_no_json_object_is_refused(bot, body):
    answer = bot.http.post("/webhook", **signed(body))
    assert (answer.status_code, answer.json) == (400, {"error": "the body is not a JSON object"})
    assert bot.rows(DeliveryRow) == []


@pytest.mark.parametrize("header", ["X-GitHub-Delivery", "X-GitHub-Event"])
@pytest.mark.parametrize("value", ["", "x" * 101])
def test_a_missing_or_overlong_header_is_named(bot, header, value):
    delivery = signed(opened())
    delivery["headers"][header] = value
    answer = bot.http.post("/webhook", **delivery)
    assert answer.status_code == 400
    assert header in answer.json["error"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("excess", "status", "stored"), [(0, 202, 1), (1, 413, 0), (100, 413, 0)])
def test_the_body_is_capped(bot, chunked, excess, status, stored):
    delivery = signed(json.dumps(opened()).encode().ljust(MAX_BYTES + excess))
    if chunked:
        delivery["data"] = iter([delivery["data"]])
    assert requests.post(f"{bot.address}/webhook", **delivery).status_code == status
    assert len(bot.rows(DeliveryRow)) == stored


def test_a_broken_database_is_admitted(bot):
    assert bot.http.get("/healthz").json == {"status": "ok"}
    with bot.database.begin() as session:
        session.execute(text("ALTER TABLE deliveries RENAME TO elsewhere"))
    assert bot.http.get("/healthz").status_code == 503
    assert bot.http.post("/webhook", **signed(opened())).status_code == 503


def test_sending_neither_waits_for_the_broker_nor_ends_with_its_failure():
    thawed, carried = threading.Event(), threading.Event()

    def broker(call):
        thawed.wait()
        if call.row_id == 0:
            raise ConnectionError
        carried.set()

    send = in_background(broker)
    for row_id in range(BACKLOG + 10):
        send(Call(INGEST, row_id))
    thawed.set()
    assert carried.wait(60)
