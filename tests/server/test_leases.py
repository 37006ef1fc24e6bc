"""What holds for every kind of leased work, over real HTTP."""

import threading
from typing import NamedTuple

import pytest

from bot.store.tables import CheckRow, JobRow
from bot.tasks.dispatch import wake
from bot.tasks.sweep import begin
from testkit import samples
from tests.sweep.releases import Index
from workers.daemon.attempt import Attempt, RoundAttempt, Sweeper
from workers.daemon.bot_client import LeaseLostError
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.observation import Observation
from workers.schema.protocol import Presence
from workers.schema.sweep import CheckResult
from workers.schema.triage import Progress
from workers.search.investigate import investigate

RUNNER = Presence(name="runner", device="cpu")
PASSED = samples.trial("2.4.1", "good")
NOT_INSTALLED = samples.trial("2.5.1", "other").model_copy(
    update={
        "observation": Observation(
            not_run="not-installed", problem="could not be installed: the index refused"
        )
    }
)


class Kind(NamedTuple):
    table: type
    claim: object
    item: str


def queue_checks(bot, count):
    index = Index("2.4.1+ 2.5.1x")
    for _ in range(count):
        bot.github.open_issue()
    bot.work(lambda job, on_progress, known: investigate(job, index, lambda progress: None))
    begin(bot.context, nightly=False)
    return index


@pytest.fixture(params=["job", "round"])
def kind(request, bot):
    """With one piece of that kind of work queued."""
    if request.param == "job":
        bot.queued()
        return Kind(JobRow, bot.claim, "")
    queue_checks(bot, 1)
    return Kind(CheckRow, lambda: bot.client.claim_round(RUNNER), "checks/1/")


def attempt(bot, kind, task, held=None, interrupt=lambda: None):
    running = Attempt(bot.client, held or kind.claim(), "the work", interrupt)
    with running.heartbeat():
        running.run_and_report(task, kind.item)


def test_the_next_attempt_keeps_the_trials_that_ran_and_repeats_a_failed_install(bot, kind):
    def task(on_progress):
        for trial in (PASSED, NOT_INSTALLED):
            on_progress(Progress(step="Ran it", trial=trial))
        raise InfrastructureError("the disk is full")

    attempt(bot, kind, task)
    bot.end_waits()
    held = kind.claim()
    assert (held.checks[0] if kind.item else held).known == [PASSED]


@pytest.mark.parametrize(
    ("error", "state", "failures"),
    [
        (InfrastructureError("x"), "queued", 1),
        (KeyError("x"), "queued", 1),
        (UnusableInputError("x"), "failed", 0),
    ],
)
def test_only_a_failure_that_a_retry_may_fix_is_counted_and_retried(bot, kind, error, state, failures):
    def task(on_progress):
        raise error

    attempt(bot, kind, task)
    row = bot.row(kind.table)
    assert (row.state, row.failures, "x" in row.note) == (state, failures, True)


def test_a_beat_keeps_the_lease_and_silence_ends_it(bot, kind):
    held = kind.claim()
    bot.end_waits()
    bot.client.beat(held, None)
    bot.tick()
    assert bot.row(kind.table).state == "running"
    bot.tick_later()
    row = bot.row(kind.table)
    assert (row.state, row.failures, row.note.endswith("stopped beating")) == ("queued", 1, True)
    for late in (
        lambda: bot.client.beat(held, None),
        lambda: bot.client.report_trial(held, 0, PASSED, kind.item),
        lambda: bot.client.release(held),
    ):
        with pytest.raises(LeaseLostError):
            late()


@pytest.mark.parametrize("learns_from", ["a beat", "a trial"])
def test_a_lost_lease_interrupts_the_trials_and_is_no_failure(bot, kind, learns_from):
    held, interrupted = kind.claim(), threading.Event()
    bot.client.release(held)

    def task(on_progress):
        if learns_from == "a trial":
            on_progress(Progress(step="Ran it", trial=PASSED))
        interrupted.wait(60)
        raise RuntimeError("the trial was killed")

    if learns_from == "a beat":
        held = held.model_copy(update={"beat_seconds": 0.02})
    attempt(bot, kind, task, held, interrupted.set)
    assert (interrupted.is_set(), bot.row(kind.table).failures) == (True, 0)


def test_work_that_is_handed_back_costs_nothing_and_wakes_another_runner(bot, kind):
    held, interrupted = kind.claim(), threading.Event()
    bot.calls.clear()
    Attempt(bot.client, held, "the work", interrupted.set).hand_back()
    row = bot.row(kind.table)
    assert (row.state, row.failures, interrupted.is_set(), bot.calls) == ("queued", 0, True, [wake("cpu")])
    assert kind.claim()


def test_a_repeated_result_leaves_the_rest_of_the_round_running(bot):
    queue_checks(bot, 2)
    held = bot.client.claim_round(RUNNER)
    for _ in range(2):
        bot.client.report_result(held, CheckResult(), "checks/1/")
    assert [row.state for row in bot.rows(CheckRow)] == ["done", "running"]


def test_a_round_that_cannot_begin_reports_why_for_each_check(bot):
    index = queue_checks(bot, 2)
    index.prepare_for = lambda matrix: 1 / 0
    RoundAttempt(bot.client, bot.client.claim_round(RUNNER), Sweeper(index)).run()
    assert [(row.state, "ZeroDivisionError" in row.note) for row in bot.rows(CheckRow)] == [
        ("queued", True)
    ] * 2
