"""Export, AOTInductor, make_fx, aot_function and spawned ranks, on real torch."""

import pytest

from tests.runner.scripts import outcome
from workers.schema.reasons import Reason
from workers.schema.triage import Override
from workers.verdict.failure import failures_in

pytestmark = pytest.mark.torch

COUNTING = """
seen = []
class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
    def forward(self, x):
        seen.append(1)
        return self.norm(x.view(-1, 2)) + torch.rand(1)
"""
BRANCHING = "class Branch(nn.Module):\n    def forward(self, x): return x + 1 if x.sum() > 0 else x\n"
MAKE_FX = "from torch.fx.experimental.proxy_tensor import make_fx\n"
BACKWARD = """
x.requires_grad_()
with torch._dynamo.compiled_autograd._enable({backend}):
    x.sin().sum().backward()
"""
SOUND = {
    "export": "torch.export.export(Net(), (x,)).module()(x)",
    "state that export leaves out": f"{COUNTING}torch.export.export(Counting(), args=(x,)).module()(x)",
    "a printed and decomposed program": "p = torch.export.export(Net(), (x,)); print(p)\n"
    "p.run_decompositions().module()(x)",
    "an edited graph": "p = torch.export.export(Net(), (x,))\n"
    "for node in p.graph.nodes:\n"
    "    if node.op == 'call_function': node.target = torch.ops.aten.sin.default\n"
    "p.graph_module.recompile(); p.module()(x)",
    "a compiled program": "compiled(torch.export.export(Net(), (x,)).module())(x)",
    "a saved program": "torch.export.save(torch.export.export(Net(), (x,)), 'net.pt2')\n"
    "torch.export.load('net.pt2').module()(x)",
    "one saved in memory": "import io; file = io.BytesIO()\n"
    "torch.export.save(torch.export.export(Net(), (x,)), file); torch.export.load(file).module()(x)",
    "make_fx": f"{MAKE_FX}make_fx(lambda x: x.cos())(x)(x)",
    "aot_function": "from functorch.compile import aot_function, nop\naot_function(torch.cos, nop)(x)",
    "dynamo.export": "torch._dynamo.export(Net())(x).graph_module(x)",
    "compiled autograd": f"{BACKWARD.format(backend='lambda graph: compiled(graph)')}",
}
FAULTY = {
    "export": (f"{BRANCHING}torch.export.export(Branch(), (x,))", "error"),
    "export, then its graph": (f"{BRANCHING}print(torch.export.export(Branch(), (x,)).graph)", "error"),
    "loading": (
        "class Pairs(nn.Module):\n    def forward(self, x): return {(0, 1): x + 1}\n"
        "torch.export.save(torch.export.export(Pairs(), (x,)), 'pairs.pt2')\n"
        "torch.export.load('pairs.pt2').module()(x)",
        "error",
    ),
    "saving": (
        "class Turn(nn.Module):\n    def forward(self, x): return x * 1j\n"
        "torch.export.save(torch.export.export(Turn(), (x,)), 'turn.pt2')",
        "error",
    ),
    "make_fx": (f"{MAKE_FX}make_fx(lambda x: x.sum().item(), tracing_mode='real')(x)", "error"),
    "dynamo.export": (f"{BRANCHING}torch._dynamo.export(Branch())(x)", "error"),
    "compiled autograd": (
        BACKWARD.format(backend="lambda graph: torch.compile(graph, backend=lambda *_: 1 / 0)"),
        "error",
    ),
    "a wrong decomposition": (
        f"{MAKE_FX}make_fx(lambda x: x.cos(), {{torch.ops.aten.cos.default: torch.sin}})(x)(x)",
        "wrong-result",
    ),
    "aot_function": (
        "from functorch.compile import aot_function\n"
        "aot_function(lambda x: x.cos(), lambda g, _: lambda x: [x])(x)",
        "wrong-result",
    ),
}
RANKS = """
import os, torch.distributed as dist
def step(x):
    return x * 2
def worker(rank):
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "29500"
    dist.init_process_group("gloo", rank=rank, world_size=2)
    y = compiled(step, {change} if rank == 1 else None)(x + rank)
    dist.all_reduce(y)
torch.multiprocessing.spawn(worker, nprocs=2)
"""


@pytest.mark.parametrize("name", SOUND)
def test_what_is_sound_passes(observe, name):
    seen = observe(SOUND[name])
    assert (outcome(seen)[0], failures_in(seen, None)) == ("good", [])


@pytest.mark.parametrize("name", FAULTY)
def test_what_is_faulty_fails(observe, name):
    script, kind = FAULTY[name]
    assert outcome(observe(script)) == ("bad", Reason("the-bug", kind))


