"""Warm processes that keep running after one command ends, so that the next command can reuse them."""

import os
from contextlib import closing

import psutil
import pytest

from tests.runner.test_sandbox import eventually
from workers.execution.doctor import check_fork
from workers.execution.runner import Runner
from workers.settings import RunnerSettings

pytestmark = pytest.mark.slow


@pytest.fixture
def command(open_folder):
    """Return a function that runs a trial as one command, and returns the warm process that it started."""

    def run(minutes, meanwhile=lambda: None, **settings):
        with closing(
            Runner(RunnerSettings(environments=open_folder, warm_minutes=minutes, **settings), parks=True)
        ) as runner:
            runner.check()
            assert check_fork(runner, runner.store.bare(runner.interpreters.find(runner.pythons()[-1])))
            meanwhile()
            started = [warm.child for warm in runner.trials.pool.processes.values() if warm.child]
            return psutil.Process(started[0].pid).children()[0] if started else None

    return run


def has_ended(process):
    return eventually(lambda: not process.is_running() or process.status() == "zombie")


def test_the_next_command_takes_it_over_and_it_ends_by_itself(command, open_folder):
    first = command(minutes=1)
    assert first.is_running() and command(minutes=1) is None
    assert (open_folder / f"warm-{os.geteuid()}").stat().st_mode & 0o077 == 0
    assert command(minutes=0.001) is None
    assert has_ended(first)


def test_a_command_leaves_the_processes_that_it_has_no_use_for_to_others(command):
    first, started = command(minutes=1), []
    # The limits are built into a process, so this command needs another.
    assert command(0.001, lambda: started.append(command(minutes=0.001)), trial_scratch_gb=1)
    assert started == [None] and has_ended(first)


def test_parked_processes_count_against_the_memory_budget(command):
    first = command(minutes=1)
    command(minutes=0.001, trial_scratch_gb=1, memory_budget_gb=1)
    assert has_ended(first)


def test_none_stays_if_that_is_switched_off(command):
    assert has_ended(command(minutes=0))
