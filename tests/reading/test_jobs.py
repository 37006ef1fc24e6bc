"""Which issues get a job, and with what script: words may rank scripts, but never stop one from running."""

import pytest

from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Comment, Issue, Report
from workers.schema.triage import Job, Matrix

SCRIPT = "import torch\ndef f(x):\n    return x + 1\nprint(torch.compile(f)(torch.ones(2)))\n"
DEFINITIONS = "import torch\ndef f(x):\n    return x + 1\n"


def fenced(code):
    return f"```python\n{code}```\n"


def planned(title, body, *comments):
    issue = Issue(title=title, body=body, comments=[Comment(body=text, author="bob") for text in comments])
    return plan(read_issue(issue), Matrix())


def read_script(code):
    return read_issue(Issue(title="It fails", body=fenced(code)))


@pytest.mark.parametrize("complaint", ["It fails.", "The result is wrong.", "```\ntensor([0., 0.])\n```", ""])
@pytest.mark.parametrize(
    "title",
    [
        "add with alpha under torch.compile",
        "Faster R-CNN under torch.compile",
        "torch.compile and the example in the documentation",
        "Is this expected?",
        "What torch.compile returns for an empty tensor",
        "A slow tokenizer in a compiled function",
        "`slow` as an argument's name",
        "Feature maps of a compiled model",
    ],
)
def test_a_title_does_not_stop_a_script(title, complaint):
    assert planned(title, fenced(SCRIPT) + complaint).snippet == SCRIPT


ASKING = [
    ("[Feature] Compile sets too", ""),
    ("How do I keep the cache between runs?", ""),
    ("Add support for a progress bar", ""),
    ("Add a progress bar", "It would be nice to have one."),
    ("A progress bar", "### The feature, motivation and pitch\n\nI want one."),
]
SLOW = [
    ("torch.compile is very slow", "```\neager 3 us, compiled 20 us\n```"),
    ("Performance drops with torch.compile", "### Error logs\n\nThere is no error."),
    ("torch.compile on small inputs", "It is three times slower than eager."),
]


@pytest.mark.parametrize(("title", "words"), ASKING)
def test_a_request_or_a_question_is_only_labelled(title, words):
    assert planned(title, fenced(SCRIPT) + words).status == "labelled"


@pytest.mark.parametrize(("title", "words"), SLOW)
def test_slowness_is_measured_if_there_is_a_script(title, words):
    assert planned(title, fenced(SCRIPT) + words).failure.kind == "slow"
    assert planned(title, f"With torch.compile. {words}").status == "labelled"


@pytest.mark.parametrize("complaint", ["Today it raises.", "It gives wrong results.", "It doesn't work."])
@pytest.mark.parametrize(("title", "words"), ASKING)
def test_a_request_is_run_if_it_also_reports_a_failure(title, words, complaint):
    assert isinstance(planned(title, f"{fenced(SCRIPT)}{words}\n\n{complaint}"), Job)


@pytest.mark.parametrize(
    "code",
    [
        "torch.compiler.compile(f)(torch.ones(1))",
        "import torch as th\nth.compile(f)(th.ones(1))",
        "from torch import nn, compile as jit\njit(f)(torch.ones(1))",
        "from torch.compiler import (\n    compile,\n)\ncompile(f)(torch.ones(1))",
        "from torch import compiler\ncompiler.compile(f)(torch.ones(1))",
        "from torch._dynamo import optimize\noptimize('eager')(f)(torch.ones(1))",
        "import torch._dynamo as td\ntd.optimize('eager')(f)(torch.ones(1))",
        "jit = torch.compile\njit(f)(torch.ones(1))",
        "net = torch.nn.ReLU()\nnet.compile()\nnet(torch.ones(1))",
        "net = torch.nn.ReLU()\nnet.compile(\n    options={},\n)\nnet(torch.ones(1))",
    ],
)
def test_every_entry_point_counts(code):
    assert planned("Is this expected?", fenced(f"{DEFINITIONS}{code}\n")).snippet == f"{DEFINITIONS}{code}\n"


@pytest.mark.parametrize(
    "code",
    [
        "f(1)  # no torch.compile here",
        "print('torch.compile(f)')",
        "compile('1', 'a', 'eval')",
        "f(torch_compile=False)",
    ],
)
def test_comments_and_strings_compile_nothing(code):
    assert planned("It fails", fenced(f"{DEFINITIONS}{code}\n")).status == "ignored"


