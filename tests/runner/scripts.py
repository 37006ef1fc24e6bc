"""What the harness's tests put before their scripts. A backend of ours makes each fault certain."""

from workers.verdict.judge import Judge

PRELUDE = """\
import torch
from torch import nn

def changing(change):
    return lambda graph, inputs: lambda *arguments: [change(result) for result in graph(*arguments)]

def compiled(function, change=None, **options):
    return torch.compile(function, backend=changing(change) if change else "eager", **options)

class Net(nn.Module):
    def forward(self, x):
        return x.relu()

x = torch.randn(200)
"""


def outcome(observation):
    return Judge(None, lambda failure: True).outcome(observation)