def test_a_model_that_fails_in_eager_is_no_failure_of_export(observe):
    assert outcome(observe("torch.export.export(nn.Linear(3, 3), (x,))"))[0] == "other"


TIMES = "class Times(nn.Module):\n    def forward(self, x, k=1): return x * k\n"
LINEAR = "m = nn.Linear(200, 2); p = torch.export.export(m, (x,)).module()\n"
BOUNDED = "p = torch.export.export(nn.ReLU(), (x,), dynamic_shapes=[{0: torch.export.Dim('n', min=10)}])\n"
STEPPING = """
class Stepping(nn.Module):
    step = 0
    def forward(self, x):
        self.step += 1
        return x * self.step
"""
SCALED = """
class Settings: scale = 1
def scaled(x): return x * Settings.scale
class Scaled(nn.Module):
    def forward(self, x): return [scaled(part) for part in x.chunk(2)]
"""
MISUSED = {
    "a changed global": (
        f"{MAKE_FX}k = [1]; g = make_fx(lambda x: x * k[0])(x); k[0] = 2; g(x)",
        "not-as-traced",
    ),
    "a closure's other tensor": (
        f"{MAKE_FX}def main():\n    k = x + 1; g = make_fx(lambda x: x * k)(x); k = x + 2; g(x)\nmain()",
        "not-as-traced",
    ),
    "a setting that a helper reads": (
        f"{SCALED}p = torch.export.export(Scaled(), (x,)).module(); Settings.scale = 2; p(x)",
        "not-as-traced",
    ),
    "a model that counts in Python": (
        f"{MAKE_FX}{STEPPING}p = make_fx(Stepping())(x); p(x); p(x)",
        "not-as-traced",
    ),
    "one tensor for two inputs": (f"{MAKE_FX}make_fx(torch.sub)(x, x)(x + 1, x)", "not-as-traced"),
    "through NumPy": (f"{MAKE_FX}make_fx(lambda x: x + torch.tensor(x.numpy()))(x)(x + 1)", "not-as-traced"),
    "other strides": (
        f"{MAKE_FX}y = torch.ones(4, 4); make_fx(lambda y: y.reshape(-1))(y)(y.t())",
        "not-as-traced",
    ),
    "a changed variable": (
        f"{MAKE_FX}import os; g = make_fx(lambda x: x + len(os.getenv('K', '')))(x)\n"
        "os.environ['K'] = '1'; g(x)",
        "not-as-traced",
    ),
    **{
        promise: (
            f"k = 1\n@torch.compiler.{promise}\ndef scale(*_): return {result}\n"
            f"f = torch.compile(lambda x: x * scale({given}), backend='aot_eager'); f(x); k = 2; f(x)",
            "not-as-traced",
        )
        for promise, given, result in [
            ("allow_in_graph", "x", "_[0] * k"),
            ("assume_constant_result", "", "k"),
        ]
    },
    "state under allow_in_graph": (
        "k = []\n@torch.compiler.allow_in_graph\ndef scale(x): k.append(1); return x * len(k)\n"
        "torch.compile(lambda x: scale(x), backend='aot_eager')(x)",
        "not-as-traced",
    ),
    "a stance that skips guards": (
        "k = 1; f = compiled(lambda x: x * k); f(x); k = 2\n"
        "torch.compiler.set_stance(skip_guard_eval_unsafe=True); f(x)",
        "not-as-traced",
    ),
    "in a rank": (
        f"{MAKE_FX}def worker(rank): make_fx(lambda x: x * x.itemsize)(x)(x.double())\n"
        "torch.multiprocessing.spawn(worker, nprocs=1)",
        "not-as-traced",
    ),
    "other shapes": ("torch.export.export(nn.ReLU(), (x,)).module()(x[:5])", "not-as-traced"),
    "another constant": (f"{TIMES}torch.export.export(Times(), (x, 2)).module()(x, 3)", "not-as-traced"),
    "another keyword": (f"{TIMES}torch.export.export(Times(), (x,)).module()(x, k=3)", "not-as-traced"),
    "another dtype": (f"{MAKE_FX}make_fx(lambda x: x * x.itemsize)(x)(x.double())", "not-as-traced"),
    "the other branch": (
        f"{MAKE_FX}make_fx(lambda x: x + (1 if x.shape[0] > 9 else 2), tracing_mode='symbolic')(x)(x[:5])",
        "not-as-traced",
    ),
    "eval() too late": (
        "m = nn.BatchNorm1d(2); x = x.view(-1, 2); p = torch.export.export(m, (x,)).module()\n"
        "torch.testing.assert_close(m.eval()(x), p(x))",
        "not-as-traced",
    ),
    "out of a Dim's range": (f"{BOUNDED}p.module()(x[:5])", "export-refuses"),
    "no tuple": ("torch.export.export(nn.ReLU(), x[:1])", "export-refuses"),
    "no module()": ("torch.export.export(nn.ReLU(), (x,))(x)", "export-refuses"),
}


