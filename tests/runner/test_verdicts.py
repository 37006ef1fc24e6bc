"""Whole issues that tempt a false verdict, from their text to their comment, on real torch."""

import pytest

from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.writing.comment import write_comment
from workers.schema.triage import Matrix

pytestmark = pytest.mark.torch

NO_GPU, GPU = (
    "Is CUDA available: False",
    "Is CUDA available: True\nGPU models and configuration: GPU 0: NVIDIA L4",
)
TAGS = """\
import torch

def tally(x, met, tags):
    met.update(map(abs, tags))
    return x + 1

torch.compile(tally, backend="eager")(torch.ones(2), set(), [-1])
"""
OP = """\
import torch

@torch.library.custom_op("demo::clip", mutates_args=({declared}))
def clip(x: torch.Tensor) -> None:
    x.clamp_(max=0)

clip.register_fake(lambda x: None)

def step(x):
    y = x + 1
    clip(y)
    return y * 2

print(torch.compile(step, backend={backend})(torch.ones(3)))
"""
DROPS_THE_OP = "lambda graph, inputs: lambda x: [x * 4]"
REFUSES = """\
import torch

def lookup(x):
    if {condition}:
        raise ValueError("the input is not where it must be")
    return x + 1

torch.compile(lookup, backend="eager")(torch.ones(2{device}))
"""
REFUSAL = "ValueError: the input is not where it must be"
IN_A_CHILD = """\
import subprocess
import sys
import torch

def work():
    torch.compile(lambda x: print(x), backend="eager", fullgraph=True)(torch.ones(1))

if sys.argv[1:]:
    work()
elif subprocess.run([sys.executable, __file__, "child"]).returncode:
    raise RuntimeError("the worker has died")
"""
FAKED = """\
import torch
from torch._subclasses import FakeTensorMode

with FakeTensorMode():
    assert torch.ones(2).sum().dim() == 1
torch.compile(torch.sin, backend="eager")(torch.ones(1))
"""


@pytest.fixture
def triage(runner, python):
    def run(script, said="", machine="", torch="2.6.0", title="torch.compile misbehaves", matrix=()):
        body = f"```python\n{script}```\n\n{said}\n\n```\nPyTorch version: {torch}\n{machine}\n```\n"
        report = read_issue(Issue(title=title, body=body))
        job = plan(report, Matrix(python=python, versions={"torch": [torch, *matrix]}))
        found = runner.investigate(job, lambda progress: None)
        return found, write_comment(report, found, "issue.md")

    return run


def test_an_op_that_hides_its_mutation_is_the_reporters(triage):
    found, comment = triage(OP.format(declared="", backend='"aot_eager"'))
    assert (found.status, found.layer, found.custom_op) == ("not-a-compile-bug", "user", "demo::clip")
    assert "not defined as mutable" in comment


@pytest.mark.parametrize("fake", ["pad.register_fake(lambda x: x.clone())", ""], ids=["wrong", "missing"])
def test_an_op_with_a_faulty_fake_kernel_is_the_reporters(triage, fake):
    found, _ = triage(
        'import torch\n\n@torch.library.custom_op("demo::pad", mutates_args=())\n'
        "def pad(x: torch.Tensor) -> torch.Tensor:\n    return torch.cat([x, x])\n\n"
        f'{fake}\ntorch.compile(lambda x: pad(x) + torch.ones(6), backend="eager")(torch.ones(3))\n'
    )
    assert (found.status, found.custom_op) == ("not-a-compile-bug", "demo::pad")


def test_an_op_that_hides_a_side_effect_may_be_dropped(triage):
    found, comment = triage(
        'import torch\nlog = []\n@torch.library.custom_op("demo::note", mutates_args=())\n'
        "def note(x: torch.Tensor) -> None:\n    log.append(len(x))\n\nnote.register_fake(lambda x: None)\n"
        'torch.compile(lambda x: (note(x), x + 1)[1], backend="aot_eager")(torch.ones(3))\nprint(log)\n'
    )
    assert (found.status, found.custom_op) == ("not-a-compile-bug", "demo::note")
    assert "declares no effect" in comment


