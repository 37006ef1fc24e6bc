import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product

import pytest
import requests
from sqlalchemy import event, select

from bot.store.database import engine_of
from bot.store.tables import DeliveryRow
from bot.tasks.dispatch import BACKLOG, INGEST, TaskCall, in_background
from bot.web.app import MAX_BYTES
from testkit.samples import opened, signed
from tests.server.local_bot import on_sqlite


def test_a_signed_event_is_stored_whole(bot):
    delivery = signed(opened(title="'); DROP TABLE deliveries; -- é"), guid="one")
    assert bot.http.post("/webhook", **delivery).status_code == 202
    row = bot.row(DeliveryRow)
    with bot.database() as session:
        payload = session.scalar(select(DeliveryRow.payload))
    assert (row.guid, row.event, json.loads(payload)) == ("one", "issues", json.loads(delivery["data"]))
    assert bot.calls == [TaskCall(INGEST, row.id)]


def test_a_repeated_delivery_is_stored_once(bot):
    answers = [bot.http.post("/webhook", **signed(opened(), guid="one")) for _ in range(2)]
    assert [(each.status_code, each.json["status"]) for each in answers] == [
        (202, "stored"),
        (202, "repeated"),
    ]
    assert len(bot.rows(DeliveryRow)) == len(bot.calls) == 1


def test_a_burst_with_copies_is_stored_once_each(bot):
    def post(number):
        return requests.post(f"{bot.address}/webhook", **signed(opened(), guid=f"guid-{number // 2}")).json()

    with ThreadPoolExecutor(20) as senders:
        answers = [answer["status"] for answer in senders.map(post, range(40))]
    assert (answers.count("stored"), answers.count("repeated")) == (20, 20)
    assert sorted(call.row_id for call in bot.calls) == [row.id for row in bot.rows(DeliveryRow)]


@on_sqlite
def test_sqlites_lock_is_waited_for_but_not_for_good(bot, monkeypatch):
    engine = engine_of(bot.database)
    with closing(sqlite3.connect(engine.url.database, check_same_thread=False)) as locker:
        locker.execute("BEGIN IMMEDIATE")
        with monkeypatch.context() as patched:
            patched.setattr("bot.store.database.LOCK_SECONDS", 0)
            assert bot.http.post("/webhook", **signed(opened())).status_code == 503
        event.listen(engine, "handle_error", lambda _: locker.rollback(), once=True)
        assert bot.http.post("/webhook", **signed(opened())).status_code == 202
    assert len(bot.rows(DeliveryRow)) == 1


def test_a_bad_signature_stores_nothing(bot):
    anothers = signed(opened(), secret="other")["headers"]["X-Hub-Signature-256"]
    for signature in [None, "", "sha256=", "sha256=é", anothers]:
        delivery = signed(opened())
        delivery["headers"]["X-Hub-Signature-256"] = signature
        assert requests.post(f"{bot.address}/webhook", **delivery).status_code == 401
    assert bot.rows(DeliveryRow) == bot.calls == []


def test_a_signed_body_that_is_no_json_object_is_refused(bot):
    for body in [b"", b'{"action": ', b"[]", b"\xff\xfe\xfd", b"[" * 100_000]:
        answer = bot.http.post("/webhook", **signed(body))
        assert (answer.status_code, answer.json) == (400, {"error": "the body is not a JSON object"})
    assert bot.rows(DeliveryRow) == []


def test_a_missing_or_overlong_header_is_named(bot):
    for header, value in product(["X-GitHub-Delivery", "X-GitHub-Event"], ["", "x" * 101]):
        delivery = signed(opened())
        delivery["headers"][header] = value
        answer = bot.http.post("/webhook", **delivery)
        assert answer.status_code == 400
        assert header in answer.json["error"]


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("excess", "status", "stored"), [(0, 202, 1), (1, 413, 0)])
def test_the_body_is_capped(bot, chunked, excess, status, stored):
    delivery = signed(json.dumps(opened()).encode().ljust(MAX_BYTES + excess))
    if chunked:
        delivery["data"] = iter([delivery["data"]])
    assert requests.post(f"{bot.address}/webhook", **delivery).status_code == status
    assert len(bot.rows(DeliveryRow)) == stored


def test_sending_neither_waits_for_the_broker_nor_ends_with_its_failure():
    thawed, carried = threading.Event(), threading.Event()

    def broker(call):
        thawed.wait()
        if call.row_id == 0:
            raise ConnectionError
        carried.set()

    send = in_background(broker)
    for row_id in range(BACKLOG + 10):
        send(TaskCall(INGEST, row_id))
    thawed.set()
    assert carried.wait(60)
