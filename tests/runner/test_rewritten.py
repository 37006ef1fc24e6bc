"""On real torch, the harness tells an error of the compiler's from one that a script makes by hand."""

import pytest

pytestmark = pytest.mark.torch


@pytest.mark.parametrize(
    ("script", "is_the_compilers"),
    [
        ("compiled(lambda x: print(x), fullgraph=True)(x)", True),
        ("def fail(graph, inputs):\n    raise KeyError('a')\ntorch.compile(Net(), backend=fail)(x)", False),
        ("def fail(result):\n    raise KeyError('a')\ncompiled(Net(), fail)(x)", False),
        ("compiled(Net())(x)\nraise torch._dynamo.exc.Unsupported('a')", False),
        ("try:\n    compiled(lambda x: print(x), fullgraph=True)(x)\nexcept Exception:\n    {}['a']", False),
    ],
)
def test_who_raised_it(observe, script, is_the_compilers):
    assert observe(script).compiled.error.is_the_compilers is is_the_compilers
