"""`status`, `/healthz`, `/runners` and the issue's page give one account of why work waits."""

import html
import json

import pytest
from sqlalchemy import update

from bot.store.pull_requests import PullCheckLeases
from bot.store.tables import JobRow
from bot.tasks.dispatch import CONFIRM
from bot.web.dashboard.views import runners
from testkit import samples
from testkit.github_server import BAD_GATEWAY
from tests.server.browser import texts
from tests.server.local_bot import TOKEN as RUNNERS_TOKEN
from tests.server.local_bot import on_sqlite
from tests.server.test_operating import metrics
from tests.server.test_sweep import triaged
from tests.sweep.releases import Index
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.protocol import HEADER, AttemptFailure, Presence

TOKEN = "the-operators-token"
OPERATOR = {"headers": {"Authorization": f"Bearer {TOKEN}"}}


@pytest.fixture
def bot(make_bot):
    bot = make_bot(OPERATOR_TOKEN=TOKEN, AUTHOR_QUOTA=1, REPOSITORY_QUOTA=2, MAX_ATTEMPTS=2)
    bot.tick()
    return bot


@pytest.fixture
def waits(bot, operate):
    """Gives each wait of the issue, once all four places have been seen to agree on it."""

    def of(issue):
        status = json.loads(operate("status", "--json"))
        for path in ("/healthz", "/api/runners"):
            answer = bot.http.get(path, **OPERATOR).json
            assert (answer["waits"], answer["waiting"]) == (status["waits"], status["waiting"]), path
        page = f"/issues/{issue.source.replace('#', '/')}"
        own = bot.http.get(f"/api{page}", **OPERATOR).json["waits"]
        assert own == [
            wait
            for wait in status["waits"]
            if wait["number"] == issue.number or wait["work"] == "pull-request-check"
        ]
        pages = [html.unescape(bot.http.get(path, **OPERATOR).text) for path in ("/runners", page)]
        assert all(wait["reason"] in text for wait in own for text in [*pages, operate("status")])
        return [(wait["work"], wait["why"], wait["device"]) for wait in own]

    return of


def show_up(bot, device):
    bot.client.show_presence(Presence(name=device, device=device))


def show_up_outdated(bot, device):
    headers = {"Authorization": f"Bearer {RUNNERS_TOKEN}", HEADER: "0.0.1"}
    answer = bot.http.post("/runner/presence", json={"name": device, "device": device}, headers=headers)
    assert answer.status_code == 426


def breaking(*arguments):
    raise InfrastructureError("/home/runner is full")


@on_sqlite
def test_a_job_waits_for_a_runner_of_its_device_and_of_the_bots_version(bot, waits):
    issue = bot.queued()
    show_up(bot, "cuda")
    assert waits(issue) == [("job", "no-runner", "cpu")]
    show_up_outdated(bot, "cpu")
    assert waits(issue) == [("job", "runner-version", "cpu")]
    health = bot.http.get("/healthz").json
    assert (health["runners"], health["stuck_on"]) == ("down", ["runner-version"])
    show_up(bot, "cpu")
    assert (waits(issue), bot.http.get("/healthz").json["status"]) == ([("job", "turn", "cpu")], "ok")
    assert bot.claim() and waits(issue) == []


@on_sqlite
def test_a_cpu_runner_stands_in_for_a_cuda_job_but_not_for_its_follow_up(bot, github, waits):
    issue = bot.queued()
    github.say(issue, "/triage device cuda")
    bot.listen()
    show_up(bot, "cpu")
    assert waits(issue) == [("job", "turn", "cpu")]
    bot.work(device="cuda")
    github.say(issue, "/triage minimise")
    bot.listen()
    assert waits(issue) == [("follow-up", "no-runner", "cuda")]
    health = bot.http.get("/healthz").json
    assert (health["runners"], health["queued_jobs"]) == ("down", {"cuda": 1})


@on_sqlite
def test_a_job_waits_for_its_authors_quota_or_its_repositorys(bot, waits):
    show_up(bot, "cpu")
    bot.triaged(author="ada")
    second = bot.triaged(author="ada")
    assert waits(second) == [("job", "author-quota", "cpu")]
    bot.triaged(author="bob")
    assert waits(bot.triaged(author="cleo")) == [("job", "repository-quota", "cpu")]


@on_sqlite
def test_every_job_over_quota_is_counted_where_only_the_first_are_listed(browser, bot, monkeypatch):
    monkeypatch.setattr(runners, "MOST_JOBS", 2)
    show_up(bot, "cpu")
    for _ in range(4):
        bot.triaged()
    browser.get(f"{bot.address}/runners")
    assert texts(browser, ".total")[0].startswith("3 jobs held back by the author's daily quota")
    listed = texts(browser, "#queued .wait")
    browser.get(f"{bot.address}/issues/Acme/models/4")
    assert listed == 2 * texts(browser, ".wait") and "quota" in listed[0]


def test_an_invalid_configuration_holds_back_a_job_and_a_comment(bot, github, waits):
    answered = bot.queued(author="ada")
    github.configs[samples.REPOSITORY] = "shadwo: true"
    bot.work()
    new = bot.queued(author="bob")
    assert waits(answered) == [("comment", "invalid-config", None)]
    assert waits(new) == [("job", "invalid-config", None)]
    assert "shadwo" in bot.http.get("/issues/Acme/models/2", **OPERATOR).text
    health = bot.http.get("/healthz").json
    assert (health["stuck_on"], health["waits"]) == (["invalid-config"], [])


