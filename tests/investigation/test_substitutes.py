"""What stands for a file, a download, an input or memory that only the reporter has."""

from datetime import UTC, date, datetime

import pytest

from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.reading.shapes import described_tensors
from workers.environments.releases import Release
from workers.schema.observation import Error, Observation, Run
from workers.schema.triage import DescribedTensor, Job, Matrix, ReportedEnvironment
from workers.script.repairs import next_repairs, repaired
from workers.search.guesses import likely_releases


def stopped(kind, line, message=""):
    error = Error(stage="script", chain=[kind], message=message, script_line=line, user_line=line)
    return Observation(eager=Run(ended="raised", error=error))


def tries(script, seen, *tensors):
    job = Job(snippet=script, tensors=tensors)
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
        ("img has shape (100000, 100000)", []),
        ("Conv2d(3, 8, kernel_size=(3, 3))", []),
    ],
)
def test_shapes_are_read_as_people_write_them(text, expected):
    found = described_tensors(text, ["img", "ids"])
    assert [(tensor.name, tensor.shape, tensor.dtype) for tensor in found] == expected


@pytest.mark.parametrize(("words", "is_run"), [("Any input of shape (2, 5) does it.", True), ("", False)])
def test_a_script_without_its_input_runs_only_if_the_issue_describes_one(words, is_run):
    body = (
        f"{words}\n```python\nimport torch\ntorch.compile(torch.sin)(batch)\n```\n```\nKeyError: 'sin'\n```"
    )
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


def test_a_tensor_of_unknown_shape_is_not_made_up():
    assert tries("x = torch.load('x.pt')", stopped("FileNotFoundError", 1)) == []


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
