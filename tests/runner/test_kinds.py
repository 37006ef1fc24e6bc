"""One whole investigation of each kind, on real torch."""

import pytest

from testkit.fake_executor import job
from workers.schema.triage import Cell, ReportedFailure
from workers.search.executor import Experiment
from workers.verdict.judge import Judge

pytestmark = pytest.mark.torch

WITH_BACKEND = """\
import ctypes, time
import torch

def faulty(graph, inputs):
    def run(*arguments):
        if torch.__version__ >= "2.6":
            {fault}
        return graph(*arguments)
    return run

print(torch.compile(lambda x: x * 2, backend=faulty)(torch.ones(3)))
"""
RECOMPILES = """\
import torch

@torch.compile(backend="aot_eager")
def decay(x, rate):
    return x * rate

for epoch in range(6):
    decay(torch.ones(2), 0.9**epoch + 0.01)
"""
BREAKS = """\
import torch

def flag_rows(table):
    flags = torch.empty(0, dtype=torch.bool)
    torch.any(table > 3, dim=0, out=flags)
    return flags

torch.compile(flag_rows, backend="eager")(torch.arange(24).reshape(2, 3, 4))
"""
REGRESSION = ("2.6.0", "2.5.1", "2.6.0", None)
# kind: (script, reported, last_good, first_bad, fixed_in)
KINDS = {
    "error": (WITH_BACKEND.format(fault="raise LookupError('no kernel')"), *REGRESSION),
    "wrong-result": (WITH_BACKEND.format(fault="return [torch.zeros(3)]"), *REGRESSION),
    "crash": (WITH_BACKEND.format(fault="ctypes.string_at(0)"), *REGRESSION),
    "graph-break": (BREAKS, *REGRESSION),
    "recompile": (RECOMPILES, "2.5.1", None, None, "2.6.0"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kind(runner, python, kind):
    script, reported, *boundary = KINDS[kind]
    work = job(reported, script, ReportedFailure(kind=kind), python, versions={"torch": ["2.5.1", "2.6.0"]})
    found = runner.investigate(work, lambda progress: None)
    assert (found.status, found.kind) == ("reproduced", kind), found.why
    assert [found.last_good, found.first_bad, found.fixed_in] == boundary


def test_hang(make_runner, python):
    script = WITH_BACKEND.format(fault="time.sleep(3600)")
    work = job("2.6.0", script, ReportedFailure(kind="hang"), python, versions={"torch": ["2.6.0"]})
    found = make_runner(trial_seconds=4).investigate(work, lambda progress: None)
    assert (found.status, found.kind) == ("reproduced", "hang")
    assert "stopped at the limit, 4 s later" in found.evidence
    assert found.evidence.endswith("line 7 in run")


def test_a_start_that_takes_most_of_the_limit_is_no_hang(make_runner, python):
    script = f"import time\ntime.sleep(3)\n{WITH_BACKEND.format(fault='time.sleep(2)')}"
    cell = Cell(python=python, device="cpu", packages={"torch": "2.6.0"})
    seen = (
        make_runner(trial_seconds=5)
        .observe(Experiment(script, {}, cell, side_effects=False), print)
        .observation
    )
    assert Judge("hang", lambda failure: True).outcome(seen)[0] == "good"
