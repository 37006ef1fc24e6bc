"""What the trials of one job share, what they must not, and which runs need no other seeds."""

import pytest

from workers.execution.trial_runner import Sharing
from workers.schema.triage import Cell, Override
from workers.search.executor import MOST_BYTES, Experiment, JobCache

CELL = Cell(python="", device="cpu", packages={})
# It prints what it finds in Inductor's folder, and then leaves a kernel and a graph there.
LEAVES_FILES = """\
from pathlib import Path
folder = Path("/tmp/torchinductor_sandbox")
print(sorted(path.name for path in folder.rglob("*.*")))
for name in "ab/cabc.so", "fxgraph/ab/graph.pickle":
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("built")
"""
COUNTS_BUILDS = """\
import sys, torch
from torch._dynamo.utils import counters
builds = []
sys.addaudithook(lambda event, args: event == "subprocess.Popen" and builds.append("-shared" in args[1]))
torch.compile(lambda x: (x * 3).cos())(torch.randn(8))
print(sum(builds), counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.fixture
def trial(runner, bare):
    def run(script, cache, cell=CELL, **more):
        return runner.trials.run(Experiment(script, {}, cell, cache=cache, **more), bare).observation

    return run


@pytest.mark.parametrize("fresh", [False, True])
def test_kernels_but_no_graphs_reach_the_next_trial_of_the_job(trial, fresh):
    cache = JobCache()
    assert trial(LEAVES_FILES, cache, fresh=fresh).eager.output == "[]\n"
    assert trial(LEAVES_FILES, cache, fresh=fresh, seed=2).eager.output == "['cabc.so']\n"


def test_no_kernel_reaches_another_job_another_cell_a_timed_trial_or_a_plain_run(trial):
    cache, other_cell = JobCache(), CELL.model_copy(update={"companions": ["scipy"]})
    trial(LEAVES_FILES, cache)
    assert trial(LEAVES_FILES, JobCache(), seed=2).eager.output == "[]\n"
    assert trial(LEAVES_FILES, cache, other_cell, seed=2).eager.output == "[]\n"
    assert trial(LEAVES_FILES, cache, seed=2, measure="compile-time").eager.output == "[]\n"
    assert trial(LEAVES_FILES, cache, is_reproducer=True, fresh=True).reproducer.output == "[]\n"


def test_a_trial_that_was_stopped_passes_no_kernel_on(trial):
    cache = JobCache()
    assert trial(f"{LEAVES_FILES}while True: pass", cache, seconds=0.5).eager.ended == "timed-out"
    assert trial(LEAVES_FILES, cache).eager.output == "[]\n"


def test_a_pull_requests_files_share_nothing():
    patched = Experiment("", {}, CELL, sources={"torch/a.py": ""}, cache=JobCache())
    assert Sharing.of(patched, {}).earlier_work() == {}


def test_the_eager_run_is_made_once_for_each_script_and_seed(trial):
    cache, script = JobCache(), "import os\nprint(os.urandom(8).hex())"
    first, overridden = trial(script, cache), trial(script, cache, override=Override(uncompiled="f"))
    assert overridden.eager == first.eager
    assert overridden.compiled.output != first.compiled.output
    others = [trial(script, cache, seed=2), trial(f"{script}\n", cache), trial(script, cache, fresh=True)]
    assert first.eager.output not in {each.eager.output for each in others}


def test_a_name_outside_inductors_folder_is_not_passed_on():
    sharing = Sharing.of(Experiment("", {}, CELL, cache=JobCache()), {})
    sharing.keep(b'{"kernels": {"../job/repro.py": ""}, "runs": {}}')
    assert sharing.earlier_work() == {"kernels": {}, "runs": {}}


def test_a_jobs_cache_is_capped():
    cache, third = JobCache(), "x" * (MOST_BYTES // 3)
    cache.add("one", {"a": third, "b": third})
    cache.add("other", {"c": third, "d": "small"})
    assert (list(cache.get("one")), list(cache.get("other"))) == (["a", "b"], ["d"])


@pytest.mark.torch
def test_a_repeat_compiles_its_graph_again_but_builds_no_kernel(runner, python):
    cell, cache = Cell(python=python, device="cpu", packages={"torch": "2.6.0"}), JobCache()
    seen = [
        runner.observe(Experiment(COUNTS_BUILDS, {}, cell, seed=seed, cache=cache), print).observation
        for seed in (0, 2)
    ]
    assert [each.compiled.output.split()[:2] for each in seen] == [["1", "0"], ["0", "0"]]
    assert {each.comparison.result for each in seen} <= {"identical", "rounding"}


@pytest.mark.torch
@pytest.mark.parametrize(
    ("code", "is_deterministic"),
    [
        ("torch.compile(abs, backend='eager')(torch.ones(2))", True),
        ("torch.manual_seed(3); numpy.random.seed(3); torch.nn.Linear(2, 2); numpy.random.rand()", True),
        ("torch.nn.Linear(2, 2)", False),
        ("torch.randn(2); torch.manual_seed(3)", False),
        ("with torch.random.fork_rng(devices=[]): torch.randn(2)", False),
        ("torch.manual_seed(3); random.random()", False),
        ("numpy.random.rand()", False),
        ("numpy.random.default_rng().random()", False),
        ("random.Random().random()", False),
        ("random.seed(); random.random()", False),
        ("import time; time.time()", False),
        ("import threading; threading.Thread().start()", False),
    ],
)
def test_a_run_tells_whether_chance_had_a_part_in_it(observe, code, is_deterministic):
    eager = observe(code, prelude="import numpy, random, torch\n").eager
    assert (eager.ended, eager.is_deterministic) == ("finished", is_deterministic)
