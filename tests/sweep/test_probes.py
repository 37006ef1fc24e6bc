import ast

import pytest

from workers.known import known_failures
from workers.script.devices import wants_gpu
from workers.sweep.suites import NO_RECOMPILE, probes


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_probe_is_a_script_that_calls_again_under_the_ban_on_recompiles(device):
    for name, script in probes(device).items():
        first, _, again = script.partition(NO_RECOMPILE)
        assert ast.parse(again).body, name
        assert again.strip() in first.replace("\n\n", "\n") or again.strip() in first, name
        assert device == "cuda" or not wants_gpu(script), name


def test_every_family_is_compiled_in_one_graph():
    families = {name: script for name, script in probes("cpu").items() if name.startswith("family")}
    assert {"family sdxl", "family qwen_image", "family hunyuan_video"} <= families.keys()
    for name, script in families.items():
        assert script.count("fullgraph=True") == script.count("torch.compile(") > 0, name


def test_every_template_of_a_compile_failure_is_probed():
    for name, known in known_failures().items():
        assert (f"template {name}" in probes("cuda")) == bool(known.script and not known.of_setup)
