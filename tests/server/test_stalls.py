"""What would stop the work is mended or shown: a locked database, another version, a refusal that lasts."""

import json
from contextlib import contextmanager

import pytest
from flask import Flask, request

from bot.store.database import engine_of
from bot.store.tables import JobRow
from testkit import samples
from testkit.samples import VERDICT
from tests.server.local_bot import TOKEN, on_sqlite
from workers.daemon.loop import RunnerLoop
from workers.link import LinkSettings
from workers.schema.protocol import HEADER, our_version

WRITE_LOCKS = {"sqlite": "BEGIN IMMEDIATE", "postgresql": "LOCK TABLE deliveries IN EXCLUSIVE MODE"}


@pytest.fixture
def failures(operate):
    return lambda: json.loads(operate("status", "--json"))["failures"]


@contextmanager
def write_locked(database):
    with engine_of(database).connect() as connection:
        connection.exec_driver_sql(WRITE_LOCKS[connection.dialect.name])
        yield


def test_a_database_that_takes_no_writes_is_shown(bot, failures, monkeypatch):
    monkeypatch.setattr("bot.store.database.PROBE_SECONDS", 1)
    with write_locked(bot.database):
        health = bot.http.get("/healthz")
        assert (health.status_code, health.json["database"]) == (503, "down")
        assert "lock" in failures()["the database takes no writes"]
    assert (bot.http.get("/healthz").json["database"], failures()) == ("ok", {})


@pytest.mark.parametrize("version", [{}, {HEADER: "0.0.1+other"}], ids=["none", "another"])
def test_a_runner_of_another_version_gets_no_work_and_is_shown(bot, failures, version):
    issue = bot.queued()
    bot.tick()
    applicant = {"name": "old", "device": "cpu", "key": "key"}
    for route in ("presence", "claim", "rounds"):
        headers = {"Authorization": f"Bearer {TOKEN}", **version}
        answer = bot.http.post(f"/runner/{route}", json=applicant, headers=headers)
        assert (answer.status_code, our_version() in answer.json["error"]) == (426, True)
    assert (bot.row(JobRow).attempt, bot.http.get("/healthz").json["runners"]) == (0, "down")
    assert version.get(HEADER, "older") in failures()["runner old, refused"]
    bot.let_pass(minutes=2)
    bot.work()
    assert VERDICT in issue.verdict and failures() == {}


def test_a_runner_logs_that_the_bot_has_another_version(listen, configure, caplog):
    other_bot, asked = Flask(__name__), []

    @other_bot.post("/runner/<route>")
    def answer(route):
        asked.append((route, request.headers[HEADER]))
        return {}, 426, {HEADER: "0.0.1+other"}

    configure(BOT_URL=listen(other_bot), RUNNER_TOKEN=TOKEN)
    RunnerLoop(LinkSettings.load(), samples.investigate, samples.follow_up, lambda: None).take_jobs()
    assert asked == [("claim", our_version())]
    assert "the bot's is 0.0.1+other" in caplog.text


def test_findings_that_the_bot_refuses_are_recorded_as_such(make_bot, failures, monkeypatch):
    bot = make_bot(MAX_ATTEMPTS=1)
    monkeypatch.setattr("bot.web.request.MAX_BYTES", 500)
    bot.triaged()
    [reason] = failures().values()
    assert "refused with 413" in reason


@on_sqlite
@pytest.mark.parametrize(
    ("status", "message"),
    [
        (403, "Repository was archived so is read-only."),
        (403, "Resource not accessible by integration"),
        (410, "Issues are disabled for this repo"),
        (422, "Validation Failed"),
    ],
)
def test_a_permanent_refusal_is_given_up_at_once_and_can_be_retried(
    bot, github, operate, failures, status, message
):
    github.faults_before["create_comment"].append(({"message": message}, status))
    issue = bot.triaged()
    bot.tick_later()
    assert github.writes.count("create_comment") == 1
    assert message in failures()[f"{issue.source}, failed"]
    operate("retry")
    bot.tick()
    assert VERDICT in issue.verdict


@on_sqlite
@pytest.mark.parametrize(
    "answer",
    [
        ({"message": "Validation Failed", "errors": [{"message": "was submitted too quickly"}]}, 422),
        ("<html>The proxy says no</html>", 403),
    ],
    ids=["a limit", "a proxy"],
)
def test_what_only_looks_like_a_permanent_refusal_is_sat_out(bot, github, answer):
    github.faults_before["create_comment"].append(answer)
    issue = bot.triaged()
    github.exchanges.clear()  # GitHub's schema has neither answer
    bot.tick_later()
    assert VERDICT in issue.verdict
