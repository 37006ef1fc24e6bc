"""The minimiser's cuts that use recorded values, and the one that iterations a module into a function."""

import ast
from contextlib import closing

import pytest

from repro_templates.harness.literals import literal
from repro_templates.harness.request import OWN_CODE
from tests.follow_ups.test_minimising import minimise, never
from tests.follow_ups.test_on_real_releases import python_of
from workers.execution.runner import Runner
from workers.follow_ups.minimise.drafts import Draft
from workers.follow_ups.minimise.shortcuts import record
from workers.follow_ups.minimise.statement_cuts import modules_as_functions
from workers.schema.triage import Cell
from workers.search.executor import Experiment
from workers.settings import RunnerSettings

FAILS_IN_ONE_ITERATION = """\
import torch

def batches(count):
    for number in range(count):
        yield number * 10 + 7

def f(x):
    return torch.odd(x)

g = torch.compile(f)
for step, batch in enumerate(batches(6)):
    g(batch + step)
"""
FAILS_DEEP_INSIDE = """\
import torch

def inner(x, scale):
    return torch.odd(x * scale)

def middle(x):
    y = x * x
    return inner(y + 1, 3)

def outer(x):
    return middle(x + 1)

torch.compile(outer, backend="eager")(3)
"""
TENSORS = """\
import torch
weights = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
for x in [weights, torch.arange(40).view(4, 10), torch.tensor([True])]:
    pass
"""


def test_a_loop_gives_way_to_a_call_with_the_inputs_of_its_failing_iteration():
    minimal = minimise(FAILS_IN_ONE_ITERATION, v2_4=never, v2_5=lambda x: x == 51)[0].minimal
    assert minimal == "import torch\ntorch.compile(lambda x: torch.odd(x), backend='eager')(51)\n"


def test_the_function_that_fails_is_compiled_by_itself():
    minimal = minimise(FAILS_DEEP_INSIDE, v2_4=never, v2_5=lambda x: x == 51)[0].minimal
    assert (
        minimal
        == "import torch\ntorch.compile(lambda x, scale: torch.odd(x * scale), backend='eager')(17, 3)\n"
    )


def test_a_module_becomes_its_forward_with_its_layers_as_globals():
    script = (
        "class M(nn.Module):\n"
        "    def __init__(self, width, bias=False):\n"
        "        super().__init__()\n"
        "        self.x = nn.Linear(width, 2, bias)\n"
        "    def forward(self, x):\n"
        "        return self.x(x)\n"
        "torch.compile(M(4))(data)\n"
    )
    draft = Draft(ast.parse(script))
    assert [each.script for each in modules_as_functions(draft)] == [
        "x_ = nn.Linear(4, 2, False)\n\ndef forward(x):\n    return x_(x)\ntorch.compile(forward)(data)\n"
    ]
    assert ast.dump(draft.tree) == ast.dump(ast.parse(script))


@pytest.mark.parametrize("value", [None, 1.5, "it's", (1,), [], set(), {2}, {"a": [True, (0, -1)]}])
def test_a_literal_makes_an_equal_value(value):
    assert eval(literal(value)) == value


@pytest.mark.parametrize("value", [object(), [abs], list(range(100)), "x" * 1000, [[[[[]]]]]])
def test_what_is_large_or_has_no_literal_is_left_out(value):
    assert literal(value) is None


@pytest.mark.parametrize("line", ["", "{", '{"0": [{"args": 3}]}'])
def test_a_malformed_recording_gives_no_values(line):
    draft = Draft(ast.parse("f(1)"))
    assert record(draft, [draft.tree.body[0].value], 0, lambda script: f"Recorded values: {line}") == {}


@pytest.mark.torch
def test_tensors_are_recorded_in_the_sandbox_the_failing_iteration_first():
    draft = Draft(ast.parse(TENSORS))
    with closing(Runner(RunnerSettings.load())) as runner:
        runner.check()
        cell = Cell(python=python_of(runner), device="cpu", packages={"torch": "2.6.0"})

        def run(script):
            return runner.observe(
                Experiment(script, {}, cell, covers=OWN_CODE), print
            ).observation.eager.output

        [iterations] = record(draft, draft.tree.body[-1:], 1, run).values()
    assert [ast.unparse(turn.kwargs["x"]) for turn in iterations] == [
        "torch.randint(0, 40, (4, 10))",
        "torch.randn(2, 3, dtype=torch.bfloat16, requires_grad=True)",
        "torch.tensor([True], dtype=torch.bool)",
    ]
