"""Each form of reproducer, run with no harness: it exits 1 with the fault, and 0 once the fault is gone."""

from dataclasses import replace

import pytest

from tests.runner.scripts import PRELUDE
from workers.schema.triage import Cell
from workers.script.variants import ScriptVariant
from workers.search.executor import Experiment
from workers.verdict.failure import failures_in
from workers.verdict.reproducer import Reproducers
from workers.verdict.witness import ASSUMED_RATE

pytestmark = pytest.mark.torch

# The fault is there while this variable is set, so that one text can be tried both ways.
FAULT = "import os\ndef fault(change): return change if 'FAULT' in os.environ else None\n"
COUNTING = """\
import functools
hits = 0
@(fault(functools.lru_cache(None)) or (lambda f: f))
def f(x):
    global hits; hits += 1
    return x + 1
g = compiled(f); g(x); g(x)
"""
SCRIPTS = {
    "an error that the script catches, before another": (
        "try:\n    compiled(torch.sin, fault(lambda r: {}['no kernel for this']))(x)\n"
        "except KeyError:\n    pass\n"
        "compiled(lambda x: print(x), fullgraph=True)(x)"
    ),
    "a value": "compiled(nn.Linear(200, 2), fault(torch.neg))(x)",
    "a gradient": (
        "y = compiled(torch.sin, fault(lambda r: 2 * r - r.detach()))(x.requires_grad_())\ny.sum().backward()"
    ),
    "a gradient, after one of eager's": (
        "f = compiled(torch.sin, fault(lambda r: 2 * r - r.detach())); y = f(x.requires_grad_())\n"
        "torch.autograd.grad(x.sin().sum(), x); torch.autograd.grad(y.sum(), x)"
    ),
    "a gradient where eager refuses to give one": (
        "w = torch.ones(200, requires_grad=True)\n"
        "y = compiled(torch.mul, fault(lambda r: r.detach() + (w - w.detach())))(x, w); x.add_(1)\n"
        "try:\n    y.sum().backward()\nexcept RuntimeError:\n    pass"
    ),
    "a global": COUNTING,
    "an exported program": (
        "from torch.fx.experimental.proxy_tensor import make_fx\n"
        "make_fx(lambda x: x.cos(), fault({torch.ops.aten.cos.default: torch.sin}))(x)(x)"
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_fails_with_the_fault_and_passes_without(runner, python, name):
    cell = Cell(python=python, device="cpu", packages={"torch": "2.6.0"})
    script = FAULT + PRELUDE + SCRIPTS[name]
    faulty = Experiment(FAULT.replace("'FAULT' in os.environ", "True") + script[len(FAULT) :], {}, cell)
    seen = runner.observe(faulty, print).observation
    text = next(
        Reproducers(ScriptVariant(script), {}).for_failure(failures_in(seen, None)[0], seen, ASSUMED_RATE)
    )
    plain = replace(faulty, script=text, is_reproducer=True)
    runs = [
        runner.observe(replace(plain, variables=each), print).observation.reproducer
        for each in ({"FAULT": "1"}, {})
    ]
    assert [run.exit_status for run in runs] == [1, 0], runs


def test_an_error_that_is_small_beside_the_values_gets_an_absolute_tolerance(runner, python):
    script = PRELUDE + "compiled(lambda n: n.double(), lambda r: r + 5)(torch.tensor([10**9]))"
    trial = Experiment(script, {}, Cell(python=python, device="cpu", packages={"torch": "2.6.0"}))
    seen = runner.observe(trial, print).observation
    *_, text = Reproducers(ScriptVariant(script), {}).for_failure(
        failures_in(seen, None)[0], seen, ASSUMED_RATE
    )
    assert (
        runner.observe(
            replace(trial, script=text, is_reproducer=True), print
        ).observation.reproducer.exit_status
        == 1
    )


def test_recompiles_are_counted_where_torch_logs_none(runner, python):
    script = (
        PRELUDE
        + "f = torch.compile(lambda m: m(x), backend='eager')\nfor _ in range(4):\n    f(nn.Linear(200, 2))"
    )
    old, new = (Cell(python=python, device="cpu", packages={"torch": each}) for each in ("2.4.1", "2.6.0"))
    seen = runner.observe(Experiment(script, {}, old), print).observation
    failure = failures_in(seen, "recompile")[0]
    *_, text = Reproducers(ScriptVariant(script), {}).for_failure(failure, seen, ASSUMED_RATE)
    runs = [runner.observe(Experiment(text, {}, cell, is_reproducer=True), print) for cell in (old, new)]
    assert [run.observation.reproducer.exit_status for run in runs] == [1, 0]


def test_nothing_of_ours_is_loaded_or_can_be(runner, python):
    cell = Cell(python=python, device="cpu", packages={"torch": "2.6.0"})
    looks = "import importlib.util as u, sys\nprint(u.find_spec('repro_templates'), 'torch' in sys.modules)"
    run = runner.observe(Experiment(looks, {}, cell, is_reproducer=True), print).observation.reproducer
    assert (run.exit_status, run.output) == (0, "None False\n")
