"""All that needs a GPU."""

import os
import socket

import pytest
from packaging.version import Version

from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.sources import load_issue
from testkit import samples
from testkit.deployment import environment, least_settings
from testkit.github_server import GitHub
from testkit.processes import ROOT, Processes, serve_in_thread, wait_until
from workers.execution.doctor import check_gpu_templates, run_checks
from workers.sandbox.choice import check_driver
from workers.sandbox.landlock import Landlock, why_unavailable
from workers.schema.triage import Cell, Override
from workers.search.executor import Experiment
from workers.verdict.judge import Judge

WRONG_RESULT = """\
import torch

def off_by_one(graph, inputs):
    return lambda *arguments: [result + 1 for result in graph(*arguments)]

print(torch.compile(lambda x: x.sin() * 2, backend=off_by_one)(torch.ones(4, device="{device}")))
"""
TRITON = """\
import torch, triton, triton.language as tl

@triton.jit
def double(source, target, N: tl.constexpr):
    tl.store(target + tl.arange(0, N), 2 * tl.load(source + tl.arange(0, N)))

def f(x):
    y = torch.empty_like(x)
    double[(1,)](x, y, N=16)
    return y.softmax(0)

torch.compile(f, fullgraph=True)(torch.randn(16, device="cuda"))
"""
OVERWRITTEN = """\
import torch

step = torch.compile(lambda x: x * 2, mode="reduce-overhead")
results = [step(torch.ones(4, device="cuda")) for _ in range(4)]
print(results)
"""
PARTLY_EMPTY = """\
import torch

def f(x):
    y = torch.empty(2, len(x), device="{device}")
    y[0] = x.sin()
    return y

torch.compile(f)(torch.randn(4096, device="{device}"))
"""
OWN_CAPTURE = """\
import torch

f, x = torch.compile(lambda x: x.sin() + 1), torch.ones(16, device="cuda")
with torch.cuda.stream(torch.cuda.Stream()):
    f(x)
torch.cuda.synchronize()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    y = f(x)
graph.replay()
torch.testing.assert_close(y, x.sin() + 1)
"""
RANKS = """\
import torch, torch.multiprocessing as mp

def rank(number):
    torch.compile(torch.sin, backend="eager")(torch.ones(4, device="{device}"))

if __name__ == "__main__":
    torch.cuda.is_available()
    {before}
    mp.spawn(rank, nprocs=2)
"""
MATMUL = """\
import torch

{before}
x = torch.randn(64, 64, device="{device}", dtype=torch.{dtype})
torch.compile(lambda x: (x @ x).sin(), {arguments})(x)
"""
CANARIES = """\
import glob, os, socket, torch
torch.ones(1, device="{device}")
actions = [lambda: open({file!r}), lambda: socket.create_connection({address})]
for action in [*actions, lambda: open("/dev/canary", "w")]:
    try:
        action()
    except OSError:
        print("refused")
print(os.getuid() != 0, len(glob.glob("/dev/nvidia[0-9]*")), "CANARY" in os.environ)
"""


def trial(runner, matrix, script, **more):
    cell = Cell(
        python=runner.own.python,
        device=matrix.device,
        packages={"torch": runner.own.releases["torch"].version},
    )
    return runner.observe(Experiment(script, {}, cell, **more), lambda activity: None)


def outcome(result):
    return Judge(None, lambda failure: True).outcome(result.observation)[0]


def test_a_wrong_result_from_the_webhook_to_the_comment(runner, matrix, tmp_path):
    github, processes = GitHub(key := samples.new_key()), Processes(tmp_path)
    server, github.address = serve_in_thread(github.app)
    settings = environment(
        least_settings(tmp_path, key, github) | {"DEVICE": matrix.device, "HUB_URL": "off"}
    )
    github.configs[samples.REPOSITORY] = "follow_ups: []"
    try:
        for line in (["web", "--port", str(processes.port)], ["control"], ["clock"]):
            processes.start_command(*line, env=settings)
        processes.wait_for_web()
        processes.start_command("worker", "--interpreter", runner.own.program, env=settings)
        issue = github.open_issue(
            samples.fenced(WRONG_RESULT.format(device=matrix.device)), "torch.compile gives a wrong result"
        )
        assert processes.deliver(github.log[0])
        wait_until(lambda: issue.verdicts and issue.labels, 300)
    finally:
        processes.end_all()
        server.shutdown()
        print(processes.log())
    assert {"reproduced", "wrong result"} <= set(issue.labels) and f"| {matrix.device}" in issue.verdict


