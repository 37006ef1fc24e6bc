"""Scripts of our own with known answers, which show that trials and verdicts work on this machine."""

from workers.environments.environment import Environment
from workers.errors import BrokenRunnerError
from workers.investigation.bench import Experiment
from workers.messages import Cell, Job, Matrix, ReportedEnvironment, ReportedFailure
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


def check_fork(runner: Runner, bare: Environment) -> bool:
    """Run the sandbox's self-test as a trial. False if that couldn't be a fork."""
    with probe_command([*FIXED_VARIABLES, *bare.contents().variables]) as command:
        script = f"import subprocess\nsubprocess.run({command!r}, check=True)"
        result = runner.trials.run(Experiment(script, {}, Cell(python="", device="cpu", packages={})), bare)
    run = result.observation.eager
    if not run or run.ended != "finished" or run.output:
        found = "; ".join(run.output.splitlines()) if run else result.observation.problem
        raise BrokenRunnerError(f"a trial failed the sandbox's self-test: {found}")
    return not result.fresh


def check_verdicts(runner: Runner, matrix: Matrix) -> str:
    """Triage a sound script and a faulty backend on the runner's own build, and return its version."""
    assert runner.own
    torch = runner.own.releases["torch"].version
    for script, expected in ((SOUND, "good"), (FAULTY, "bad")):
        job = Job(
            snippet=script.format(device=matrix.device),
            environment=ReportedEnvironment(torch=torch),
            failure=ReportedFailure(kind="wrong-result"),
            matrix=Matrix(device=matrix.device),
        )
        findings = runner.investigate(job, lambda progress: None)
        trial = findings.trials[0]
        if trial.outcome != expected or (findings.status == "reproduced") != (expected == "bad"):
            account = (findings.evidence or "").strip().rpartition("\n")[2]
            raise BrokenRunnerError(
                f"a trial that should be {expected} was {trial.outcome}: {trial.reason} {account!r}"
            )
    return torch
