"""Code of the script that the compiler runs and eager doesn't, on real torch."""

import pytest

from tests.runner.scripts import PRELUDE
from workers.script.editing import line_of

pytestmark = pytest.mark.torch

EXPORTED = "\ntorch.export.export(M(), (x,), strict=False){}.module()(x)"
MODEL = "class M(nn.Module):\n    def forward(self, x):\n        "
SCRIPTS = {
    "a test of types": (
        f"{MODEL}return x.relu() if type(x) is torch.Tensor else x{EXPORTED.format('')}",
        "return x.relu() if type(x) is torch.Tensor else x",
    ),
    "a decomposition": (
        f"def lowered(x):\n    return x\n{MODEL}return x.cos()"
        + EXPORTED.format(".run_decompositions({torch.ops.aten.cos.default: lowered})"),
        "def lowered(x):",
    ),
    "a backward that tracing drops": (
        "class Flip(torch.autograd.Function):\n    forward = staticmethod(lambda _, x: x * 1)\n"
        "    backward = staticmethod(lambda _, grad: -grad)\n"
        "from torch.fx.experimental.proxy_tensor import make_fx\n"
        "make_fx(lambda x: Flip.apply(x))(x.requires_grad_())(x).sum().backward()",
        "backward = staticmethod(lambda _, grad: -grad)",
    ),
    "a branch that both take": (f"{MODEL}return x.relu() if x.dim() else x{EXPORTED.format('')}", None),
    "a fake kernel, a graph break and Dynamo's probes": (
        "@torch.library.custom_op('demo::twice', mutates_args=())\n"
        "def twice(x: torch.Tensor) -> torch.Tensor:\n    return x * 2\n"
        "twice.register_fake(lambda x: torch.empty_like(x))\n"
        "class Options:\n    def __getattr__(self, name):\n"
        "        if name == 'scale':\n            return 2\n        raise AttributeError(name)\n"
        "def f(x, options):\n    x = twice(x)\n    print('break')\n    return x * options.scale\n"
        "torch.compile(f, backend='aot_eager')(x, Options())",
        None,
    ),
}


@pytest.mark.parametrize(("script", "expected"), SCRIPTS.values(), ids=SCRIPTS)
def test_the_line_at_which_the_compiler_leaves_eagers_path(observe, script, expected):
    seen = observe(script, compares_paths=True)
    assert not seen.not_run
    assert (seen.line_apart and line_of(PRELUDE + script, seen.line_apart)) == expected
