"""Jobs whose real trials are recorded in recorded/.

To record them anew: python -m tests.investigation.stories [NAME...]
"""

import json
import sys
from pathlib import Path

from testkit.fake_executor import job
from workers.schema.triage import ReportedFailure

RECORDED = Path(__file__).with_name("recorded")
TAGS = """\
import torch

def score(logits, met, tags):
    met.update(map(abs, tags))
    return logits.softmax(-1)

torch.compile(score, backend="eager")(torch.ones(2, 3), set(), [-7, 9])
"""
ROW_FLAGS = """\
import torch

def flag_rows(table):
    flags = torch.empty(0, dtype=torch.bool)
    torch.any(table > 3, dim=0, out=flags)
    return flags

torch.compile(flag_rows, backend="eager", fullgraph=True)(torch.arange(24).reshape(2, 3, 4))
"""
PRINTS_A_DTYPE = """\
import torch

def ramp():
    return torch.full((2, 5), 3).cumsum(1, dtype=torch.float64)

print(torch.compile(ramp)())
"""
ROUNDS = """\
import torch

def wave(steps):
    return (steps.bfloat16() * 0.7).sin()

steps = torch.arange(500, 1000)
assert torch.equal(torch.compile(wave)(steps), wave(steps))
"""
COIN = """\
import os
import torch

def unsteady(graph, inputs):
    slip = os.urandom(1)[0] % 2
    return lambda *arguments: [result + slip for result in graph(*arguments)]

torch.compile(lambda x: x * 2, backend=unsteady)(torch.ones(3))
"""
RELAPSES = """\
import torch

def moody(graph, inputs):
    if not torch.__version__.startswith("2.5"):
        raise LookupError("no kernel for this graph")
    return graph

torch.compile(lambda x: x * 2, backend=moody)(torch.ones(3))
"""
OWN_MISTAKE = """\
import torch

torch.compile(lambda a, b: a @ b, backend="eager")(torch.ones(2, 3), torch.ones(2, 3))
"""
EARLY_BACKWARD = """\
import torch

def energy(weights):
    return weights.exp().mul_(2).sum()

total = torch.compile(energy, backend="aot_eager")(torch.ones(3, requires_grad=True))
total.backward()
"""
HELPER = """\
import torch

def remember(met, tags):
    met.update(map(abs, tags))

def score(logits, met):
    remember(met, [-7, 9])
    return logits.softmax(-1)

torch.compile(score, backend="eager")(torch.ones(2, 3), set())
"""
RESIZE = ReportedFailure(type="Unsupported", message="out variants with resizing on graph inputs")
SUPPRESSING = TAGS.replace("\ndef", "torch._dynamo.config.suppress_errors = True\ndef")


def story(reported, script, failure=None, releases="2.4.1 2.5.1 2.6.0"):
    return job(reported, script, failure, python="3.11", versions={"torch": releases.split()})


STORIES = {
    "nightly": story("2.5.0.dev20240801", TAGS),
    "nightly-that-passes": story("2.7.0.dev20250101", TAGS, releases="2.6.0 2.7.1"),
    "reworded": story("2.6.0", ROW_FLAGS, RESIZE, "2.5.1 2.6.0 2.9.1"),
    "masked": story("2.6.0", TAGS + ROW_FLAGS, RESIZE),
    "swallowed": story("2.5.1", SUPPRESSING),
    "only-prints": story("2.13.0", PRINTS_A_DTYPE, releases="2.13.0 2.14.1"),
    "rounding": story("2.6.0", ROUNDS, ReportedFailure(kind="wrong-result"), "2.6.0"),
    "flaky": story("2.6.0", COIN, releases="2.5.1 2.6.0"),
    "relapse": story("2.4.1", RELAPSES),
    "own-mistake": story("2.6.0", OWN_MISTAKE, releases="2.6.0"),
    "early-backward": story("2.6.0", EARLY_BACKWARD, releases="2.6.0"),
    "helper": story("2.5.1", HELPER, releases="2.5.1"),
    "moved": story("2.6.0", ROW_FLAGS.replace("(24)", '(24, device="cuda")'), RESIZE, "2.5.1 2.6.0"),
}

if __name__ == "__main__":
    from workers.execution.runner import Runner
    from workers.settings import RunnerSettings

    runner = Runner(RunnerSettings.load())
    for name in sys.argv[1:] or STORIES:
        findings = runner.investigate(STORIES[name], lambda progress: None)
        lines = [json.dumps(trial.model_dump(exclude_defaults=True)) + "\n" for trial in findings.trials]
        (RECORDED / f"{name}.jsonl").write_text("".join(lines))
        print(name, findings.status, findings.kind, findings.last_good, findings.first_bad, findings.fixed_in)
