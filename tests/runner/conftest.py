from contextlib import ExitStack, closing

import pytest

from tests.runner.scripts import PRELUDE
from workers.execution.runner import Runner
from workers.schema.triage import Cell
from workers.search.executor import Experiment
from workers.settings import RunnerSettings


@pytest.fixture(scope="session")
def runner():
    with closing(Runner(RunnerSettings.load())) as runner:
        runner.check()
        yield runner


@pytest.fixture(scope="session")
def python(runner):
    """One that torch 2.4 to 2.6 run on."""
    return next(each for each in ("3.11", "3.12", "3.10") if runner.interpreters.find(each))


@pytest.fixture(scope="session")
def bare(runner, python):
    return runner.store.bare(runner.interpreters.find(python))


@pytest.fixture
def observe(runner, python):
    def run(script, override=None, fresh=False, torch="2.6.0", prelude=PRELUDE, companions=(), **fields):
        cell = Cell(python=python, device="cpu", packages={"torch": torch}, companions=list(companions))
        experiment = Experiment(prelude + script, {}, cell, override, fresh, **fields)
        return runner.observe(experiment, lambda work: None).observation

    return run


@pytest.fixture
def make_runner():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(closing(Runner(RunnerSettings(**settings))))


@pytest.fixture(params=["fork", "fresh"])
def run_bare(request, make_runner, bare):
    """Runs a script without torch as a trial, in each of the two kinds of sandbox."""
    runners = {}

    def run(script, **settings):
        runner = runners.setdefault(repr(settings), make_runner(**settings))
        fresh = request.param == "fresh"
        result = runner.trials.run(
            Experiment(script, {}, Cell(python="", device="cpu", packages={}), fresh=fresh), bare
        )
        assert result.fresh == fresh
        return result.observation

    return run
