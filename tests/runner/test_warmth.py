"""Which kind of warm process a script may be forked from."""

import pytest

from workers.execution.trial_runner import warmth_for
from workers.schema.triage import Cell
from workers.search.executor import Experiment


@pytest.mark.parametrize(
    ("script", "more", "warmth"),
    [
        ("torch.compile(f)", {}, "compiled"),
        ("torch.compile(f)", {"device": "cuda"}, "cuda"),
        ("os.environ['A'] = '1'; torch.compile(f)", {}, None),
        ("import os; os.environ['TORCH_LOGS'] = '+dynamo'; import torch", {}, "compiled"),
        ("import os; os.environ['TORCHINDUCTOR_FREEZING'] = '1'; import torch", {}, "imported"),
        ("import os, torch; os.environ['TORCH_LOGS'] = '+dynamo'", {}, None),
        ("import os; os.environ['TORCH_LOGS'] = 'guards'; del os.environ['TORCH_LOGS']", {}, None),
        ("import os; os.environ['TORCH_LOGS_OUT'] = 'log'", {}, None),
        ("import os; os.environ['TORCHINDUCTOR_CACHE_DIR'] = 'here'", {}, None),
        ("import os; os.environ['PYTHONHASHSEED'] = '3'", {}, None),
        ("import os; os.environ['TORCH_LOGS'] = level", {}, None),
        ("import os, torch; os.environ['TOKENIZERS_PARALLELISM'] = 'false'", {}, "compiled"),
        ("import os, torch; os.environ.setdefault('MASTER_PORT', '1'); os.environ.get('A')", {}, "compiled"),
        ("import os, torch; print('A' in os.environ)", {}, "compiled"),
        ("# os.environ['A'] = '1'\n# torch._dynamo.config.verbose = True\ntorch.compile(f)", {}, "compiled"),
        ("os.environ['TORCH_LOGS'] = 'guards'\nno Python", {}, None),
        ("torch._inductor.config.freezing = True; torch.compile(f)", {}, "imported"),
        ("torch._dynamo.mark_dynamic(x, 0); torch._check(n > 0); torch.compile(f)", {}, "compiled"),
        ("import torch._dynamo\nprint(torch.__version__, model.config.patch_size)", {}, "compiled"),
        ("torch._dynamo.config.capture_scalar_outputs = True; m.register_forward_hook(f)", {}, "compiled"),
        ("from torch._dynamo.utils import counters; torch._dynamo.optimize('eager')(f)", {}, "compiled"),
        ("from torch._dynamo import config; config.trace_numpy = False", {}, "imported"),
        ("with torch._dynamo.config.patch(trace_numpy=False): f()", {}, "imported"),
        ("torch._dynamo.trace_rules.add('numpy')", {}, "imported"),
        ("register_decomposition(op)(f)", {}, "imported"),
        ("torch.compile(f)", {"fresh": True, "seed": 1}, "imported"),
        ("torch.compile(f)", {"fresh": True, "seed": 9}, None),
        ("torch.compile(f)", {"fresh": True, "seed": 1, "sources": {"torch/a.py": ""}}, None),
    ],
)
def test_a_fork_serves_only_what_it_can_serve_faithfully(script, more, warmth):
    cell = Cell(python="3.11", device=more.pop("device", "cpu"), packages={})
    assert warmth_for(Experiment(script, {}, cell, **more)) == warmth


@pytest.mark.torch
def test_variables_that_a_script_opens_with_reach_a_fork_of_its_own(runner, python):
    cell = Cell(python=python, device="cpu", packages={"torch": "2.6.0"})
    shows = "import torch._dynamo\nprint(torch._dynamo.config.verbose)"
    results = [
        runner.observe(Experiment(script, {}, cell), lambda work: None)
        for script in (f"import os\nos.environ['TORCHDYNAMO_VERBOSE'] = '1'\n{shows}", shows)
    ]
    assert [result.observation.compiled.output.strip() for result in results] == ["True", "False"]
    assert not any(result.fresh for result in results)
