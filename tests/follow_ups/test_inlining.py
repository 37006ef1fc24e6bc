"""The cuts that write a variable, function, constructor or class where it is used."""

import ast

import pytest

from tests.follow_ups.test_minimising import minimal_of_a_printed_difference, minimise
from workers.follow_ups.minimise import inlining
from workers.follow_ups.minimise.drafts import Draft

BOX = "class Box(Base):\n  def __init__(self, v, w):\n    super().__init__()\n    self.v = v\n"


@pytest.mark.parametrize(
    ("cuts", "script", "expected"),
    [
        (inlining.variables, "m = make()\nm = wrap(m)\nm(m)", ["m = wrap(make())\nm(m)"]),
        (inlining.variables, "a = b\nf(a, a)\nc = g()", ["f(b, b)\nc = g()", "a = b\nf(a, a)\ng()"]),
        (
            inlining.lambdas,
            "@torch.compile(dynamic=True)\ndef f(x: int):\n  return x\nf(1)",
            ["torch.compile(lambda x: x, dynamic=True)(1)"],
        ),
        (inlining.lambdas, "def f(x):\n  return x\nf(f(1))", []),
        (
            inlining.calls,
            "def f(a, b=2, *c):\n  g(a, a)\n  return b + c\ny = f(h(), 3, 4)",
            ["a = h()\ng(a, a)\ny = 3 + (4,)"],
        ),
        (inlining.constructors, BOX + "b = Box(1, 2)", ["class Box(Base):\n  pass\nb = Box()\nb.v = 1"]),
        (
            inlining.constructors,
            BOX + "use(Box(1, 2))",
            ["class Box(Base):\n  pass\nbox = Box()\nbox.v = 1\nuse(box)"],
        ),
        (inlining.stock_classes, BOX + "Box()", ["Base()"]),
        (inlining.stock_classes, "class M(A):\n  def forward(self): pass\nM()", ["torch.nn.Identity()"]),
        (
            inlining.full_names,
            "from torch import nn\nfrom os import sep\nnn.A(sep)",
            ["from os import sep\ntorch.nn.A(sep)"],
        ),
        (
            inlining.fewer_parameters,
            "def f(a, b):\n  b\ng = w(f)\ng(1, 2)",
            ["def f(b):\n  b\ng = w(f)\ng(2)"],
        ),
        (inlining.fewer_parameters, "wrap(lambda a, b, c=0: b)(1, 2, 3)", ["wrap(lambda b: b)(2)"]),
    ],
)
def test_a_cut(cuts, script, expected):
    drafts = cuts(Draft(ast.parse(script)))
    assert [each.script.strip() for each in drafts] == [ast.unparse(ast.parse(each)) for each in expected]


def test_a_line_is_never_made_too_long_to_read():
    name = "value" * 12
    minimal = minimise(f"import torch\ndef f({name}):\n    return torch.odd({name})\ntorch.compile(f)(2)\n")[
        0
    ].minimal
    assert minimal.endswith("torch.compile(f, backend='eager')(2)\n")


def test_a_printed_comparison_keeps_the_eager_call_behind_its_variable():
    script = (
        "import torch\nx = torch.ones(2)\neager = abs(x)\ngot = torch.compile(abs)(x)\nprint(eager, got)\n"
    )
    minimal = minimal_of_a_printed_difference(script)
    assert minimal.endswith("print(abs(x), torch.compile(abs)(x))\n")


def test_a_printed_comparison_keeps_the_seed_that_makes_it_comparable():
    script = "import torch\ntorch.manual_seed(0)\nprint('begin')\nprint(torch.compile(abs)(torch.rand(2)))\n"
    minimal = minimal_of_a_printed_difference(script)
    assert ("manual_seed(0)" in minimal, "begin" in minimal) == (True, False)
