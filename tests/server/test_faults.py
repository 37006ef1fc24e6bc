"""Faults against real processes. The tests of each database share one deployment, which each leaves well."""

import re
import signal
import sqlite3
import threading
from contextlib import contextmanager

import psutil
import pytest
import redis
import requests
from sqlalchemy import select, update

from bot.store.columns import now
from bot.store.database import begin_write, engine_of
from bot.store.deliveries import stored_guids
from bot.store.issues import find_issue
from bot.store.overview import failures
from bot.store.tables import IssueRow, JobRow
from bot.web.app import MAX_BYTES
from testkit.deployment import RUNNERS, Deployment
from testkit.fake_runner import KILLS, STALLS, body_that
from testkit.github_schema import check_exchange
from testkit.github_server import BAD_GATEWAY, limit
from testkit.github_world import Post
from testkit.processes import read_proc, wait_until
from testkit.samples import BODY, SECRET, VERDICT, signed

QUICK = {
    "LEASE_SECONDS": 6,  # a live runner must never lose its lease, however busy the machine is
    "RETRY_SECONDS": 0.1,
    "MAX_ATTEMPTS": 3,
    "AUTHOR_QUOTA": 999,
    "WRITES_PER_MINUTE": 999,
}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def deployed(request, tmp_path_factory, postgres):
    url = postgres.new_database() if request.param == "postgresql" else None
    with Deployment(tmp_path_factory.mktemp("deployment"), url, **QUICK) as deployment:
        yield deployment


@pytest.fixture
def github(deployed):
    deployed.wait_until_well()
    logged = len(deployed.processes.log())
    yield deployed.github
    print(deployed.processes.log()[logged:])  # pytest shows it when the test failed
    while deployed.github.exchanges:
        check_exchange(deployed.github.exchanges.pop())


def end_leases_of_dead_runners(deployed):
    """Make due the jobs whose runners have died, which saves waiting for their leases to run out."""
    with deployed.database() as session:
        running = session.scalars(select(JobRow).filter_by(state="running")).all()
    alive = {str(process.pid) for process in deployed.running.values() if process.poll() is None}
    for job in running:
        if job.runner.rpartition(":")[2] not in alive and job.due_at > now():
            same_attempt = update(JobRow).filter_by(id=job.id, attempt=job.attempt, state="running")
            with deployed.database.begin() as session:
                session.execute(same_attempt.values(due_at=now()))


def settle(deployed, until=lambda: True):
    """Wait until the bot is idle and has every delivery, even those that it must fetch from GitHub's log."""

    def is_done():
        end_leases_of_dead_runners(deployed)
        missed = {event.guid for event in deployed.github.sent_events() if not event.arrived}
        with deployed.database() as session:
            return missed <= set(stored_guids(session, list(missed))) and until()

    deployed.settle(is_done)


def open_and_deliver(deployed):
    """Open an issue, and return it with whether its webhook arrived."""
    with deployed.github.lock:  # or the last event could be the echo of a write by the bot
        issue, event = deployed.github.open_issue(), deployed.github.log[-1]
    deployed.deliver()
    return issue, event.arrived


@contextmanager
def control_frozen(deployed):
    """Stop the control worker meanwhile, at a moment when it doesn't hold SQLite's one write lock."""
    control = psutil.Process(deployed.running["control"].pid)
    with deployed.database() as session:
        begin_write(session, 60)
        control.suspend()
        wait_until(lambda: control.status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        control.resume()


def assert_answered_once(deployed, issue):
    settle(deployed, lambda: issue.labels)
    assert VERDICT in issue.verdict.splitlines()[0]
    assert issue.replies == []


def record(deployed, issue):
    with deployed.database() as session:
        row = find_issue(session, issue.repository, issue.number)
        return row, session.scalars(select(JobRow).filter_by(issue_id=row.id)).all()


def stalled_issue(deployed):
    """An issue in mid-job, and the name of the runner that has it."""
    logged = len(deployed.processes.log())
    issue = deployed.github.open_issue(body_that(STALLS))
    deployed.deliver()
    pid = int(wait_until(lambda: re.search(r"(\d+) stalled", deployed.processes.log()[logged:]))[1])
    return issue, next(name for name in RUNNERS if deployed.running[name].pid == pid)


def test_deliveries_sent_twice_and_out_of_order(deployed, github):
    issue = github.open_issue()
    github.edit(issue, BODY.replace("x + 1", "x + 2"))
    github.outbox.reverse()
    github.outbox.extend(list(github.outbox))
    assert_answered_once(deployed, issue)
    assert "x + 2" in issue.verdict
    assert len(record(deployed, issue)[1]) == 1


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM], ids=lambda each: each.name)
def test_a_runner_ended_in_mid_job(deployed, github, ending):
    issue, runner = stalled_issue(deployed)
    logged, process = len(deployed.processes.log()), deployed.running[runner]
    process.send_signal(ending)
    assert_answered_once(deployed, issue)
    assert "begins with 1 known trials" in deployed.processes.log()[logged:]
    if ending == signal.SIGTERM:
        assert process.wait(60) == 0
        assert record(deployed, issue)[1][0].failures == 0


def test_web_killed_in_mid_job_and_deliveries_missed_meanwhile(deployed, github):
    first, runner = stalled_issue(deployed)
    deployed.kill("web")
    missed, arrived = open_and_deliver(deployed)
    assert not arrived
    deployed.kill(runner)
    assert_answered_once(deployed, first)
    assert_answered_once(deployed, missed)


