"""All that needs a GPU."""

import os
import socket

from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.sources import load_issue
from testkit import samples
from testkit.deployment import environment, least_settings
from testkit.github_server import GitHub
from testkit.processes import ROOT, Processes, serve_in_thread, wait_until
from workers.execution.doctor import check_gpu_templates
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
    assert {"reproduced", "wrong result"} <= set(issue.labels) and f"| {matrix.device} |" in issue.verdict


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
