"""A runner's attempts at a job, over real HTTP."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from bot.store.tables import IssueRow, JobRow, TrialRow
from tests.server.local_bot import TOKEN
from tests.server.processes import wait_until
from tests.server.samples import FINDINGS, NUMBER, TRIALS, VERDICT, investigate, opened
from workers.attempt import Attempt
from workers.bot_client import BotClient, NotOursError
from workers.errors import BrokenRunnerError, UnusableInputError
from workers.messages import Progress
from workers.protocol import Setback


@pytest.fixture
def bot(make_bot):
    bot = make_bot(MAX_ATTEMPTS=2)
    bot.deliver(opened())
    return bot


def raising(error):
    def investigate(job, on_progress, known):
        raise error

    return investigate


def test_trials_and_findings_reach_the_record(bot):
    bot.run_runner(investigate)
    assert [row.trial["outcome"] for row in bot.rows(TrialRow)] == ["bad", "good"]
    assert bot.row(JobRow).findings == FINDINGS.model_dump(mode="json")


@pytest.mark.parametrize("authorization", ["", "Bearer ", "Bearer é", TOKEN, f"Bearer {TOKEN}x"])
@pytest.mark.parametrize("route", ["claim", "attempts/1/findings"])
def test_the_routes_need_the_token(bot, authorization, route):
    answer = bot.http.post(
        f"/runner/jobs/1/{route}", json={"name": "x"}, headers={"Authorization": authorization}
    )
    assert answer.status_code == 401
    assert bot.row(JobRow).attempt == 0


def test_a_refused_runner_says_so_and_leaves_the_job(bot, caplog):
    Attempt(BotClient(bot.address, "a-revoked-token", 1)).run(investigate)
    assert "401" in caplog.text
    assert "a-revoked-token" not in caplog.text
    assert bot.row(JobRow).state == "queued"


def test_malformed_findings_are_refused(bot):
    bot.client().claim("one")
    headers = {"Authorization": f"Bearer {TOKEN}"}
    answer = bot.http.post("/runner/jobs/1/attempts/1/findings", json={"status": "fine"}, headers=headers)
    assert answer.status_code == 400
    assert bot.row(JobRow).state == "running"


def test_of_many_claims_one_wins(bot):
    def claim(name):
        with suppress(NotOursError):
            return bot.client().claim(name).attempt

    with ThreadPoolExecutor(8) as pool:
        assert [attempt for attempt in pool.map(claim, "abcdefgh") if attempt] == [1]


def test_an_unknown_job_is_not_ours(bot):
    with pytest.raises(NotOursError):
        bot.client(job_id=404).claim("one")


def test_a_lost_offer_is_made_again_but_not_at_each_tick(bot):
    offer = bot.calls.pop()
    bot.tick()
    assert bot.calls == []
    bot.tick_later()
    assert bot.calls == [offer]


def test_a_dead_runners_trials_pass_to_the_next_and_its_late_word_is_fenced(bot, github):
    runner = bot.client()
    first = runner.claim("one")
    for _ in range(2):  # as when the answer to the first is lost
        runner.report_trial(first.attempt, 0, TRIALS[0])
    bot.tick_later()
    bot.tick_later()
    second = runner.claim("two")
    assert second.known == TRIALS[:1]
    for late in (
        lambda: runner.beat(first.attempt, None),
        lambda: runner.report_trial(first.attempt, 1, TRIALS[1]),
        lambda: runner.hand_in(first.attempt, FINDINGS.model_copy(update={"first_bad": "2.4.1"})),
        lambda: runner.give_up(first.attempt, Setback(reason="late", retry=False)),
        lambda: runner.release(first.attempt),
    ):
        with pytest.raises(NotOursError):
            late()
    runner.hand_in(second.attempt, FINDINGS)
    bot.run_control()
    [body] = github.bodies(NUMBER)
    assert VERDICT in body


def test_a_beat_keeps_the_lease(bot):
    claim = bot.client().claim("one")
    bot.end_waits()
    bot.client().beat(claim.attempt, "installing \0")
    bot.tick()
    assert (bot.row(JobRow).state, bot.row(JobRow).step) == ("running", "installing ?")


def test_a_silent_investigation_beats_and_stops_once_the_job_is_lost(make_bot):
    bot = make_bot(LEASE_SECONDS=0.5)
    bot.deliver(opened())
    stopped = []

    def slow(job, on_progress, known):
        on_progress(Progress(step="installing"))
        wait_until(lambda: bot.row(JobRow).step == "installing")
        bot.client().release(1)
        try:
            wait_until(lambda: on_progress(Progress(step="still installing")))
        except NotOursError:
            stopped.append(True)
            raise

    Attempt(bot.client()).run(slow)
    assert stopped
    assert bot.row(JobRow).failures == 0


@pytest.mark.parametrize("error", [BrokenRunnerError("the index is away"), KeyError("a bug")])
def test_a_setback_is_waited_out_and_tried_again(bot, github, error):
    bot.run_runner(raising(error))
    with pytest.raises(NotOursError):
        bot.client().claim("too soon")
    bot.tick_later()
    bot.run_runner(investigate)
    assert len(github.bodies(NUMBER)) == 1


def test_what_no_retry_mends_fails_at_once(bot, github):
    bot.run_runner(raising(UnusableInputError("torch has no release 9.9")))
    bot.tick_later()
    assert (bot.row(JobRow).state, bot.row(JobRow).note) == ("failed", "torch has no release 9.9")
    assert bot.calls == github.requests == []


def test_a_job_that_kills_each_runner_ends_at_the_cap(bot, github):
    for name in ("one", "two"):
        bot.client().claim(name)
        bot.tick_later()
        bot.tick_later()
    assert (bot.row(JobRow).state, bot.row(JobRow).note) == ("failed", "two stopped beating")
    assert bot.row(IssueRow).state == "failed"
    assert github.requests == []


def test_a_stopped_runner_hands_the_job_back_at_no_cost(bot):
    for _ in range(3):
        attempt = Attempt(bot.client())
        attempt.run(lambda *_, attempt=attempt: attempt.hand_back() or FINDINGS)
    job = bot.row(JobRow)
    assert (job.state, job.attempt, job.failures) == ("queued", 3, 0)