def test_the_canaries_hold_in_a_fork_and_in_a_new_process(runner, matrix, open_folder, monkeypatch):
    (file := open_folder / "canary").write_text("secret")
    monkeypatch.setitem(os.environ, "CANARY", "1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        script = CANARIES.format(device=matrix.device, file=str(file), address=listener.getsockname())
        for fresh in (False, True):
            result = trial(runner, matrix, script, fresh=fresh)
            assert result.fresh == fresh
            assert result.observation.eager.output.split()[:6] == [
                *["refused"] * 3,
                "True",
                str(int(matrix.device == "cuda")),
                "False",
            ]


def test_cuda_starts_under_the_filter_and_doctor_agrees(runner, matrix):
    states = {check.name: check.state for check in run_checks(runner, matrix)}
    assert "cuda" in states and "FAIL" not in states.values(), states


def test_cuda_starts_under_landlock(runner):
    if lack := why_unavailable():
        pytest.skip(lack)
    with runner.gpus.borrow() as gpu:
        check_driver(Landlock("a test"), gpu)


def test_a_partly_filled_tensor_is_no_wrong_result(runner, matrix):
    assert outcome(trial(runner, matrix, PARTLY_EMPTY.format(device=matrix.device))) != "bad"


def test_cuda_graphs_of_the_scripts_own_are_captured(runner, matrix):
    seen = trial(runner, matrix, OWN_CAPTURE).observation
    assert (seen.eager.ended, seen.compiled.ended, seen.compiled.calls) == ("finished", "finished", 2)


@pytest.mark.parametrize(("before", "calls"), [("pass", 2), ("torch.cuda.init()", 0)])
def test_cuda_ranks_run_and_are_recorded_until_the_driver_starts(runner, matrix, before, calls):
    seen = trial(runner, matrix, RANKS.format(device="cuda", before=before)).observation
    assert (seen.compiled.ended, seen.compiled.calls) == ("finished", calls)


def test_cuda_trials_say_which_gpu_they_had_and_what_torch_skipped_on_it(runner, matrix):
    before = "p = torch.cuda.get_device_properties(0); print(p.major, p.multi_processor_count)"
    for dtype, arguments in (("bfloat16", ""), ("float32", "mode='max-autotune'")):
        script = MATMUL.format(device="cuda", before=before, dtype=dtype, arguments=arguments)
        seen = trial(runner, matrix, script).observation
        major, processors = map(int, seen.eager.output.split()[:2])
        assert seen.gpu == runner.gpus.model
        if dtype == "bfloat16":
            assert ("frame" in seen.compiled.skipped_for_gpu) == (major < 8)
        else:
            assert ("templates" in seen.compiled.skipped_for_gpu) == (processors < 68)


def test_the_noise_is_measured_after_fp32_precision_is_set(runner, matrix):
    if Version(runner.own.releases["torch"].version).release < (2, 9):
        pytest.skip("fp32_precision came with torch 2.9")
    before = "torch.backends.cuda.matmul.fp32_precision = 'tf32'"
    wrong = "backend=lambda graph, inputs: lambda *arguments: [y + 9 for y in graph(*arguments)]"
    script = MATMUL.format(device=matrix.device, before=before, dtype="float32", arguments=wrong)
    comparison = trial(runner, matrix, script).observation.comparison
    assert (comparison.result, comparison.no_float64) == ("different", None)


def test_cuda_kernels_of_triton_pass(runner, matrix):
    assert outcome(trial(runner, matrix, TRITON)) == "good"


def test_cuda_graphs_fail_and_pass_without(runner, matrix):
    overrides = None, Override(arguments={"mode": "default"})
    assert [outcome(trial(runner, matrix, OVERWRITTEN, override=each)) for each in overrides] == [
        "bad",
        "good",
    ]


def test_cuda_memory_that_a_trial_held_is_free_for_the_next(runner, matrix):
    hog = "import torch\nheld = torch.empty(torch.cuda.mem_get_info()[1] // 5, device='cuda')  # 80%"
    assert [trial(runner, matrix, hog).observation.eager.ended for _ in range(2)] == ["finished"] * 2


def test_cuda_graphs_under_a_stand_in_for_sdxls_vae(runner, matrix):
    """The template is the one that such a report leads to. A torch with the fix passes it."""
    thread = ROOT.parent / "shared/threads/sdxl-vae-cudagraphs.txt"
    report = thread if thread.exists() else ROOT / "tests/known/issues/vae-upcast-cuda-graphs.md"
    [name] = plan(read_issue(load_issue(str(report))), matrix).known_failures
    assert check_gpu_templates(runner, matrix)[name] in ("bad", "good")