def test_control_killed_as_github_takes_its_comment(deployed, github):
    control = deployed.running["control"]
    github.hooks["create_comment"] = lambda: deployed.kill("control")
    issue, _ = open_and_deliver(deployed)
    assert wait_until(control.poll) == -signal.SIGKILL
    with deployed.database.begin() as session:  # end the dead task's lease, which saves waiting for it
        session.execute(update(IssueRow).filter_by(state="publishing").values(due_at=now()))
    assert_answered_once(deployed, issue)


def test_redis_killed_and_emptied(deployed, github):
    broker = redis.Redis.from_url(deployed.broker_url)
    with control_frozen(deployed):
        queued, _ = open_and_deliver(deployed)
        wait_until(lambda: broker.llen("control"))
        deployed.kill("redis")
    unsent, arrived = open_and_deliver(deployed)
    health = deployed.health()
    assert (arrived, health.status_code, health.json()["broker"]) == (True, 503, "down")
    assert_answered_once(deployed, queued)
    assert_answered_once(deployed, unsent)


def test_redis_killed_under_a_control_task_and_down_until_after_it(deployed, github):
    logged = len(deployed.processes.log())
    github.hooks["create_comment"] = lambda: deployed.kill("redis")
    first = github.open_issue()
    deployed.deliver()
    wait_until(
        lambda: not github.hooks and re.search("control .* Cannot connect", deployed.processes.log()[logged:])
    )
    assert_answered_once(deployed, first)
    assert_answered_once(deployed, github.open_issue())


def test_redis_frozen(deployed, github):
    deployed.running["redis"].send_signal(signal.SIGSTOP)
    try:
        issue, arrived = open_and_deliver(deployed)
        assert (arrived, deployed.health().json()["broker"]) == (True, "down")
    finally:
        deployed.running["redis"].send_signal(signal.SIGCONT)
    assert_answered_once(deployed, issue)


def test_the_database_away_as_github_takes_our_comment(deployed, github, postgres):
    """PostgreSQL is restarted. SQLite has no server, so it is locked."""
    url = engine_of(deployed.database).url
    locker = None if url.host else sqlite3.connect(url.database, timeout=60, check_same_thread=False)
    is_away = threading.Event()

    def take_the_database_away():
        if locker:
            locker.execute("BEGIN IMMEDIATE")
        else:
            postgres.crash()
        is_away.set()

    github.hooks["create_comment"] = take_the_database_away
    first, _ = open_and_deliver(deployed)
    wait_until(is_away.is_set)
    if locker:
        second = github.open_issue()
        locker.close()
    else:
        second, arrived = open_and_deliver(deployed)
        health = deployed.health().json()
        postgres.start()  # before any assertion, as later tests share the server
        assert (arrived, health["database"]) == (False, "down")
    assert_answered_once(deployed, first)
    assert_answered_once(deployed, second)


def test_github_fails_after_writes_limits_us_and_forgets_our_token(deployed, github):
    github.faults_before["list_comments"] += [limit(403, 1), ({"message": "Too many requests"}, 429)]
    github.faults_after["create_comment"].append(BAD_GATEWAY)
    github.faults_after["add_labels"].append(BAD_GATEWAY)
    github.hooks["get_issue"] = github.tokens.clear
    posts = github.requests.count("create_comment")
    assert_answered_once(deployed, github.open_issue())
    assert github.requests.count("create_comment") == posts + 1
    assert not any([*github.faults_before.values(), *github.faults_after.values(), github.hooks])


def test_our_comment_past_the_first_page_and_then_deleted(deployed, github):
    issue = github.open_issue(comments=[Post(number, "someone", "+1", 0, 0) for number in range(1, 102)])
    settle(deployed, lambda: issue.labels)
    github.say(issue, "/triage help")
    settle(deployed)
    assert "<details open>" in issue.verdict
    with github.lock:
        github.unsay(issue, issue.verdicts[0])
    assert_answered_once(deployed, issue)


def test_issues_deleted_locked_and_transferred(deployed, github):
    deleted, locked, transferred = (github.open_issue() for _ in range(3))
    with control_frozen(deployed):
        deployed.deliver()
        deleted.deleted = locked.locked = True
        moved = github.transfer(transferred, "Acme/other")
    assert_answered_once(deployed, moved)
    assert [record(deployed, each)[0].state for each in (deleted, locked, transferred)] == [
        "gone",
        "locked",
        "gone",
    ]
    with deployed.database() as session:
        assert {f"{deleted.source}, gone", f"{locked.source}, locked"} <= dict(failures(session)).keys()


def test_a_job_that_kills_its_runner_each_time(deployed, github):
    issue, other = github.open_issue(body_that(KILLS)), github.open_issue()
    assert_answered_once(deployed, other)
    assert "gave up after 3 failed attempts" in issue.verdict
    [job] = record(deployed, issue)[1]
    assert (job.state, job.attempt) == ("failed", 3)


def test_a_body_past_the_limit(deployed, github):
    answer = requests.post(f"{deployed.processes.address}/webhook", **signed(b"{}".ljust(MAX_BYTES + 1)))
    assert (answer.status_code, answer.json()) == (413, {"error": "the body is over the limit of 2 MiB"})


def test_no_secret_has_reached_the_log_or_a_runner(deployed, github):
    assert_answered_once(deployed, github.open_issue())
    bots = [SECRET, "PRIVATE KEY", "database-password", "triage.db", *github.tokens]
    assert [
        secret for secret in [*bots, *deployed.tokens.values()] if secret in deployed.processes.log()
    ] == []
    for name in RUNNERS:
        assert not any(secret in read_proc(deployed.running[name].pid, "environ") for secret in bots)
