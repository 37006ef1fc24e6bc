"""A workaround is verified as the comment prints it."""

import pytest

from bot.writing.advice import workaround_title
from testkit.fake_executor import SCRIPT, FakeExecutor, failing, passing, releases, triage
from workers.script.editing import with_arguments

TORCH = releases(["2.5.0", "2.6.0"])
BACKEND = {"backend": "aot_eager"}


@pytest.mark.parametrize(
    ("written", "arguments", "edited"),
    [
        ("torch.compile(f)", BACKEND, 'torch.compile(f, backend="aot_eager")'),
        ('torch.compile(f, mode="max-autotune")', BACKEND, 'torch.compile(f, backend="aot_eager")'),
        (
            'torch.compile(f, options={"a": 1}, backend="inductor")',
            BACKEND,
            'torch.compile(f, backend="aot_eager")',
        ),
        ("torch.compile(f, fullgraph=True)", {"fullgraph": False}, "torch.compile(f, fullgraph=False)"),
        ("torch.compile(f, **more)", {"dynamic": False}, "torch.compile(f, dynamic=False, **more)"),
        ("torch.compile((lambda x: x))", {"dynamic": False}, "torch.compile((lambda x: x), dynamic=False)"),
        ("torch.compile(\n    f,  # é\n)", {"dynamic": True}, "torch.compile(\n    f,  # é\ndynamic=True)"),
        ("torch.compiler.compile(f)", {"dynamic": True}, "torch.compiler.compile(f, dynamic=True)"),
        (
            "from torch import compile as c; c(f)",
            {"dynamic": True},
            "from torch import compile as c; c(f, dynamic=True)",
        ),
        ("net.compile()", {"dynamic": True}, "net.compile(dynamic=True)"),
        (
            "@torch.compile\ndef f(): pass\nf()",
            BACKEND,
            '@torch.compile(backend="aot_eager")\ndef f(): pass\nf()',
        ),
        ('torch._dynamo.optimize("inductor")(f)', BACKEND, 'torch._dynamo.optimize("aot_eager")(f)'),
        (
            "import re; re.compile('a')  # torch.compile(f)",
            BACKEND,
            "import re; re.compile('a')  # torch.compile(f)",
        ),
    ],
)
def test_an_argument_is_written_where_the_reporter_would_write_it(written, arguments, edited):
    assert with_arguments(f"import torch\n{written}\n", arguments) == f"import torch\n{edited}\n"


def test_no_line_moves():
    script = 'import torch\ng = torch.compile(\n    f,\n    options={\n        "a": 1,\n    },\n)\ng()\n'
    edited = with_arguments(script, BACKEND)
    assert "options" not in edited
    assert edited.split("\n").index("g()") == script.split("\n").index("g()")


def test_the_printed_line_is_in_the_script_that_passed():
    script = SCRIPT.replace("compile(f)", 'compile(f, mode="reduce-overhead")')
    executor = FakeExecutor(lambda each: passing() if 'eager")' in each.script else failing(), torch=TORCH)
    (workaround,) = triage(executor, "2.6.0", script).workarounds
    assert workaround.code == 'torch.compile(f, backend="aot_eager")(torch.ones(1))'
    assert any(workaround.code in each.script for each in executor.experiments)
    assert f"+{workaround.code}" in workaround.diff


def test_an_argument_that_had_to_be_forced_on_a_librarys_call_is_not_offered():
    executor = FakeExecutor(lambda each: passing(forced=True) if each.override else failing(), torch=TORCH)
    found = triage(executor, "2.6.0")
    assert found.layer == "inductor"
    assert [
        workaround_title(each) for each in found.workarounds if workaround_title(each).startswith("pass")
    ] == []


@pytest.mark.parametrize(
    ("packages", "command"),
    [
        ({}, "pip install torch==2.6.0"),
        ({"torchvision": "0.20.0"}, "pip install torch==2.6.0 torchvision==0.21.0"),
    ],
)
def test_another_torch_brings_the_reporters_torchvision_along(packages, command):
    executor = FakeExecutor(
        lambda each: passing() if each.cell.packages["torch"] == "2.6.0" else failing(), torch=TORCH
    )
    assert triage(executor, "2.5.0", packages=packages).workarounds[0].code == command


@pytest.mark.parametrize(
    ("cures", "device", "place", "mode"),
    [
        (["default", "max-autotune-no-cudagraphs"], "cuda", "CUDA graphs", "max-autotune-no-cudagraphs"),
        (["default"], "cuda", "max-autotune", "default"),
        (["default"], "cpu", "max-autotune", "default"),
    ],
)
def test_a_fault_of_autotuning_is_not_one_of_cuda_graphs(cures, device, place, mode):
    def behave(experiment):
        arguments = experiment.override.arguments if experiment.override else {}
        has_fixed_release = "backend" in arguments or arguments.get("mode") in cures
        return passing() if has_fixed_release else failing(cudagraphs=True, autotunes=True)

    found = triage(FakeExecutor(behave, torch=TORCH), "2.6.0", device=device)
    assert (found.place, workaround_title(found.workarounds[0])) == (place, f'pass `mode="{mode}"`')