def test_an_honest_op_does_not_take_the_blame(triage):
    assert triage(OP.format(declared='"x",', backend=DROPS_THE_OP))[0].status == "reproduced"


@pytest.mark.parametrize(
    ("condition", "device", "machine", "status"),
    [
        ("x.is_cpu", ', device="cuda"', GPU, "needs-gpu"),
        ("x.is_cpu", ', device="cuda" if torch.cuda.is_available() else "cpu"', "", "needs-gpu"),
        ("x.is_cpu", ', device="cuda" if torch.cuda.is_available() else "cpu"', NO_GPU, "not-a-compile-bug"),
        ("x.is_cpu", "", GPU, "not-a-compile-bug"),
        ("not __import__('importlib.util').util.find_spec('fast_kernels')", "", NO_GPU, "inconclusive"),
    ],
    ids=["moved", "perhaps on a GPU", "on their CPU", "on a CPU beside a GPU", "a package that we lack"],
)
def test_only_an_error_that_is_none_of_our_making_is_blamed(triage, condition, device, machine, status):
    found, comment = triage(
        REFUSES.format(condition=condition, device=device), f"```\n{REFUSAL}\n```", machine
    )
    assert found.status == status
    assert ("fails in eager" in comment) == (status == "not-a-compile-bug")


@pytest.mark.parametrize(
    ("script", "said"),
    [(IN_A_CHILD, "RuntimeError: the worker has died"), (FAKED, "AssertionError")],
    ids=["a child that is no rank", "an entry point without an adapter"],
)
def test_what_was_compiled_out_of_sight_is_not_blamed_on_the_reporter(triage, script, said):
    found, comment = triage(script, f"```\n{said}\n```")
    assert (found.status, "fails in eager" in comment) == ("inconclusive", False)
    assert found.why.code == "unrecorded"


IN_TAGS = (
    'NotImplementedError\n\nfrom user code:\n   File "a.py", line 3, in score\n    met.update(map(abs, tags))'
)
TWO_WAYS = """\
import sys, unittest
import torch

def score(x, met, tags):
    met.update(map(abs, tags))
    return x + 1

def fails():
    torch.compile(score, backend="eager")(torch.ones(2), set(), [-1])

torch.compile(lambda x: x + 1, backend="eager")(torch.ones(2))
"""
SKIPPED = """\
class Tests(unittest.TestCase):
    def test_nothing(self):
        pass

    @unittest.skip("broken")
    def test_tags(self):
        fails()

unittest.main()
"""


@pytest.mark.parametrize(
    ("ending", "said", "torch", "verdict"),
    [
        ("", f"```\n{IN_TAGS}\n```", "2.5.1", "not-as-shown"),
        (SKIPPED, "The results are wrong.", "2.5.1", "test-skipped"),
        ("if sys.argv[1:]: fails()\n", "Run `python a.py --tags`.", "2.5.1", "reproduced"),
    ],
    ids=["never called", "skipped", "with its arguments"],
)
def test_code_that_did_not_run_is_not_cleared(triage, ending, said, torch, verdict):
    found, _ = triage(TWO_WAYS + ending, said, torch=torch)
    assert (found.why.code if found.why else found.status) == verdict


@pytest.mark.parametrize(("count", "verdict"), [(2, "not-reproduced"), (1, "check-on-ops")])
def test_a_count_of_ops_is_no_failure_of_eager_and_no_wrong_result(triage, count, verdict):
    found, _ = triage(
        "import torch\nfrom torch._dynamo.testing import CompileCounter\ncounter = CompileCounter()\n"
        "torch.compile(lambda x: (x + 1) * 2, backend=counter)(torch.ones(2))\n"
        f"assert counter.op_count == {count}\n"
    )
    assert (found.why.code if found.why else found.status) == verdict


def test_one_graph_is_no_recompile_whatever_the_script_expects(triage):
    found, _ = triage(
        "import torch\nfrom torch._dynamo.testing import CompileCounter\ncounter = CompileCounter()\n"
        "torch.compile(lambda x: x + 1, backend=counter)(torch.ones(2))\nassert counter.frame_count == 2\n",
        title="Dynamo recompiles unexpectedly",
    )
    assert (found.status, found.why.code) == ("inconclusive", "check-on-ops")