@pytest.mark.parametrize(
    "lead",
    [
        "The result should be 2:",
        "I use a lambda instead:",
        "### Environment",
        "With my implementation:",
        "### Root cause",
    ],
)
def test_the_words_before_the_only_script_do_not_stop_it(lead):
    code = "print(torch.compile(lambda x: x + 1)(torch.ones(2)))\n"
    fragment = fenced("y = torch.compile(model)\ny(batch)\n")
    for body in (f"{lead}\n{fenced(code)}", f"It fails at\n{fragment}\n{lead}\n{fenced(code)}"):
        assert planned("It fails", body).snippet == f"import torch\n\n{code}"


def test_the_first_call_is_joined_whatever_is_said_of_it():
    body = (
        f"{fenced(DEFINITIONS + 'g = torch.compile(f)' + chr(10))}It should be 2:\n{fenced('g(1)' + chr(10))}"
    )
    assert planned("Wrong result", body).snippet.endswith("g = torch.compile(f)\n\ng(1)\n")


def test_the_only_script_is_run_though_a_reply_asks_to_try_it():
    assert planned("torch.compile fails", "Always.", f"Me too, try this:\n{fenced(SCRIPT)}").snippet == SCRIPT


def test_a_fix_does_not_replace_a_script_that_lacks_a_name():
    own, cure = fenced(SCRIPT.replace("torch.ones(2)", "batch")), f"My workaround:\n{fenced(SCRIPT)}"
    assert planned("It fails", own + cure).status == "needs-repro"
    assert planned("It fails", own, cure).status == "needs-repro"


def test_of_two_variants_the_one_in_the_traceback_is_run():
    failing = SCRIPT.replace("x + 1", "x.item()")
    traceback = '```\n  File "a.py", line 3, in f\n    return x.item()\nRuntimeError: no\n```'
    assert planned("It fails", fenced(SCRIPT) + fenced(failing) + traceback).snippet == failing


@pytest.mark.parametrize(
    "unused",
    [
        "def test(model, loader):\n    return model(loader)",
        "def test():\n    torch.compile(f)(1)",
        "def main():\n    train(transformers.pipeline())",
        "@torch.no_grad()\ndef evaluate():\n    return helper()\ndef helper():\n    return missing",
        "class Net(torch.nn.Module):\n    def forward(self):\n        return missing",
        "import unittest\ndef test(model):\n    return missing\nunittest.main()",
        "class Net(torch.nn.Module):\n    def test(self):\n        return missing\nNet()",
    ],
)
def test_what_nothing_reaches_is_left_alone(unused):
    report = read_script(f"{SCRIPT}{unused}\n")
    assert (report.undefined_names, report.repairs) == ([], [])


@pytest.mark.parametrize(
    "reached",
    [
        "def g():\n    return missing\ndef h():\n    return g()\nh()",
        "def g(a=missing):\n    pass",
        "class Net:\n    size = missing",
        "class Net(torch.nn.Module):\n    def forward(self):\n        return missing\nNet()()",
        "class Data(torch.utils.data.Dataset):\n    def collate(self):\n        return missing\nData()",
        "@torch.library.register_fake('a::b')\ndef _(x):\n    return missing",
    ],
)
def test_an_undefined_name_that_may_be_reached_is_asked_for(reached):
    assert read_script(f"{SCRIPT}{reached}\n").undefined_names == ["missing"]


@pytest.mark.parametrize(
    "code",
    [
        "torch.manual_seed(0)\ndef check():\n    torch.compile(f)(1)",
        "g = torch.compile(f)\ndef check():\n    g(1)",
        "g = torch.compile(backend='eager')(f)\ndef check():\n    g(1)",
        "@torch.compile\ndef g(x):\n    return x\ndef check():\n    g(1)",
        "net = torch.nn.ReLU()\nnet.compile()\nnet.eval()\ndef check():\n    net(1)",
        "def build():\n    return torch.compile(f)\ndef check():\n    build()(1)\ndef main():\n    pass",
    ],
)
def test_the_function_that_would_compile_is_called_whatever_its_name(code):
    assert read_script(f"{DEFINITIONS}{code}\n").repairs == ["Added a call, since nothing made it: check()"]


@pytest.mark.parametrize(
    ("comment", "torch", "error"),
    [
        ("# torch 2.4.1", "2.4.1", None),
        ("# KeyError: 'a'", None, "KeyError"),
        ("# segfault, hangs", None, None),
    ],
)
def test_a_comment_only_gives_what_the_post_lacks(comment, torch, error):
    job = planned("It fails", fenced(f"{SCRIPT}{comment}\n"))
    assert (job.environment.torch, job.failure.kind, job.failure.type) == (torch, "error", error)
    job = planned("It fails", fenced(f"{SCRIPT}{comment}\n") + "On torch 2.6.0:\n\nValueError: no")
    assert (job.environment.torch, job.failure.type) == ("2.6.0", "ValueError")


