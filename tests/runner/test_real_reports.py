"""Scripts as people file them, which only a run can repair, and the trace of their failure."""

import json
import zipfile

import pytest

from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from tests.runner.test_commands import EXAMPLE, command
from tests.runner.test_verdicts import NO_GPU
from workers.schema.triage import Matrix

pytestmark = pytest.mark.torch

FAILS = "torch.compile(lambda x: print(x), backend='eager', fullgraph=True)"
ERROR = "torch._dynamo.exc.Unsupported: builtin: print"
SCRIPTS = {
    "import": f"with FakeTensorMode():\n    pass\nCompileCounterWithBackend('eager')\n{FAILS}(torch.ones(1))",
    "uncomment": f"f = abs\n# Uncomment to see it fail:\n# f = {FAILS}\nf(torch.ones(1))",
    "input": f"{FAILS}(batch)  # batch has shape (2, 3)",
    "no-checkpoint": f"torch.nn.ReLU().load_state_dict(torch.load('best.pt'))\n{FAILS}(torch.ones(1))",
    "random-weights": (
        "def build(pretrained):\n    return pretrained and torch.hub.load_state_dict_from_url('http://w.invalid/w')\n"
        f"build(pretrained=True)\n{FAILS}(torch.ones(1))"
    ),
    "ranks": f"torch.distributed.init_process_group('gloo')\n{FAILS}(torch.ones(1))",
}


def triage(runner, python, title, body):
    report = read_issue(Issue(title=title, body=f"{body}\n\nPyTorch version: 2.5.1\n{NO_GPU}"))
    return runner.investigate(
        plan(report, Matrix(python=python, versions={"torch": ["2.5.1"]})), lambda step: None
    )


@pytest.mark.parametrize("repair", SCRIPTS)
def test_a_run_leads_the_repair(runner, python, repair):
    found = triage(
        runner,
        python,
        "torch.compile fails",
        f"```python\nimport torch\n{SCRIPTS[repair]}\n```\n```\n{ERROR}\n```",
    )
    assert (found.status, {each.kind for each in found.repairs}) == ("reproduced", {repair}), found.why
    assert found.changes


def test_memory_is_measured_against_eager(runner, python):
    script = """\
import torch

def hoarding(graph, inputs):
    return lambda *arguments: torch.ones(10**8).sum() and graph(*arguments)

torch.compile(lambda x: x + 1, backend=hoarding)(torch.ones(1))
"""
    found = triage(
        runner, python, "torch.compile uses much more memory than eager", f"```python\n{script}```"
    )
    assert (found.status, found.kind) == ("reproduced", "memory"), found.why
    assert 3.5e8 < min(found.measurement.amounts) - max(found.measurement.other_amounts) < 5e8


def test_the_trace_has_the_log_and_tlparses_report(tmp_path):
    result = command(
        "triage", EXAMPLE, "--json", "--versions", "torch=2.5.1", "--trace", str(tmp_path / "a.zip")
    )
    assert json.loads(result.stdout)["status"] == "reproduced"
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert b"dynamo_start" in archive.read("trace.log") and b"repro.py" in archive.read("index.html")