@pytest.mark.parametrize("stop", ["torch._dynamo.graph_break", "torch.compiler.disable(lambda: 0)"])
def test_a_graph_break_that_the_script_asks_for_is_not_its_complaint(triage, stop):
    found, _ = triage(
        f"import torch\nstop = {stop}\n@torch.compile(backend='eager')\n"
        "def f(x):\n    x = x + 1\n    stop()\n    return x * 2\nf(torch.ones(2))\n",
        title="Eager fallback caused by graph breaks",
    )
    assert (found.status, found.why.code) == ("inconclusive", "not-as-reported")


IN_A_TEST_CASE = """\
import torch
from torch._dynamo.test_case import TestCase, run_tests
from torch._dynamo.testing import CompileCounter

class Tests(TestCase):
    def test_counts(self):
        counter = CompileCounter()
        double = torch.compile(lambda x, n: (x + 1) * n, backend=counter, dynamic=False)
        with self.subTest("it runs"):
            double(torch.ones(2), 2), double(torch.ones(2), 3)
        self.assertEqual(counter.{count}, 1)

run_tests()
"""


@pytest.mark.parametrize(("count", "verdict"), [("op_count", "check-on-ops"), ("frame_count", "recompile")])
def test_a_test_runners_exit_stands_for_the_check_that_failed(triage, count, verdict):
    found, comment = triage(IN_A_TEST_CASE.format(count=count))
    assert (found.why.code if found.why else found.kind) == verdict
    assert "SystemExit" not in comment


@pytest.mark.parametrize(
    "module", ["torch.utils.bundled_inputs", "torch.utils._sympy"], ids=["never loaded", "loaded in forks"]
)
def test_a_submodule_that_only_lacks_its_import_gets_it(triage, module):
    script = TAGS.replace("import torch\n", f"import torch\nprint({module})\n", 1)
    found, _ = triage(script, f"```\n{IN_TAGS}\n```", torch="2.5.1")
    assert found.status == "reproduced" and f"import {module}" in found.script


def test_a_name_that_torch_lacks_too_is_asked_for(triage):
    found, comment = triage("import torch\ntorch.compile(my_model)(torch.ones(2))\n")
    assert found.status == "needs-repro" and "`my_model`" in comment


def test_a_script_that_takes_a_gpu_if_there_is_one_runs_as_written_for_a_reporter_without(triage):
    script = TAGS.replace("ones(2)", 'ones(2, device="cuda" if torch.cuda.is_available() else "cpu")')
    found, _ = triage(script, "Run it and see.", NO_GPU, "2.5.1")
    assert (found.status, found.moved_to_cpu, found.script) == ("reproduced", False, script)


def test_a_failure_that_the_first_seed_misses_is_found(triage):
    script = "import random\n" + TAGS.replace("    met.", "    if tags: met.").replace(
        "[-1]", "[-1] * (random.random() < 0.5)"
    )
    found, comment = triage(script, torch="2.5.1")
    assert (found.status, found.trials[0].outcome, found.layer) == ("reproduced", "good", "dynamo")
    assert "It is intermittent" in comment


def test_a_fault_of_the_wrapper_needs_no_compiled_call(triage):
    script = "import torch\nnet = torch.compile(torch.nn.Linear(2, 2))\nnet.eval()\n"
    script += "print(net.training, net._orig_mod.training)\n"
    found, _ = triage(script, torch="2.4.1", title="torch.compile gives the wrong value", matrix=["2.6.0"])
    assert (found.status, found.kind, found.fixed_in) == ("reproduced", "wrong-result", "2.6.0")


def test_what_the_wrapper_changes_is_no_wrong_result_of_dynamos(triage):
    found, comment = triage(
        "import torch\nclass Net(torch.nn.Linear):\n    def forward(self, x): return x + self.bias\n"
        "net = Net(2, 2)\nnet = torch.compile(net, backend='eager')\n"
        "net(torch.ones(2))\nassert 'bias' in net.state_dict()\n"
    )
    assert comment.startswith("**Comes from the wrapper, not from compiling**")
    assert [each.code for each in found.workarounds] == ["net.compile(backend='eager')"]


