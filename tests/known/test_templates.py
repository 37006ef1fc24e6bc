"""The templates and their remedies on a real torch."""

from contextlib import closing

import pytest

from workers.environments.packages import requirements_of
from workers.execution.runner import Runner
from workers.known import known_failures
from workers.schema.triage import Cell
from workers.search.executor import Experiment
from workers.settings import RunnerSettings
from workers.verdict.judge import Judge

pytestmark = pytest.mark.torch

# The tests of stand-ins have the same environment.
RELEASES = {
    "torch": "2.6.0",
    "diffusers": "0.33.1",
    "transformers": "4.51.2",
    "accelerate": "1.6.0",
    "peft": "0.15.1",
}
TEMPLATES = [
    known
    for known in known_failures().values()
    if known.script and not known.needs_gpu and known.versions.items() <= RELEASES.items()
]
REMEDIES = [
    pytest.param(known, remedy, id=f"{known.name}-{number}")
    for known in TEMPLATES
    for number, remedy in enumerate(known.remedies, start=1)
    if remedy.edits
]


@pytest.fixture(scope="module")
def observe():
    with closing(Runner(RunnerSettings.load())) as runner:
        runner.check()
        python = next(each for each in ("3.11", "3.12", "3.10") if runner.interpreters.find(each))

        def observe(script):
            # The other tests have primed Inductor for torch alone.
            packages = RELEASES if requirements_of(script).libraries else {"torch": RELEASES["torch"]}
            cell = Cell(python=python, device="cpu", packages=packages)
            return runner.observe(Experiment(script, {}, cell), print).observation

        yield observe


def judge_of(known):
    return Judge(known.signature.kind, known.signature.describes, known.of_setup)


@pytest.mark.parametrize("known", TEMPLATES, ids=lambda known: known.name)
def test_a_template_gives_its_own_failure_and_no_other_files(known, observe):
    observation = observe(known.script)
    failure = judge_of(known).bug_in(observation)
    assert failure, judge_of(known).outcome(observation)
    if failure.error:
        told = f"{failure.evidence}\n{known.script}"
        fitting = [
            each.name
            for each in known_failures().values()
            if each.signature.describes(failure) and each.signature.is_mentioned_in(told)
        ]
        assert fitting == [known.name], failure.evidence


@pytest.mark.parametrize(("known", "remedy"), REMEDIES)
def test_a_remedy_cures_its_template(known, remedy, observe):
    outcome, reason = judge_of(known).outcome(observe(remedy.applied_to(known.script)))
    assert outcome == "good", reason
