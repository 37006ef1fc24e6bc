"""Checks a patch before it is named as a cause: it must cure the script, and change nothing else."""

from dataclasses import dataclass

from workers.schema.observation import Observation, Run
from workers.schema.triage import Outcome

# Small programs that each release compiles, and what `torch.load` accepts. A patch must change none of it.
CONTROLS = """\
import argparse, collections, dataclasses, enum, io
import torch

@dataclasses.dataclass
class Scale:
    factor: float

class Kind(enum.Enum):
    PLAIN = 1

class Double(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2

def containers(x):
    table = {{"a": x, 1: x + 1, Kind.PLAIN: x + 2}}
    table.update(b=sum(value for value in table.values()))
    return [value * 2 for key, value in table.items() if key in {{"a", "b"}}]

def loops(x):
    for step, factor in enumerate(zip(range(2), (2.0, 3.0))):
        x = x * factor[1] + step
    return x.add_(len(x.shape))

def objects(x, scale=Scale(2.0)):
    with torch.no_grad():
        offset = x.mean()
    return collections.OrderedDict(y=Double.apply(x) * scale.factor + offset)["y"]

layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()).to("{device}")
for program in containers, loops, objects, layers:
    torch.compile(program, backend="{backend}")(torch.ones(2, 4, device="{device}", requires_grad=True))

saved = io.BytesIO()
torch.save(argparse.Namespace(), saved)
try:
    print(torch.load(io.BytesIO(saved.getvalue())))
except Exception as error:
    print(type(error).__name__)
"""


@dataclass(frozen=True)
class Patched:
    """The observations of one trial on the bad release, before and after the patch."""

    before: Observation
    after: Observation


@dataclass(frozen=True)
class PatchEvidence:
    """The trials that show what a patch does to the script and to the control programs."""

    outcomes: list[Outcome]  # of the script, from the patched files
    script: Patched
    on_the_good: Observation  # the script on the good release
    lines: Patched  # the script's eager run, with the lines that it runs
    controls: Patched

    @property
    def is_a_cure(self) -> bool:
        before, after = self.controls.before, self.controls.after
        return (
            len(self.outcomes) > 1
            and set(self.outcomes) == {"good"}
            and compiles_as_much(self.script.after, self.on_the_good)
            and _behaviour(self.script.before.eager) == _behaviour(self.script.after.eager)
            and _lines_run(self.lines.before) == _lines_run(self.lines.after)
            and _behaviour(before.eager) == _behaviour(after.eager)
            and _behaviour(before.compiled) == _behaviour(after.compiled)
            and _printed(before.eager) == _printed(after.eager)
        )


def compiles_as_much(patched: Observation, good: Observation) -> bool:
    """Tell whether the patched release adds no graph break that the good release doesn't have."""
    if not (patched.compiled and good.compiled):
        return False
    ours, theirs = (
        {event.line for event in run.events if event.kind == "graph-break"}
        for run in (patched.compiled, good.compiled)
    )
    has_more_reasons = len(patched.compiled.graph_breaks) > len(good.compiled.graph_breaks)
    stops_compiling = good.compiled.graphs and not patched.compiled.graphs
    return ours <= theirs and not has_more_reasons and not stops_compiling


def _behaviour(run: Run | None) -> object:
    return run and (run.ended, run.calls, run.graphs, len(run.call_errors), len(run.graph_breaks))


def _printed(run: Run | None) -> str:
    """Return the output's first line. Later lines may be warnings, whose line numbers a patch moves."""
    return run.output.partition("\n")[0] if run else ""


def _lines_run(seen: Observation) -> dict[str, set[int]]:
    return {file: set(lines) for file, lines in seen.coverage.items()}