def test_an_error_of_the_wrapper_is_reproduced(triage):
    script = (
        "import torch\nnet = torch.compile(torch.nn.Sequential(torch.nn.ReLU()), backend='eager')\n"
        "net(torch.ones(2))\nfirst = net[0]\n"
    )
    found, _ = triage(script, torch="2.6.0", title="A compiled Sequential can't be indexed", matrix=["2.6.0"])
    assert (found.status, found.kind, found.layer) == ("reproduced", "error", "dynamo")
    assert "'OptimizedModule' object is not subscriptable" in found.evidence


REWORDINGS = {
    "renamed": lambda script: script.replace("tally", "rotate_half_cuda"),
    "commented": lambda script: script.replace(":\n", ':  # works on "cuda" in bfloat16, if is_compiling\n'),
    "with unused code": lambda script: (
        script
        + "\ndef test(model, loader):\n    import vllm\n    return model.half().cuda(loader, missing)\n"
        '\ndef main():\n    """Uses torch.compile(fullgraph=True) on "cuda"."""\n'
        "    torch.compiler.is_compiling()\n"
    ),
}
SCRIPTS = {
    "an error": TAGS,
    "a wrong result": (
        "import torch\n\ndef tally(x):\n    return x * 3\n\n"
        "torch.compile(tally, backend=lambda g, _: lambda *a: [g(*a)[0] * 1.01])(torch.rand(9))\n"
    ),
    "no bug": TAGS.replace("map(abs, tags)", "tags"),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_rewording_a_script_changes_no_verdict(triage, name):
    script = reworded = SCRIPTS[name]
    for reword in REWORDINGS.values():
        reworded = reword(reworded)
    verdicts = [triage(each, torch="2.5.1")[0] for each in (script, reworded)]
    first, second = ((v.status, v.kind, v.layer, v.changes, len(v.workarounds)) for v in verdicts)
    assert first == second
    assert first[0] == ("not-reproduced" if name == "no bug" else "reproduced")


def test_a_wrong_result_with_no_failing_line_gets_the_line_that_cures_it(triage):
    script = (
        "import collections, torch\n\nrecent = collections.deque(maxlen=2)\n\n"
        "def total(x):\n    recent.append(x)\n    return sum(recent)\n\n"
        'total = torch.compile(total, backend="eager")\n'
        "for step in range(4):\n    total(torch.full((1,), float(step)))\n"
    )
    found, comment = triage(script, title="torch.compile gives a wrong result")
    assert (found.status, found.kind) == ("reproduced", "wrong-result")
    assert [(each.verified, each.disables_compile) for each in found.workarounds] == [(True, False)]
    assert "torch._dynamo.disable(lambda: recent.append(x))()" in comment


def test_a_guard_is_never_traced_to_the_harness(triage):
    script = (
        "import torch\n\ntorch._dynamo.config.error_on_recompile = True\n"
        'f = torch.compile(lambda x: x.sin(), backend="eager", dynamic=True)\n'
        "f(torch.ones(4))\nf(torch.ones(1))\n"
    )
    found, comment = triage(script, title="torch.compile recompiles", torch="2.5.1")
    assert found.design.kind == "size 0 or 1" and "events.py" not in comment


@pytest.mark.parametrize(
    ("quoted", "status", "said"),
    [
        (IN_TAGS, "reproduced", "Seen with made-up data."),
        (
            "torch._dynamo.exc.InternalTorchDynamoError: KeyError: 'tags'",
            "needs-repro",
            "NotImplementedError",
        ),
    ],
    ids=["its error", "another error"],
)
def test_an_input_of_unknown_shape_is_guessed_and_the_comment_says_what_came_of_it(
    triage, quoted, status, said
):
    found, comment = triage(TAGS.replace("torch.ones(2)", "batch"), f"```\n{quoted}\n```", torch="2.5.1")
    assert found.status == status and said in comment and "batch = torch.randn((8, 8))" in comment
