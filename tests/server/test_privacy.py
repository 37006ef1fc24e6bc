"""Nothing of a private repository shows without the operator's token."""

import re

import pytest

from bot.store.columns import now
from bot.store.tables import ChangeRow, RegressionRow, SweepRow
from testkit import samples
from tests.server.local_bot import TOKEN as RUNNERS_TOKEN
from tests.server.local_bot import on_sqlite
from workers.errors import UnusableInputError
from workers.schema.observation import Observation
from workers.schema.protocol import Presence
from workers.schema.reasons import Reason
from workers.schema.triage import Findings

TOKEN = "the operator's tökén"
SECRET = "Acme/hushed"
VIEWS = ["issues", "heatmap", "regressions", "sweeps", "runners", "record"]
QUERIES = ["issues?q=launch", f"issues?repository={SECRET}", f"heatmap?q={SECRET}%231", f"issues/{SECRET}/1"]
PATHS = [
    path
    for each in [*VIEWS, *QUERIES]
    for path in (f"/api/{each}", re.sub(r"^/issues(?!/)", "/", f"/{each}"))
]


def everything(bot, **options):
    answers = {path: bot.http.get(path, **options) for path in PATHS}
    return {path: (answer.status_code, answer.text) for path, answer in answers.items()}


def fill(bot, github):
    """A verdict, a running job, a waiting one, and what a sweep found."""
    bot.triaged(title="launch 1", repository=SECRET)
    for number in (2, 3):
        bot.queued(title=f"launch {number}", repository=SECRET)
    assert bot.claim()
    with bot.database.begin() as session:
        place = {"sweep_id": 1, "package": "torch", "version": "2.6.0"}
        session.add(ChangeRow(id=1, kind="fixed", issue_id=1, summary="fixed in 2.6.0", **place))
        session.add(ChangeRow(id=2, kind="regression", summary="launch fails", **place))
        session.flush()
        session.add(RegressionRow(change_id=2, repository=SECRET, regression={}))


@pytest.fixture
def bot(make_bot):
    bot = make_bot(OPERATOR_TOKEN=TOKEN)
    with bot.database.begin() as session:
        session.add(SweepRow(running=None, nightly=True, matrix={}, deadline=now(), finished_at=now()))
    return bot


def test_no_answer_changes_by_a_byte_for_a_private_repositorys_work(bot, github):
    before = everything(bot)
    github.private.add(SECRET)
    fill(bot, github)
    assert everything(bot) == before

    assert bot.http.post("/sign-in", data={"token": f" {TOKEN}\n"}).status_code == 303
    seen = everything(bot)
    assert [path for path in seen if seen[path] == before[path]] == []
    assert all("launch" in seen[f"/api/{each}"][1] for each in ["issues", "heatmap", "sweeps", "runners"])
    bot.http.post("/sign-out")
    assert everything(bot) == before


@on_sqlite
@pytest.mark.parametrize("action", ["privatized", "deleted"])
def test_a_repository_that_was_public_leaves_no_trace(bot, github, action):
    before = everything(bot)
    fill(bot, github)
    assert "launch 1" in bot.http.get("/").text
    if action == "privatized":
        github.tell_of_repository("publicized", SECRET)  # which arrives late
        github.private.add(SECRET)
    github.tell_of_repository(action, SECRET)
    github.outbox.reverse()
    bot.listen()
    assert everything(bot) == before


@on_sqlite
def test_an_owner_who_is_no_longer_served_is_not_shown(bot, make_bot):
    bot.triaged()
    assert make_bot(OWNERS="someone").http.get("/api/issues").json["issues"] == []


@on_sqlite
def test_only_the_token_opens_and_a_new_one_signs_everyone_out(make_bot, github):
    def status(bot, **options):
        return bot.http.get(f"/api/issues/{SECRET}/1", **options).status_code

    def bearing(token):
        return {"headers": {"Authorization": f"Bearer {token}"}}

    github.private.add(SECRET)
    bot = make_bot()
    bot.triaged(repository=SECRET)
    assert (status(bot, **bearing("")), bot.http.post("/sign-in", data={"token": ""}).status_code) == (
        401,
        401,
    )
    assert (bot.http.post("/sign-out").status_code, status(bot)) == (303, 404)

    token = "0123456789abcdef"
    bot = make_bot(OPERATOR_TOKEN=token)
    assert [status(bot, **bearing(each)) for each in (token, token[:-1], RUNNERS_TOKEN)] == [200, 401, 401]
    assert bot.http.post("/sign-in", data={"token": "é"}).status_code == 401
    assert (status(bot), status(bot, query_string={"token": token})) == (404, 404)
    for wanted, place in {
        "/record": "/record",
        "//a.example": "/",
        "/\\a.example": "/",
        "https://a": "/",
    }.items():
        answer = bot.http.post("/sign-in", query_string={"next": wanted}, data={"token": token})
        assert answer.location == place
    assert "HttpOnly" in answer.headers["Set-Cookie"]
    assert (status(bot), bot.http.get("/").headers["Cache-Control"]) == (200, "no-store")

    renewed = make_bot(OPERATOR_TOKEN=token.upper())
    renewed.http.set_cookie("compile_triage", bot.http.get_cookie("compile_triage").value)
    assert status(renewed) == 404
    with pytest.raises(UnusableInputError, match=r"OPERATOR_TOKEN: .* at least 16"):
        make_bot(OPERATOR_TOKEN="short")


@on_sqlite
def test_a_runners_name_and_its_installers_words_are_for_the_operator(bot, github):
    problem = "it could not be installed: https://user:hunter22@index.example"
    failed = samples.trial("2.5.1", "other").model_copy(
        update={
            "why": Reason("not-installed"),
            "observation": Observation(not_run="not-installed", problem=problem),
        }
    )
    github.open_issue()
    bot.work(lambda *_: Findings(status="needs-gpu", why=Reason("uses-gpu"), trials=[failed]))
    bot.client.show_presence(Presence(name="rack-7", device="cpu"))

    def shown():
        text = bot.http.get("/api/issues/Acme/models/1").text + bot.http.get("/api/runners").text
        return [each in text for each in ("could not be installed", "index.example", "rack-7", "hunter22")]

    assert shown() == [True, False, False, False]
    bot.http.post("/sign-in", data={"token": TOKEN})
    assert shown() == [True, True, True, False]
