"""All that a compiled call does beside its values, and what the script prints, on real torch."""

import pytest

from tests.runner.scripts import outcome
from workers.verdict.failure import failures_in

pytestmark = pytest.mark.torch

CACHED = """\
import functools
{setup}
@functools.lru_cache(None)
def f(x):
    {change}
    return x + 1
g = compiled(f); g(x); g(x)
"""
SILENT = {
    "an output that is its input": (
        "torch.compile(lambda x: x.clone(), backend=lambda g, _: lambda *a: a[-1:])(x)",
        "aliasing",
    ),
    "a view that is a copy": ("compiled(lambda x: x.view(2, -1), torch.clone)(x)", "aliasing"),
    "a lost requires_grad": ("compiled(lambda x: x * 2, torch.detach)(x.requires_grad_())", "requires_grad"),
    "a global": (CACHED.format(setup="hits = 0", change="global hits; hits += 1"), "state"),
    "a list": (CACHED.format(setup="log = []", change="log.append(1)"), "state"),
    "an attribute": (CACHED.format(setup="m = Net(); m.hits = 0", change="m.hits += 1"), "state"),
}
TRANSPOSED = "y = compiled(lambda x: x.view(10, 20) * 2, lambda r: r.t().contiguous().t())(x)\n"
HARMLESS = {
    "timings": "from time import time; t = time(); torch.compile(Net())(x); print(round(time() - t))",
    "the wrapper's name": "m = compiled(nn.Linear(200, 2)); m(x); print(m, type(m))",
    "a grad_fn's name": "print(torch.compile(nn.Linear(200, 6), backend='aot_eager')(x))",
    "the compiler's counters": (
        "from torch._dynamo.utils import counters\ncompiled(Net())(x); print(dict(counters['stats']))"
    ),
    "a backend's own books": (
        "seen = []\ntorch.compile(Net(), backend=lambda g, _: seen.append(1) or g)(x); print(seen)"
    ),
    "a print that is put off": (
        "torch._dynamo.config.reorderable_logging_functions.add(print)\n"
        "def f(x):\n    y = x * 2; print(y[:2]); return y.add_(1)\ncompiled(f)(x)"
    ),
    "a layout that the script never looks at": TRANSPOSED,
}


@pytest.mark.parametrize("name", SILENT)
def test_a_side_effect_is_compared_though_the_script_shows_nothing(observe, name):
    script, aspect = SILENT[name]
    assert [each.aspect for each in failures_in(observe(script), None)] == [aspect]


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_meant_to_differ_is_no_failure(observe, name):
    observation = observe(HARMLESS[name])
    assert outcome(observation)[0] == "good", observation.side_effects


def test_a_check_of_strides_is_explained(observe):
    (failure,) = failures_in(observe(f"{TRANSPOSED}assert y.is_contiguous()"), None)
    assert "strides [20, 1] in eager, strides [1, 10] compiled" in failure.evidence


def test_a_print_that_is_lost_or_changed_is_a_wrong_result(observe):
    script = CACHED.format(setup="hits = 0", change="global hits; hits += 1") + "print('hits', hits)"
    assert "prints 'hits 1'; with it, 'hits 2'" in failures_in(observe(script), None)[0].evidence


def test_a_grad_fns_name_is_not_said_to_print_the_same(observe):
    observation = observe(
        "print(type(torch.compile(Net(), backend='aot_eager')(x.requires_grad_()).grad_fn))"
    )
    assert (observation.prints_differ, outcome(observation)[0]) == (True, "good")


def test_numpys_generator_is_named(observe):
    observation = observe(
        "import numpy; print(compiled(lambda x: x[0] + torch.tensor(numpy.random.rand(2)))(x))"
    )
    assert "numpy's random generator" in failures_in(observation, None)[0].evidence


def test_a_check_of_the_clock_is_no_wrong_result(observe):
    observation = observe(
        "import time; f = compiled(lambda x: x + 1, lambda r: time.sleep(1) or r)\n"
        "t = time.time(); f(x); assert time.time() - t < 0.9"
    )
    assert (observation.check, outcome(observation)[0]) == ("unsteady", "other")


def test_a_result_that_depends_on_the_time_taken_is_no_wrong_result(observe):
    observation = observe(
        "import time; pause = compiled(lambda x: x + 1, lambda r: time.sleep(1) or r)\n"
        "t = time.time(); pause(x); late = time.time() - t > 0.9\n"
        "compiled(lambda x: x + late)(x)"
    )
    assert failures_in(observation, "wrong-result") == []
