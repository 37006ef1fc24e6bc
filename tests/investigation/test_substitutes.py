"""Tests the repairs that replace a file, a download, an input or memory that only the reporter has."""

from datetime import UTC, date, datetime
from typing import get_args

import pytest

from bot.jobs import plan
from bot.reading.mentions import described_tensors
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from testkit.fake_executor import FakeExecutor, failing, passing, releases
from workers.environments.releases import Release
from workers.schema.observation import Error, Observation, Run
from workers.schema.triage import (
    DescribedTensor,
    Job,
    Matrix,
    Repair,
    RepairName,
    ReportedEnvironment,
    ReportedFailure,
)
from workers.script.devices import move_to_cpu, wants_gpu
from workers.script.repairs import name_and_change, next_repairs, repaired
from workers.search.investigate import investigate
from workers.search.plan import likely_releases


def stopped(kind, line, message=""):
    error = Error(stage="script", chain=[kind], message=message, script_line=line, user_line=line)
    return Observation(eager=Run(ended="raised", error=error))


def tries(script, seen, *tensors, failure=None):
    job = Job(snippet=script, tensors=tensors, failure=failure)
    return [repaired(script, [repair]) for repair in next_repairs(script, [], seen, job, lambda name: [])]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("net(img)  # img: half tensor of shape [B, 3, 8, 8]", [("img", (4, 3, 8, 8), "float16")]),
        (
            "`ids` is a long tensor of size (2, 7) and `img` has shape torch.Size([5])",
            [("ids", (2, 7), "int64"), ("img", (5,), "float32")],
        ),
        (
            "(*(FakeTensor(..., size=(s0, 6), dtype=torch.bool), FakeTensor(..., size=(3,))), **{})",
            [(None, (4, 6), "bool"), (None, (3,), "float32")],
        ),
        ("net(ids)  # ids: LongTensor [2, 16]", [("ids", (2, 16), "int64")]),
        ("net(img)  # (2, 3)", [("img", (2, 3), "float32")]),
        ("net(img, ids)  # ids: [2, 16]", [("ids", (2, 16), "float32")]),
        ("`img` is a 3x8x8 float16 tensor", [("img", (3, 8, 8), "float16")]),
        (
            "`img` and `ids` are tensors of shape (2, 5)",
            [("img", (2, 5), "float32"), ("ids", (2, 5), "float32")],
        ),
        (
            "`img` has shape (8, 4), and `ids` is a bool tensor of the same shape.",
            [("img", (8, 4), "float32"), ("ids", (8, 4), "bool")],
        ),
        ("Eager: [1, 2] on 2x4 GPUs of the same size", []),
        ("net(img[0], (2, 3))", []),
        ("for row in range(img.shape[0] * ids.size(1)):", []),
        ("img.shape == (2, 3)", [("img", (2, 3), "float32")]),
        ("img has shape (100000, 100000)", []),
        ("Conv2d(3, 8, kernel_size=(3, 3))", []),
    ],
)
def test_shapes_are_read_as_people_write_them(text, expected):
    found = described_tensors(text, ["img", "ids"])
    assert [(tensor.name, tensor.shape, tensor.dtype) for tensor in found] == expected


@pytest.mark.parametrize(
    ("words", "is_run"),
    [("Any input of shape (2, 5) does it.", True), ("`KeyError: 'sin'`", True), ("It is wrong.", False)],
)
def test_a_script_without_its_input_runs_if_the_issue_describes_one_or_quotes_an_error(words, is_run):
    body = f"{words}\n```python\nimport torch\ntorch.compile(torch.sin)(batch)\n```"
    report = read_issue(Issue(title="torch.compile fails", body=body))
    assert isinstance(plan(report, Matrix()), Job) is is_run


def test_an_input_gets_its_own_shape_before_any_other():
    script, seen = "import torch\nf(ids)", stopped("NameError", 2, "name 'ids' is not defined")
    own, other = DescribedTensor(name="ids", shape=(2,), dtype="int64"), DescribedTensor(shape=(9,))
    assert tries(script, seen, other, own) == [
        "import torch\nids = torch.randint(0, 2, (2,), dtype=torch.int64)\nf(ids)"
    ]
    assert tries(script, seen, other) == ["import torch\nids = torch.randn((9,))\nf(ids)"]


def test_a_checkpoint_is_skipped_up_to_its_use_and_no_line_moves():
    script = """\
def main():
    with open("best.pt", "rb") as file:
        saved = torch.load(file)
    net = Net()
    state = {key[7:]: value
             for key, value in saved.items()}
    net.load_state_dict(state)
    run(net)"""
    [edited] = tries(script, stopped("FileNotFoundError", 2))
    running = {number: line.strip() for number, line in enumerate(edited.split("\n"), 1) if "#" not in line}
    assert running == {1: "def main():", 4: "net = Net()", 8: "run(net)"}
    compile(edited, "repro.py", "exec")


@pytest.mark.parametrize(
    ("line", "made_up"),
    [
        ("x = torch.load('x.pt').float()", "x = torch.randn((2, 3)).float()"),
        ("x = np.load('x.npy')", "x = torch.randn((2, 3)).numpy()"),
        ("x = PIL.Image.open('cat.jpg')", 'x = PIL.Image.linear_gradient("L").convert("RGB")'),
    ],
)
def test_a_missing_file_is_made_up_only_on_the_failing_line(line, made_up):
    found = tries(f"{line}\n{line}", stopped("FileNotFoundError", 2), DescribedTensor(shape=(2, 3)))
    assert found == [f"{line}\n{made_up}"]