def test_a_follow_up_is_tried_again_and_then_given_up(bot, github, waits, operate):
    show_up(bot, "cpu")
    issue = bot.triaged()
    github.say(issue, "/triage minimise")
    bot.work(follow=breaking)
    assert waits(issue) == [("follow-up", "retry", "cpu")]
    bot.end_waits()
    bot.work(follow=breaking)
    assert waits(issue) == [("follow-up", "given-up", None)]
    assert "/home/runner" in bot.http.get("/issues/Acme/models/1", **OPERATOR).text
    assert "/home/runner" not in bot.public_text() + bot.http.get("/healthz").text
    operate("retry")
    bot.tick()
    assert waits(issue) == [("follow-up", "turn", "cpu")]


@on_sqlite
def test_a_pull_requests_check_waits_for_a_runner(bot, github, waits):
    [issue] = triaged(bot, Index("2.4.1+ 2.5.1x"))
    github.say(github.open_issue(is_pull_request=True), "/triage check")
    bot.listen()
    assert waits(issue) == [("pull-request-check", "no-runner", "cpu")]
    show_up(bot, "cuda")
    assert bot.http.get("/healthz").json["runners"] == "down"
    show_up(bot, "cpu")
    assert waits(issue) == [("pull-request-check", "turn", "cpu")]
    assert "The check of pull request Acme/models#2" in bot.http.get("/runners").text


@on_sqlite
def test_a_comment_waits_for_github_for_a_pause_and_for_control(bot, github, waits, operate):
    github.faults_before["create_comment"].append(BAD_GATEWAY)
    issue = bot.triaged()
    assert waits(issue) == [("comment", "github-errors", None)]
    operate("pause")
    assert waits(issue) == [("comment", "paused", None)]
    operate("resume")
    bot.let_pass(minutes=5)
    assert waits(issue) == [("comment", "control-down", None)]
    bot.tick()
    bot.tick_later()
    assert waits(issue) == []


@on_sqlite
def test_a_comment_waits_for_the_pace_only_while_a_limit_holds(bot, github, waits):
    github.faults_before["create_comment"].append(BAD_GATEWAY)
    issue = bot.triaged(author="ada")
    bot.tick_later()
    assert issue.verdicts and waits(issue) == []
    github.faults_before["create_comment"].append(({"message": "Slow down"}, 429, {"Retry-After": "60"}))
    assert waits(bot.triaged(author="bob")) == [("comment", "pace", None)]


def listed(bot):
    return [(each["number"], each["work"], each["why"]) for each in bot.http.get("/healthz").json["waits"]]


def test_a_pull_requests_comment_waits_and_its_check_is_retried(bot, github, waits, operate):
    [issue] = triaged(bot, Index("2.4.1+ 2.5.1x"))
    operate("pause")
    github.say(pull := github.open_issue(is_pull_request=True), "/triage check")
    bot.listen()
    assert (2, "comment", "paused") in listed(bot)
    assert waits(issue) == [("pull-request-check", "no-runner", "cpu")]
    operate("resume")
    github.faults_before["create_comment"] += [BAD_GATEWAY, ({"message": "Nope"}, 400)]
    bot.tick()
    assert (2, "comment", "github-errors") in listed(bot)
    for _ in range(2):
        held = bot.client.claim_round(Presence(name="cpu", device="cpu"))
        with bot.database.begin() as session:
            leases = PullCheckLeases(session, bot.context.settings)
            leases.fail(*leases.held(claim_key=held.key), AttemptFailure(reason="no room", retry=True))
    bot.tick_later()
    assert listed(bot) == [(2, "pull-request-check", "given-up"), (2, "comment", "given-up")]
    operate("retry")
    bot.tick()
    show_up(bot, "cpu")
    assert listed(bot) == [(2, "pull-request-check", "turn")] and pull.replies


@pytest.mark.parametrize(
    ("database", "how"), [("sqlite", "mute"), ("postgresql", "close")], indirect=["database"]
)
def test_a_job_that_was_given_up_is_no_failure_once_nobody_wants_it(bot, github, operate, how):
    def impossible(*arguments):
        raise UnusableInputError("there is no such release")

    issue = github.open_issue()
    bot.work(impossible)
    assert bot.http.get("/healthz").json["stuck_on"] == ["given-up"]
    if how == "mute":
        github.say(issue, "/triage mute")
    else:
        github.change(issue, "closed", state="closed")
    bot.listen()
    assert bot.http.get("/healthz").json["stuck_on"] == []
    assert json.loads(operate("status", "--json"))["failures"] == {}


def test_without_a_token_nothing_private_is_counted(bot, github):
    def figures(**request):
        ours = {key: count for key, count in metrics(bot, **request).items() if "process" not in key[0]}
        health = bot.http.get("/healthz", **request).json
        return ours, [health[key] for key in ("queued_jobs", "longest_wait_seconds", "waiting", "waits")]

    show_up(bot, "cpu")
    bot.triaged(author="ada")
    github.private.add("Acme/secret")
    github.configs["Acme/kernels"] = "shadow: true"
    bot.tick(CONFIRM)
    before = figures()
    assert before[0]["verdicts", "reproduced"] == before[0]["issues", "published"] == 1
    for repository in ("Acme/secret", "Acme/kernels"):
        bot.triaged(author=repository[5:], repository=repository)
        bot.queued(author="ada", repository=repository)
    with bot.database.begin() as session:
        session.execute(update(JobRow).filter_by(id=5).values(state="failed"))
    assert figures() == before
    whole, _ = figures(**OPERATOR)
    assert [whole[key] for key in [("verdicts", "reproduced"), ("queued_jobs", "cpu"), ("failures",)]] == [
        3,
        1,
        1,
    ]
    assert bot.http.get("/metrics", headers={"Authorization": "Bearer wrong"}).status_code == 401