@pytest.mark.parametrize(
    ("words", "is_hang"),
    [
        ("inductor freezes constants", False),
        ("inductor freezes `self.scale`", False),
        ("It never returns a tuple", False),
        ("I am completely stuck", False),
        ("The loss is stuck at 12", False),
        ("A buffer is stuck at the old value", False),
        ("The counter gets stuck on its first value", False),
        ("Gradients stuck at zero", False),
        ("Compilation is stuck at the first iteration", True),
        ("It is stuck at 99%", True),
        ("It gets stuck on computing the result", True),
        ("torch.compile freezes", True),
        ("It freezes on the second call", True),
        ("It freezes my machine", True),
        ("The call never returns.", True),
        ("I found it gets stuck", True),
    ],
)
def test_hang(words, is_hang):
    for job in (planned(words, fenced(SCRIPT)), planned("Look", fenced(SCRIPT) + words)):
        assert (job.failure is not None and job.failure.kind == "hang") == is_hang


@pytest.mark.parametrize(
    ("words", "is_intermittent"),
    [
        ("It is flaky.", True),
        ("It intermittently fails.", True),
        ("It sometimes fails.", True),
        ("It fails in one run of three.", True),
        ("It fails 2 out of 10 times.", True),
        ("It crashes randomly.", True),
        ("It doesn't fail every time.", True),
        ("It fails on a random input.\n\n[pip3] flake8==6.1.0", False),
        ("Dimension 1 in 2.5.1 fails.", False),
    ],
)
def test_intermittent(words, is_intermittent):
    assert planned("Look", fenced(SCRIPT) + words).intermittent == is_intermittent


@pytest.mark.parametrize(
    ("words", "has_gpu"),
    [
        ("PyTorch version: 2.5.1+cu124\nIs CUDA available: True", True),
        ("PyTorch version: 2.5.1+cu124\nIs CUDA available: False\nGPU 0: Tesla T4", False),
        ("PyTorch version: 2.5.1+xpu\nIs CUDA available: False\nIs XPU available: True", True),
        ("Is CUDA available: False\nIs XPU available: False\nROCM used to build PyTorch: N/A", False),
        ("Is CUDA available: False\n\nI run it on MPS.", True),
        ("- PyTorch version (GPU?): 2.5.1+cu124 (True)", True),
        ("- PyTorch version (GPU?): 2.5.1+cu124 (False)", False),
        ("torch 2.5.1 on an A100", True),
        ("torch 2.5.1+cpu", False),
        ("torch 2.5.1+cpu with `device='xpu'`", True),
        ("torch 2.5.1+cpu with `device = 'mps' if mac else 'cpu'`", False),
        ("torch 2.5.1+cu124", None),
    ],
)
def test_has_gpu(words, has_gpu):
    assert planned("It fails", fenced(SCRIPT) + words).environment.has_gpu is has_gpu


@pytest.mark.parametrize(
    "words",
    [
        "[pip3] torchaudio==2.5.1\n[pip3] torchvision==0.20.1",
        "[conda] torchaudio    2.5.1    pypi_0    pypi\n[conda] torchvision    0.20.1    pypi_0    pypi",
        "pip install torch==2.5.1 torchvision==0.20.1 torchaudio==2.5.1",
        "I use torchvision 0.20.1 and torchaudio 2.5.1.",
        "Successfully installed torchaudio-2.5.1 torchvision-0.20.1",
    ],
)
def test_torchvision_and_torchaudio(words):
    packages = planned("It fails", fenced(SCRIPT) + words).environment.packages
    assert packages == {"torchvision": "0.20.1", "torchaudio": "2.5.1"}


def test_a_report_stored_without_the_newer_fields_loads():
    report = Report.model_validate_json('{"is_compile": true, "environment": {"torch": "2.5.1"}}')
    assert (report.intermittent, report.environment.has_gpu) == (False, None)


@pytest.mark.parametrize(
    ("arguments", "called"),
    [
        ('"a,b", [pytest.param(1, 2, id="first"), (3, 4)]', [(1, 2), (3, 4)]),
        ('("a", "b"), [(1, 2)], ids=["first"]', [(1, 2)]),
        ('["a", "b"], [subtest((1, 2), name="first")]', [(1, 2)]),
    ],
)
def test_a_parametrized_test_is_called_with_each_of_its_values(arguments, called):
    test = f"import pytest, torch\n@pytest.mark.parametrize({arguments})\n"
    test += "def test_it(a, b):\n    torch.compile(torch.add)(a, b)\n"
    loop, calls = "\n".join(read_script(test).snippet.strip().split("\n")[-2:]), []
    exec(loop, {"test_it": lambda *values: calls.append(values)})
    assert calls == called