def test_a_tensor_of_unknown_shape_is_made_up_only_if_a_quoted_error_can_check_the_guess():
    script, seen = "x = np.loadtxt('x.csv')", stopped("FileNotFoundError", 1)
    assert tries(script, seen) == []
    quoted = ReportedFailure(type="KeyError", message="3")
    assert tries(script, seen, failure=quoted) == ["x = torch.randn((8, 8)).numpy()"]


@pytest.mark.parametrize(("ended", "expected"), [("finished", ["y = f(x)\n"]), ("raised", [])])
def test_an_end_that_runs_only_when_compiled_is_cut(ended, expected):
    eager = stopped("AttributeError", 2).eager.model_copy(update={"calls": 1})
    seen = Observation(eager=eager, compiled=Run(ended=ended))
    assert tries("y = f(x)\nsaved = y.grad_fn.saved_tensors\nprint(saved)\n", seen) == expected


def test_only_a_choice_of_weights_is_turned_off():
    script = "a = resnet18(weights=ResNet18_Weights.DEFAULT)\nb = torch.bincount(x, weights=w)"
    assert tries(script, stopped("URLError", 1)) == [script.replace("ResNet18_Weights.DEFAULT", "None")]


def test_a_config_is_shrunk_only_at_the_memory_limit():
    script = "import transformers as t\nm = t.LlamaModel(t.LlamaConfig(hidden_size=8192, use_cache=False))"
    [edited] = tries(script, Observation(not_run="memory-limit"))
    assert "LlamaConfig(hidden_size=64, use_cache=False, num_hidden_layers=2," in edited
    assert tries(script, Observation(not_run="time-limit")) == []


def test_export_is_called_by_its_present_name():
    seen = stopped("TypeError", 1, "'module' object is not callable")
    assert tries("torch.export(net, (x,))", seen) == ["torch.export.export(net, (x,))"]


@pytest.mark.parametrize(("filed", "near"), [(date(2022, 1, 1), []), (date(2023, 12, 1), ["2.2.0"])])
def test_an_issue_older_than_every_release_starts_at_the_oldest(filed, near):
    releases = [
        Release(f"2.{minor}.0", datetime(2022 + minor, 1, 1, tzinfo=UTC), frozenset()) for minor in (2, 3, 4)
    ]
    job = Job(snippet="", environment=ReportedEnvironment(date=filed))
    assert likely_releases(job, "torch", releases, None) == (["2.2.0", "2.3.0", "2.4.0"], near)


@pytest.mark.parametrize(
    ("line", "made_up"),
    [
        (
            "d = datasets.MNIST('.', download=True, transform=T)",
            'd = __import__("torchvision").datasets.FakeData(256, (1, 28, 28), transform=T)',
        ),
        (
            "m = torch.hub.load('pytorch/vision:v0.10.0', 'resnet18', pretrained=True)",
            """m = __import__("torchvision").models.get_model('resnet18', pretrained=False)""",
        ),
    ],
)
def test_torchvision_makes_what_it_would_download(line, made_up):
    assert tries(line, stopped("URLError", 1)) == [made_up]


def test_only_the_outer_loops_of_a_slow_script_are_cut():
    script = """\
class Net:
    def forward(self):
        for layer in range(12): ...
for epoch in tqdm(range(1, EPOCHS)):
    for row in range(64): ..."""
    timed_out = Observation(eager=Run(ended="timed-out"))
    assert tries(script, timed_out) == [script.replace("EPOCHS)", "EPOCHS)[:3]")]


def test_a_process_group_is_started_for_a_script_that_has_none():
    seen = stopped("ValueError", 2, "Default process group has not been initialized, please make sure")
    [edited] = tries("import torch\nnet = DDP(net)", seen)
    assert edited.split("\n")[1].endswith('init_process_group("gloo")')
    assert tries(edited, seen) == []


def test_every_kind_of_repair_is_in_the_table_and_can_be_worded():
    for kind in get_args(RepairName):
        name, change = name_and_change(Repair(kind=kind, subject="{x}", line=3, source="here"))
        assert name and change


@pytest.mark.parametrize("device", ["mps", "xpu:0", "hpu"])
def test_another_vendors_device_is_moved_to_the_cpu(device):
    script = f"torch.ones(1, device='{device}')"
    assert (wants_gpu(script), move_to_cpu(script)[0]) == (True, "torch.ones(1, device='cpu')")


TRACED_DEPENDENCY = """\
pip list says `packaging 26.4`, and I use pluggy==1.5.0. torch 2.6.0.
```python
import torch
torch.compile(torch.sin)(torch.ones(1))
```
```
Traceback (most recent call last):
  File "/v/site-packages/pluggy/_hooks.py", line 1, in call
  File "/v/site-packages/torch/_dynamo/exc.py", line 3, in unimplemented
torch._dynamo.exc.Unsupported: cannot trace this

from user code:
   File "/v/site-packages/packaging/version.py", line 4, in parse
```"""


@pytest.mark.parametrize(("offered", "added"), [("26.4", ["packaging==26.4"]), ("27.0", [])])
def test_the_reporters_release_of_a_traced_package_is_tried(offered, added):
    def behave(experiment):
        return failing() if any("packaging" in each for each in experiment.cell.companions) else passing()

    executor = FakeExecutor(behave, torch=releases(["2.6.0"]))
    executor.find_wheel = lambda name, version, date, python: f"{name}=={offered}"
    work = plan(read_issue(Issue(title="torch.compile fails", body=TRACED_DEPENDENCY)), Matrix())
    found = investigate(work, executor, lambda progress: None)
    assert (found.status == "reproduced", found.added) == (bool(added), added)
