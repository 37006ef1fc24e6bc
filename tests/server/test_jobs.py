"""A runner's attempts at a job, over real HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from requests import HTTPError

from bot.store.tables import JobRow, TrialRow
from testkit.samples import VERDICT, investigate, trial
from tests.server.local_bot import TOKEN
from workers.daemon.attempt import JobAttempt
from workers.daemon.bot_client import BotClient, LeaseLostError
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.protocol import HEADER, AttemptFailure, Presence, our_version
from workers.schema.triage import Findings

SIGNED_IN = {"Authorization": f"Bearer {TOKEN}", HEADER: our_version()}
TRIAL = trial("2.4.1", "good")


@pytest.fixture
def bot(make_bot):
    return make_bot(MAX_ATTEMPTS=2)


@pytest.fixture
def issue(bot):
    return bot.queued()


def raising(error):
    def investigate(job, on_progress, known):
        raise error

    return investigate


def test_trials_and_findings_reach_the_record(bot, issue):
    bot.work()
    job = bot.row(JobRow)
    assert [row.trial for row in bot.rows(TrialRow)] == job.findings["trials"] != []
    assert (job.status, job.runner, job.ran_on) == ("reproduced", "runner", "cpu")


def test_the_routes_need_a_token(bot, issue):
    for authorization in ["", "Bearer ", "Bearer é", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x"]:
        for route in ["presence", "claim", "jobs/1/attempts/1/findings"]:
            answer = bot.http.post(f"/runner/{route}", json={}, headers={"Authorization": authorization})
            assert answer.status_code == 401


def test_a_revoked_token_loses_its_job_to_another(bot, issue, operate):
    revoked = BotClient(bot.address, operate("tokens", "add", "GPU-box").strip())
    claim = revoked.claim(presence := Presence(name="one", device="cpu"))
    with pytest.raises(LeaseLostError):
        bot.client.beat(claim, "another token can't speak for it")
    assert operate("tokens", "list").startswith("gpu-box\t")
    with pytest.raises(UnusableInputError, match="is taken"):
        operate("tokens", "add", "gpu-box")
    operate("tokens", "revoke", "gpu-box")
    with pytest.raises(LeaseLostError):
        revoked.report_result(claim, Findings(status="not-reproduced"))
    with pytest.raises(HTTPError, match="401"):
        revoked.claim(presence)
    bot.tick_later()
    bot.tick_later()
    bot.work()
    assert VERDICT in issue.verdict


def test_malformed_findings_are_refused(bot, issue):
    bot.claim()
    answer = bot.http.post("/runner/jobs/1/attempts/1/findings", json={"status": "fine"}, headers=SIGNED_IN)
    assert answer.status_code == 400
    assert bot.row(JobRow).state == "running"


def test_many_claims_at_once_get_each_job_once(bot):
    for _ in range(3):
        bot.queued()
    with ThreadPoolExecutor(8) as pool:
        assert sorted(claim.job_id for claim in pool.map(bot.claim, "abcdefgh") if claim) == [1, 2, 3]


def test_a_claim_whose_answer_was_lost_can_be_repeated(bot, issue):
    bot.queued()
    applicant = {"name": "one", "device": "cpu", "key": "the-same"}
    first, second = (bot.http.post("/runner/claim", json=applicant, headers=SIGNED_IN).json for _ in range(2))
    assert first == second


def test_a_dead_runners_trials_pass_to_the_next_and_its_late_word_is_fenced(bot, issue):
    first, runner = bot.claim(), bot.client
    for _ in range(2):  # as when the answer to the first is lost
        runner.report_trial(first, 0, TRIAL)
    bot.tick_later()
    bot.tick_later()
    second = bot.claim()
    assert second.known == [TRIAL]
    for late in (
        lambda: runner.beat(first, None),
        lambda: runner.report_trial(first, 1, TRIAL),
        lambda: runner.report_result(first, Findings(status="not-reproduced")),
        lambda: runner.give_up(first, AttemptFailure(reason="late", retry=False)),
        lambda: runner.release(first),
    ):
        with pytest.raises(LeaseLostError):
            late()
    JobAttempt(runner, second).run(investigate)
    bot.listen()
    assert VERDICT in issue.verdict


def test_a_beat_keeps_the_lease(bot, issue):
    claim = bot.claim()
    bot.end_waits()
    bot.client.beat(claim, "installing \0")
    bot.tick()
    assert (bot.row(JobRow).state, bot.row(JobRow).step) == ("running", "installing \ufffd")


def test_a_cancelled_job_has_its_trials_interrupted(bot, github, issue):
    claim, interrupted = bot.claim().model_copy(update={"beat_seconds": 0.02}), threading.Event()

    def long_trial(job, on_progress, known):
        github.say(issue, "/triage cancel")
        bot.listen()
        interrupted.wait(60)
        raise RuntimeError("the trial was killed")

    JobAttempt(bot.client, claim, interrupted.set).run(long_trial)
    assert interrupted.is_set()
    assert (bot.row(JobRow).state, bot.row(JobRow).failures) == ("cancelled", 0)


def test_a_job_that_is_given_up_says_so_but_keeps_the_runners_words_for_the_operator(bot, issue, operate):
    bot.work(raising(KeyError("a bug")))
    assert (bot.claim(), issue.comments) == (None, [])
    bot.tick_later()
    bot.work(raising(InfrastructureError("/srv/disk is full")))
    assert "gave up after 2 failed attempts" in issue.verdict
    assert "/srv" not in issue.verdict
    assert "job 1: /srv/disk is full" in operate("status")
    operate("retry")
    bot.work()
    assert VERDICT in issue.verdict
    assert "failures: none" in operate("status")


def test_what_no_retry_mends_is_told_at_once_under_the_standing_verdict(bot, github, issue):
    bot.work()
    github.say(issue, "/triage versions torch=9.9")
    bot.work(raising(UnusableInputError("unknown version torch 9.9")))
    assert VERDICT in issue.verdict.splitlines()[0]
    assert "**Could not run**: `unknown version torch 9.9`" in issue.verdict


def test_a_stopped_runner_hands_the_job_back_at_no_cost(bot, issue):
    for _ in range(3):
        JobAttempt(bot.client, bot.claim()).hand_back()
    job = bot.row(JobRow)
    assert (job.state, job.attempt, job.failures) == ("queued", 3, 0)
