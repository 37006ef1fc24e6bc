"""Scripts of our own with known answers, which show that trials work on this machine."""

from repro_templates.harness import unrecorded
from workers.environments.environment import Environment
from workers.environments.packages import needs_of
from workers.errors import BrokenRunnerError
from workers.hub import extra_libraries, loads_models
from workers.investigation.bench import Experiment
from workers.investigation.judging import Judge
from workers.known import known_failures
from workers.messages import Cell, Matrix, Outcome
from workers.runner import Runner
from workers.sandbox.bubblewrap import FIXED_VARIABLES
from workers.sandbox.self_test import probe_command

SOUND = """\
import torch

step = torch.compile(lambda x: (x @ x).relu(), mode="reduce-overhead")
for _ in range(3):
    step(torch.randn(16, 16, device="{device}"))
"""
FAULTY = """\
import torch

def off_by_one(graph, inputs):
    return lambda *arguments: [result + 1 for result in graph(*arguments)]

layer = torch.nn.Linear(4, 4).to("{device}")
print(torch.compile(layer, backend=off_by_one)(torch.ones(4, device="{device}")))
"""
PIPELINE = """\
import torch
from diffusers import StableDiffusionPipeline

pipe = StableDiffusionPipeline.from_pretrained("stable-diffusion-v1-5/stable-diffusion-v1-5").to("{device}")
pipe.unet = torch.compile(pipe.unet, mode="reduce-overhead")
pipe("a red kite", num_inference_steps=4)
"""


def check_fork(runner: Runner, bare: Environment) -> bool:
    """Run the sandbox's self-test as a trial. False if that couldn't be a fork."""
    ours = [*FIXED_VARIABLES, *bare.contents().variables, "PYTHONHASHSEED", unrecorded.VARIABLE]
    with probe_command(ours) as command:
        script = f"import subprocess\nsubprocess.run({command!r}, check=True)"
        result = runner.trials.run(Experiment(script, {}, Cell(python="", device="cpu", packages={})), bare)
    run = result.observation.eager
    if not run or run.ended != "finished" or run.output:
        found = "; ".join(run.output.splitlines()) if run else result.observation.problem
        raise BrokenRunnerError(f"a trial failed the sandbox's self-test: {found}")
    return not result.fresh


def check_verdicts(runner: Runner, matrix: Matrix) -> str:
    """Try a sound script and a faulty backend on the runner's own build, and return its version."""
    assert runner.own
    runner.prepare_for(Matrix(device=matrix.device))
    judge = Judge("wrong-result", lambda failure: True)
    for what, script, expected in (("a sound script", SOUND, "good"), ("a faulty backend", FAULTY, "bad")):
        outcome = _clear_outcome(what, script.format(device=matrix.device), judge, runner, matrix)
        if outcome != expected:
            raise BrokenRunnerError(f"the trial of {what} should be {expected}, but was {outcome}")
    return runner.own.releases["torch"].version


def check_stand_ins(runner: Runner, matrix: Matrix) -> bool:
    """Compile a pipeline's stand-in on the runner's own build. False if that lacks the libraries."""
    script = PIPELINE.format(device=matrix.device)
    if not _has_libraries_for(script, runner):
        return False
    _clear_outcome("the stand-in for a pipeline", script, Judge(None, lambda failure: False), runner, matrix)
    return True


def check_gpu_templates(runner: Runner, matrix: Matrix) -> dict[str, Outcome]:
    """Each known failure that needs a GPU must either show on the runner's own build, or pass."""
    return {
        name: _clear_outcome(
            f"the template {name}",
            known.script,
            Judge(known.signature.kind, known.signature.describes, known.of_setup),
            runner,
            matrix,
        )
        for name, known in known_failures().items()
        if known.needs_gpu and known.script and _has_libraries_for(known.script, runner)
    }


def _has_libraries_for(script: str, runner: Runner) -> bool:
    assert runner.own
    return {*needs_of(script).libraries, *extra_libraries(script)} <= runner.own.releases.keys()


def _clear_outcome(what: str, script: str, judge: Judge, runner: Runner, matrix: Matrix) -> Outcome:
    assert runner.own
    packages = {"torch": runner.own.releases["torch"].version}
    cell = Cell(python=runner.own.python, device=matrix.device, packages=packages)
    experiment = Experiment(script, {}, cell, models="tiny" if loads_models(script) else None)
    observation = runner.observe(experiment, lambda work: None).observation
    outcome, reason = judge.outcome(observation)
    if outcome == "other":
        errors = [run.error.message for run in (observation.eager, observation.compiled) if run and run.error]
        raise BrokenRunnerError(f"{what} gave no answer: {reason} {next(iter(errors), '')[:300]!r}")
    return outcome