@pytest.mark.parametrize("name", MISUSED)
def test_a_misused_program_is_no_bug(observe, name):
    script, why = MISUSED[name]
    assert outcome(observe(script)) == ("other", Reason(why))


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"{BOUNDED}p.module()(x[:50])", "good"),
        (f"{LINEAR}m.weight.data.mul_(2); torch.testing.assert_close(p(x), m(x))", "good"),
        (f"{LINEAR}p(x).sum().backward(); assert m.weight.grad is not None", "good"),
        (f"{BRANCHING}torch.export.export(Branch(), (x,)).module()(x[:5])", "bad"),
    ],
    ids=["within a Dim's range", "shared weights", "shared gradients", "a failure before the misuse"],
)
def test_what_a_program_does_promise_is_judged(observe, script, expected):
    assert outcome(observe(script))[0] == expected


def test_a_program_is_judged_while_its_model_changes_only_tensors(observe):
    script = f"{SCALED}m = nn.Sequential(nn.BatchNorm1d(2), Scaled()); x = x.view(-1, 2)\n"
    seen = observe(f"{script}p = torch.export.export(m, (x,)).module(); p(x); y = p(x); p(x + 1)")
    assert (seen.eager.uncovered_call, outcome(seen)[0]) == (None, "good")


def test_a_traced_program_gets_a_float64_run(observe):
    comparison = observe(FAULTY["a wrong decomposition"][0]).comparison
    assert (comparison.result, comparison.no_float64) == ("different", None)


def test_a_script_that_needs_the_real_program_in_eager_gets_no_verdict(observe):
    seen = observe("assert isinstance(torch.export.export(Net(), (x,)), torch.export.ExportedProgram)")
    assert outcome(seen) == ("other", Reason("unrecorded"))


@pytest.mark.parametrize(
    ("body", "is_fixed"), [("x + torch.ones(500)[: len(x)]", True), ("x if len(x) < 500 else -x", False)]
)
def test_a_declared_bound_that_eager_refuses_is_the_scripts_mistake(observe, body, is_fixed):
    seen = observe(
        f"class Bounded(nn.Module):\n    def forward(self, x): return {body}\n"
        "torch.export.export(Bounded(), (x,), dynamic_shapes={'x': {0: torch.export.Dim('n', max=900)}})"
    )
    assert (outcome(seen)[0], seen.has_a_fixed_dimension) == ("bad", is_fixed)


def test_aotinductor_is_compared_with_the_model_and_can_be_taken_out(observe):
    script = (
        "class Peak(nn.Module):\n    def forward(self, x): return (x.view(10, 20).t() * 2).argmax()\n"
        "path = torch._inductor.aoti_compile_and_package(torch.export.export(Peak(), (x,)))\n"
        "torch._inductor.aoti_load_package(path)(x)"
    )
    overrides = [None, Override(arguments={"backend": "aot_eager"})]
    assert [outcome(observe(script, override))[0] for override in overrides] == ["bad", "good"]


@pytest.mark.parametrize(
    ("change", "kinds"),
    [
        ("None", []),
        ("(lambda r: r + 1)", ["wrong-result"]),
        ("(lambda r: 1 / 0)", ["error"]),
        ("(lambda r: __import__('ctypes').string_at(0))", ["crash"]),
    ],
)
def test_each_rank_is_recorded(observe, change, kinds):
    seen = observe(RANKS.format(change=change))
    assert (seen.eager.ended, seen.eager.calls, seen.eager.unrecorded) == ("finished", 2, False)
    assert [failure.kind for failure in failures_in(seen, None)] == kinds
    assert outcome(seen)[0] == ("bad" if kinds else "good")


def test_the_onnx_exporter_is_judged(observe):
    script = """
class Running(nn.Module):
    def forward(self, x): return x.cummax(0).values
for model in (nn.ReLU(), Running()):
    torch.onnx.export(model, (x,), dynamo=True)
"""
    [failure] = failures_in(observe(script, companions=["onnxscript==0.1.0"]), None)
    assert (failure.error.call, failure.error.type) == (1, "ConversionError")
    assert "This is step 3/3 of exporting" in failure.evidence  # without the exporter's colours


def test_ranks_can_meet_through_a_file_in_each_run(observe):
    script = RANKS.format(change="None").replace('"gloo",', '"gloo", init_method="file:///tmp/store",')
    assert outcome(observe(script))[0] == "good"
