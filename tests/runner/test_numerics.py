"""Eager and compiled, each held against float64, on real torch."""

import pytest

from tests.runner.scripts import outcome
from workers.schema.reasons import Reason

pytestmark = pytest.mark.torch

WRONG = {
    "by a thousandth": "compiled(lambda x: x * 3, lambda r: r * 1.001)(x)",
    "in tiny values": "compiled(lambda x: x * 1e-7, lambda r: r * 2)(x)",
    "in one value of a thousand": (
        "compiled(lambda x: x.sin(), lambda r: r + (torch.arange(1000) == 7) / 100)(torch.randn(1000))"
    ),
    "in one value that a sample steps over": (
        "compiled(lambda x: x.sin(), lambda r: r + (torch.arange(len(r)) == 7))(torch.randn(3_000_000))"
    ),
    "in one index": "compiled(lambda x: x.argsort(), lambda r: r + (r == 7))(x)",
    "in bfloat16, by a tenth": "compiled(lambda x: (x * 3).sin() + x, lambda r: r * 1.1)(x.bfloat16())",
    "in float32, beside a result in bfloat16": (
        "compiled(lambda x: (x.bfloat16().exp(), x * 3), lambda r: r * 1.01 if r.itemsize == 4 else r)(x)"
    ),
    "whatever its names and comments say": (
        "def rotate_half(x): return x * 3  # bfloat16 autocast\n"
        "torch.cuda.manual_seed_all(0); compiled(rotate_half, lambda r: r * 1.01)(x)"
    ),
    "beside random numbers": "compiled(lambda x: x + torch.rand_like(x), lambda r: r * 1.01)(x)",
    "in a gradient that the script clears": (
        "m = nn.Linear(200, 2); compiled(m, lambda r: 2 * r - r.detach())(x).sum().backward(); m.zero_grad()"
    ),
}
# Inductor's own rounding, each with a check that is too strict for it.
ROUNDED = {
    "more accurate than eager": (
        "f = lambda t: (t.bfloat16() * 0.7).sin(); t = torch.arange(500, 1000)\n"
        "torch.testing.assert_close(torch.compile(f)(t), f(t))"
    ),
    "a sum that should be zero": (
        "f = lambda x: (x - x.mean()).sum(); x = torch.randn(100_000) * 10\n"
        "if f(x) != torch.compile(f)(x): raise RuntimeError('differs')"
    ),
    "ties in bfloat16": (
        "f = lambda x: (x * 1.1 + x.sin()).argmax(-1); x = torch.randn(256, 512).bfloat16()\n"
        "assert (f(x) == torch.compile(f)(x)).all()"
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_result_further_from_float64_than_eagers_is_wrong(observe, name):
    observation = observe(WRONG[name])
    assert outcome(observation) == ("bad", Reason("the-bug", "wrong-result")), observation.comparison
    assert observation.comparison.compiled_error > observation.comparison.eager_error


@pytest.mark.parametrize("name", ROUNDED)
def test_a_check_that_rounding_fails_is_explained(observe, name):
    observation = observe(ROUNDED[name])
    assert (observation.compiled.ended, observation.check) == ("raised", "rounding")
    assert outcome(observation)[0] == "good"
    assert observation.comparison.eager_error > 0


def test_a_gross_difference_that_jitter_cannot_explain_is_no_rounding(observe):
    seen = observe("torch.compile(lambda x: x[:, 1:].add_(x[:, :-1]), backend='aot_eager')(torch.ones(2, 5))")
    assert outcome(seen) == ("other", Reason("borderline"))


def test_inductors_random_numbers_are_compared_under_fallback_random(observe):
    observation = observe(
        "f = lambda x: nn.functional.dropout(x + 1)\n"
        "torch.manual_seed(0); a = f(x); torch.manual_seed(0); assert a.equal(torch.compile(f)(x))"
    )
    assert (observation.check, observation.comparison.fallback_random) == ("random", True)
    assert outcome(observation)[0] == "good"


def test_rounding_that_an_optimizer_feeds_on_is_no_bug(observe):
    observation = observe(
        "m = nn.Sequential(nn.Linear(20, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 1))\n"
        "f, adam = compiled(m, lambda r: r * (1 + 1e-7)), torch.optim.Adam(m.parameters(), 0.01)\n"
        "for _ in range(8): adam.zero_grad(); f(torch.randn(16, 20)).square().mean().backward(); adam.step()"
    )
    assert observation.comparison.result == "rounding"


@pytest.mark.parametrize(("cast", "result"), [("", "different"), (".bfloat16().float()", "rounding")])
def test_without_float64_the_dtypes_that_flowed_decide(observe, cast, result):
    script = (
        f"compiled(lambda x: torch.view_as_complex(x{cast}.view(-1, 2) + 5).abs(), lambda r: r * 1.05)(x)"
    )
    comparison = observe(script).comparison
    assert comparison.no_float64
    assert comparison.result == result


@pytest.mark.parametrize(
    ("value", "result"),
    [
        ("(probe(), x * 3)[1]", "different"),
        ("x * 3 + probe()", "shapes-only"),
        ("x.double() if probe() else x", "shapes-only"),
        ("x * sum(k for k in set([3, 1, 2]))", "different"),
        ("torch.stack([x * k for k in set([3, 1, 2])])", "shapes-only"),
    ],
)
def test_a_value_is_not_judged_if_eagers_own_depends_on_what_may_differ(observe, value, result):
    observation = observe(
        "def probe(): return torch.compiler.is_compiling()\n"
        f"def f(x):\n    return {value}\ncompiled(f, lambda r: r + 1)(x)"
    )
    assert observation.comparison.result == result


def test_a_script_that_gives_dynamo_its_own_polyfill_differs_on_purpose(observe):
    observation = observe(
        "import zlib\n"
        "torch.compiler.substitute_in_graph(zlib.crc32, skip_signature_check=True)(lambda data: 1)\n"
        "torch.compile(lambda x: x + zlib.crc32(b'a') % 7, backend='eager')(x)"
    )
    assert (observation.compiled.graphs, observation.comparison.result) == (1, "shapes-only")
