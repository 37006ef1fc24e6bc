"""The harness on real torch. Faults come from backends of our own, so that each is certain."""

import pytest

from tests.runner.scripts import PRELUDE, outcome
from workers.schema.reasons import Reason
from workers.schema.triage import Override
from workers.script.editing import with_arguments
from workers.verdict.failure import failures_in

pytestmark = pytest.mark.torch

# name: (script, the comparison's result or the failure's kind)
SOUND = {
    "a function": ("compiled(lambda x: x.sin())(x)", "identical"),
    "a module, with its state": (
        "m = compiled(nn.BatchNorm1d(2)); m(x.view(-1, 2)); m._orig_mod.eval()",
        "identical",
    ),
    "Module.compile": (
        "m = Net(); m.compile(backend='eager'); m(x)",
        "identical",
    ),
    "a decorated method": (
        "class M(Net):\n    @torch.compile(backend='eager')\n    def forward(self, x): return x + 1\nM()(x)",
        "identical",
    ),
    "dynamo.optimize": (
        "import torch._dynamo as d; d.optimize('eager', nopython=True)(lambda x: x + 1)(x)",
        "identical",
    ),
    "nested under fullgraph": (
        "f = compiled(lambda x: x + 1); compiled(lambda x: f(x) * 2, fullgraph=True)(x)",
        "identical",
    ),
    "a view of a dict": ("compiled(lambda x: {'a': x + 1}.values())(x)", "identical"),
    "not a number": ("compiled(lambda x: (x.log(), x / 0))(x)", "identical"),
    "float32 rounding": ("compiled(lambda x: x * 3, lambda r: r * (1 + 2e-7))(x)", "rounding"),
    "bfloat16 rounding": ("compiled(lambda x: x.bfloat16().float(), lambda r: r * 1.008)(x)", "rounding"),
    "other random numbers": ("compiled(lambda x: x + torch.rand_like(x), torch.rand_like)(x)", "shapes-only"),
    "torch.compiler.compile": ("torch.compiler.compile(lambda x: x + 1, backend='eager')(x)", "identical"),
    "unseeded inputs": (
        "import os; compiled(lambda x: x + 1)(x + os.getpid())",
        "shapes-only",
    ),
    "unseeded state": (
        "import os; p = torch.tensor(os.getpid()); compiled(lambda x: x + p)(x)",
        "shapes-only",
    ),
    "an order that rounding decides": (
        "compiled(lambda x: (x.sin() ** 2 + x.cos() ** 2).argsort(), lambda r: r.flip(0))(x)",
        "rounding",
    ),
    "a call that only changes a global": ("def step(): x.add_(1)\ncompiled(step)()", "identical"),
    "a call whose work is out of sight": (
        "def step(): x.add(1).sum().item()\ncompiled(step)()",
        "shapes-only",
    ),
    "memory never written": (
        "compiled(lambda x: torch.empty_like(x), lambda r: torch.ones_like(r))(x)",
        "shapes-only",
    ),
    "an error that eager raises too, caught": (
        "f = compiled(lambda x: x.view(7, -1))\ntry: f(x)\nexcept RuntimeError: pass\nf(x[:14])",
        "identical",
    ),
    "a variable set before the import": (
        "import os; os.environ['TORCHDYNAMO_VERBOSE'] = '1'\nimport torch._dynamo\n"
        "assert torch._dynamo.config.verbose; compiled(lambda x: x + 1)(x)",
        "identical",
    ),
}
FAULTY = {
    "values": ("print(compiled(lambda x: x * 3, lambda r: r + 1)(x))", "value"),
    "a dtype": ("compiled(lambda x: x * 3, lambda r: r.double())(x)", "dtype"),
    "a shape": ("compiled(lambda x: x * 3, lambda r: r[None])(x)", "shape"),
    "inside a dict": ("compiled(lambda x: {'loss': [x.sum()]}, lambda r: -r)(x)", "value"),
    "a lost mutation": (
        "torch.compile(lambda x: x.add_(1).numel(), backend=lambda g, i: lambda *a: ())(x)",
        "value",
    ),
    "gradients alone": (
        "compiled(nn.Linear(200, 2), lambda r: 2 * r - r.detach())(x).sum().backward()",
        "value",
    ),
    "beside a mask": (
        "compiled(lambda x: x.masked_fill(x < 1, -1e9), lambda r: torch.where(r > 0, r + 7, r))(x)",
        "value",
    ),
    "state left on a module": (
        "class M(Net):\n    def forward(self, x): self.penalty = x.abs().sum()\n"
        "compiled(M(), lambda r: -r)(x)",
        "value",
    ),
    "a lost tangent": (
        "from torch.autograd import forward_ad as ad\nwith ad.dual_level():\n"
        "    compiled(lambda x: x * 2, lambda r: r.detach())(ad.make_dual(x, x))",
        "value",
    ),
    "a lost exception": (
        "f = torch.compile(lambda x, i: x[i], backend=lambda g, _: lambda *a: [x[:1]])\n"
        "try: f(x, torch.tensor([999]))\nexcept IndexError: pass",
        "exception",
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_script_is_good(observe, name):
    script, result = SOUND[name]
    observation = observe(script)
    assert outcome(observation)[0] == "good", observation
    assert observation.comparison.result == result


@pytest.mark.parametrize("name", FAULTY)
def test_a_wrong_result_is_seen(observe, name):
    script, aspect = FAULTY[name]
    failures = [each for each in failures_in(observe(script), None) if not each.incidental]
    assert [(each.kind, each.aspect) for each in failures] == [("wrong-result", aspect)]


def test_a_caught_error_that_eager_has_too_is_the_reason_for_no_answer(observe):
    script = "try:\n    compiled(lambda x: x @ x[:3])(x)\nexcept RuntimeError:\n    pass"
    assert outcome(observe(script)) == ("other", Reason("fails-in-eager"))


@pytest.mark.parametrize("ending", ["raise", "x.grad = None"])
def test_what_follows_from_a_failed_call_is_no_wrong_result(observe, ending):
    seen = observe(
        "x.requires_grad_(); total = torch.zeros(200); add = compiled(lambda x: x + total)\n"
        "try:\n    compiled(lambda x: (total.add_(1), print(x), x.sum())[2], fullgraph=True)(x).backward()\n"
        f"except Exception:\n    {ending}\nadd(x)"
    )
    assert [failure.kind for failure in failures_in(seen, None)] == ["error"]


@pytest.mark.parametrize(("gradient", "fails"), [("g @ g.new_ones(3, 3)", True), ("print(g) or g", False)])
def test_a_backward_that_the_script_never_runs_is_tried_in_eager(observe, gradient, fails):
    seen = observe(
        "class Twice(torch.autograd.Function):\n    forward = staticmethod(lambda ctx, x: x * 2)\n"
        f"    @staticmethod\n    def backward(ctx, g):\n        return {gradient}\n"
        "compiled(lambda x: Twice.apply(x), fullgraph=True)(x.requires_grad_())"
    )
    assert (outcome(seen)[0], seen.backward_fails) == ("bad", fails)


def test_a_line_of_torchs_own_module_is_named_where_no_other_is_traced(observe):
    seen = observe("compiled(nn.BatchNorm1d(2, momentum=None), fullgraph=True)(x.view(-1, 2))")
    assert (seen.compiled.error.place.package, seen.compiled.error.has_traced_line) == ("torch", False)


def test_a_recompile_names_the_line_that_read_the_guarded_value(observe):
    seen = observe(
        "scales = {'ink': 1.0}\ndef f(x):\n    scale = scales['ink']\n    return x * scale\n"
        "g = compiled(f)\ng(x)\nscales['ink'] = 0.5\ng(x)"
    )
    assert [event.place.code for event in seen.compiled.events] == ["scale = scales['ink']"]


def test_a_function_with_no_graph_passes_only_if_dynamo_traced_it_to_its_end(observe):
    assert outcome(observe("compiled(lambda n: n + 1)(1)")) == ("good", None)
    assert outcome(observe("compiled(lambda n: print(n))(1)")) == ("other", Reason("no-graph"))


@pytest.mark.parametrize(("shown", "differ"), [("m(x)", False), ("list(m.state_dict())", True)])
def test_prints_are_held_against_a_run_with_no_torch_compile_at_all(observe, shown, differ):
    assert observe(f"m = compiled(nn.Linear(200, 2)); m(x); print({shown})").prints_differ == differ


@pytest.mark.parametrize(("expected", "kinds"), [(1, ["recompile"]), (2, [])])
def test_an_assertion_on_the_number_of_graphs_is_judged_compiled_alone(observe, expected, kinds):
    observation = observe(
        "from torch._dynamo.testing import CompileCounter\n"
        "f = torch.compile(Net(), backend=(c := CompileCounter()))\n"
        f"f(x); f(x.double())\nassert c.frame_count == {expected}"
    )
    assert observation.eager.ended == "finished"
    assert [failure.kind for failure in failures_in(observation, None)] == kinds


@pytest.mark.parametrize("arguments", ["full_graph=True", "mode='max_autotune'", "backend='aot-eager'"])
def test_arguments_that_torch_compile_refuses_are_no_bug(observe, arguments):
    assert outcome(observe(f"torch.compile(Net(), {arguments})(x)")) == ("other", Reason("arguments-refused"))


def test_a_model_that_it_refuses_is_not_put_down_to_the_arguments(observe):
    run = observe("torch.compile(3, backend='eager')").compiled
    assert (run.ended, run.refused) == ("raised", False)


@pytest.mark.parametrize(
    ("prelude", "branch", "expected"),
    [
        ("", "x.sin()", "good"),
        ("", "print(x) or x.sin()", "bad"),
        (f"{PRELUDE}compiled(Net())\n", "x.sin()", "other"),
    ],
    ids=["sound", "refused", "beside the script's own"],
)
def test_an_operator_that_compiles_unasked_is_on_trial_where_nothing_else_is(
    observe, prelude, branch, expected
):
    script = (
        f"import torch\nx = torch.ones(2)\ntorch.cond(x.sum() > 0, lambda x: {branch}, lambda x: -x, [x])"
    )
    assert outcome(observe(script, prelude=prelude))[0] == expected


def test_an_error_does_not_publish_where_the_operator_keeps_python(observe):
    error = observe("import os; raise ValueError(os.__file__)").eager.error
    assert error.message.startswith(("/python/lib/", "/usr/"))


def test_an_error_is_placed_in_the_script(observe):
    error = observe(
        "def inner(x):\n    print(x)\ncompiled(lambda x: inner(x + 1), fullgraph=True)(x)"
    ).compiled.error
    assert (error.stage, error.type, error.user_function, error.user_code) == (
        "dynamo",
        "Unsupported",
        "inner",
        "print(x)",
    )
    assert error.script_line == error.user_line + 1


def test_a_setting_that_the_release_lacks_is_not_tried(observe):
    observation = observe(
        "compiled(torch.sin)(x)", Override(settings={"torch._inductor.config.no_such": False})
    )
    assert (observation.missing_setting, observation.eager) == ("torch._inductor.config.no_such", None)


def test_a_backend_as_it_is_printed_runs_where_a_mode_was_on_an_old_release(observe):
    script = with_arguments(
        f"{PRELUDE}torch.compile(Net(), mode='reduce-overhead')(x)", {"backend": "aot_eager"}
    )
    assert outcome(observe(script, prelude="", torch="2.4.1"))[0] == "good"


def test_a_setting_in_a_group_is_in_force(observe):
    script = "compiled(torch.sin)(x); import torch._inductor.config as c; print(c.cpp.simdlen)"
    observation = observe(script, Override(settings={"torch._inductor.config.cpp.simdlen": 1}))
    assert observation.compiled.output.split()[0] == "1"


def test_a_fork_and_a_fresh_process_see_the_same(observe):
    script = "m = nn.Sequential(nn.Linear(200, 8), nn.GELU()); print(torch.compile(m)(x).sum().item())"
    forked, fresh = observe(script), observe(script, fresh=True)
    assert outcome(forked)[0] == "good"
    assert (forked.compiled.graphs, forked.comparison) == (fresh.compiled.graphs, fresh.comparison)
    assert forked.compiled.output.split()[0] == fresh.compiled.output.split()[0]


def test_a_fork_finds_no_package_that_a_new_process_lacks(observe):
    observe("torch.compile(lambda x: x + 1)(x)")  # Inductor imports setuptools, which has copies of others
    script = "import importlib.util as u; print(u.find_spec('more_itertools'), u.find_spec('jaraco'))"
    assert observe(script).eager.output.split() == ["None", "None"]


def test_the_environment_and_its_caches_are_read_only(observe):
    script = (
        "import os; print([os.access(p, os.W_OK) for p in ('/env', '/bytecode', '/seed', torch.__file__)])"
    )
    assert observe(script).eager.output.strip() == "[False, False, False, False]"
