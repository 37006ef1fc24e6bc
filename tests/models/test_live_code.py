"""Only code that runs affects a stand-in and its libraries. Names, comments and dead code don't."""

import pytest

from repro_templates.models import language
from repro_templates.models.context import StandInContext
from repro_templates.models.families import part_for
from repro_templates.models.live_code import LiveCode
from workers.environments.packages import requirements_of
from workers.hub import extra_libraries, model_ids

SCRIPT = """
import torch
from diffusers import DiffusionPipeline

class Job:
    def __init__(self):
        self.held = DiffusionPipeline.from_pretrained("someone/mix")

    def method(self):
        return torch.compile(self.held)("a cat")

def function(option):
    variable = Job().method()
    return variable

function(option=True)
"""
# Each of these lines would change the stand-in or its libraries, if it ran.
LINES = """\
import peft, scipy, torch._dynamo.test_case
from diffusers import StableDiffusionXLPipeline
pipe = StableDiffusionXLPipeline.from_pretrained("stabilityai/sdxl-turbo", device_map="auto")
pipe.load_lora_weights("a/b")
pipe.unet.down_blocks[0](torch.randn(1, 1152), torch.randint(9, [1]), clip_skip=2)
"""
ENCODER = {"hidden_size": 1152, "num_attention_heads": 16, "num_hidden_layers": 6, "vocab_size": 32000}


def indented(code, depth=1):
    return "".join("    " * depth + line for line in code.splitlines(keepends=True))


def decisions(script):
    context = StandInContext("tiny", [])
    context.script = LiveCode(script)
    return {
        "width": context.width(4096),
        "depth": context.depth,
        "encoder": language.shrink(ENCODER, context, component=True),
        "language model": language.shrink(ENCODER, context, component=False),
        "family": part_for("ControlNetModel", "me/mine", "", context.script),
        "imports": requirements_of(script),
        "more libraries": extra_libraries(script),
        "models": model_ids(script),
    }


@pytest.mark.parametrize(
    "addition",
    [
        "".join(f"# {line}\n" for line in LINES.splitlines()),
        f'"""{LINES}"""',
        f"print({LINES!r})",
        f"def unused():\n{indented(LINES)}",
        f"def unused():\n    also_unused()\ndef also_unused():\n    unused()\n{indented(LINES)}",
        f"@torch.no_grad()\n@torch.compile\ndef test(model):\n{indented(LINES)}",
        f"def compile():\n{indented(LINES)}",
        f"class Unused(torch.nn.Module):\n    def forward(self):\n{indented(LINES, 2)}",
        f"class Used:\n    def unused(self):\n{indented(LINES, 2)}Used()",
        f"if False:\n{indented(LINES)}",
        f"if typing.TYPE_CHECKING:\n{indented(LINES)}",
        f"def used():\n    return\n{indented(LINES)}used()",
        "unused = lambda: pipe.load_lora_weights(torch.randn(1))",
        'WIDTH, NAME = 0, ""\nSIZE = 1152\nunused = torch.randn(SIZE)\nBASE = "stabilityai/sdxl-turbo"',
        "unused = torch.randn(1152).sum()",
        "from diffusers import StableDiffusionXLPipeline, WanPipeline",
        "import torch._dynamo.config\ntorch._dynamo.config.cache_size_limit = 1152",
    ],
)
def test_what_does_not_run_changes_nothing(addition):
    assert decisions(SCRIPT + addition) == decisions(SCRIPT)


@pytest.mark.parametrize("old", ["Job", "held", "method", "function", "option", "variable"])
@pytest.mark.parametrize("new", ["randn", "clip_skip", "load_lora_weights", "device_map", "WanPipeline"])
def test_the_scripts_own_names_change_nothing(old, new):
    assert decisions(SCRIPT.replace(old, new)) == decisions(SCRIPT)


@pytest.mark.parametrize(
    "addition",
    [
        f"def main():\n{indented(LINES)}if __name__ == '__main__':\n    main()",
        f"def work():\n{indented(LINES)}jobs = [work]\nrun(jobs)",
        f"def work():\n{indented(LINES)}globals()['work']()",
        f"def work():\n{indented(LINES)}def source():\n    yield work\nrun(source)",
        f"@torch.library.custom_op('a::b')\ndef work():\n{indented(LINES)}",
        f"class Net(torch.nn.Module):\n    def forward(self):\n{indented(LINES, 2)}Net()()",
        f"class Net(Trainer):\n    def step(self):\n{indented(LINES, 2)}Net().fit()",
        f"class Net:\n    def step(self):\n{indented(LINES, 2)}getattr(Net(), 'step')()",
        f"import pytest\ndef test_it():\n{indented(LINES)}pytest.main()",
        f"class A(TestCase):\n    def test(self):\n{indented(LINES, 2)}torch._dynamo.test_case.run_tests()",
        f"if 0:\n    pass\nelse:\n{indented(LINES)}",
    ],
)
def test_what_can_run_counts(addition):
    found = decisions(SCRIPT + addition)
    assert (found["width"], found["imports"].libraries) == (4096, ["diffusers", "peft"])
    assert found["models"] == ["someone/mix", "stabilityai/sdxl-turbo"]


def test_an_alias_stands_for_what_it_imports():
    script = "from torch import randn as noise\nfrom diffusers import FluxPipeline as P\n"
    found = decisions(script + "P.from_pretrained('a/b')(latents=noise(1))")
    assert (found["width"], found["more libraries"]) == (4096, ["transformers"])


@pytest.mark.parametrize(("model", "needed"), [("WanX/mix", False), ("someone/Wan2.1-T2V", True)])
def test_an_owners_name_installs_nothing(model, needed):
    assert ("accelerate" in extra_libraries(SCRIPT.replace("someone/mix", model))) == needed
