"""No name, comment or unused definition of a script changes its job."""

from string import Template

from hypothesis import given, settings
from hypothesis import strategies as st

from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from workers.schema.triage import Matrix

# Each is a list of top-level statements, whose functions are $a and $b.
SCRIPTS = [
    ["import torch", "def $a(x):\n    return x + 1", "print(torch.compile($a)(torch.ones(2)))"],
    ["@torch.compile\ndef $a(x):\n    return F.relu(x)", "def $b():\n    $a(torch.ones(2))", "$b()"],
    ["import torch", "def $a(x):\n    return x", "def $b():\n    torch.compile($a)(torch.ones(2))"],
    ["import torch", "def $a(x):\n    return x", "net = torch.compile($a)", "def $b():\n    net(1)"],
    ["import torch", "def $a(x):\n    return x", "model = torch.compile($a)"],
    ["import torch\nfrom torch import compile", "def $a(x):\n    return x * absent", "compile($a)(1)"],
]
ISSUES = [
    ("Look at this", "{}"),
    ("Is this expected?", "{}\nIt prints\n```\ntensor([0., 0.])\n```\nI have torch 2.5.1."),
    ("A graph break in a sum", "Repro:\n{}\ntorch 2.5.1+cpu"),
    ("Graph break", "{}\n```\nGraph break: a reason\ntorch._dynamo.exc.Unsupported: a reason\n```"),
    ("It fails", "{}\nRuntimeError: no\n\nMy workaround:\n```\nimport torch\ntorch.compile(abs)(1)\n```"),
    ("It fails", "{}\nIn a loop I use:\n```\nprint(torch.ones(2))\n```"),
    ("torch.compile is slower than eager", "{}"),
]
NAMES = ["test", "main", "test_sum", "run", "repro", "export", "fullgraph", "workaround", "cuda", "slow"]
COMMENTS = [
    "works",
    "workaround",
    "cuda 12.4, on an A100",
    "device='mps'",
    "fullgraph=True",
    "torch.compile(model)",
    "works on torch 2.4.1",
    "sometimes a Segmentation fault",
    "TORCHINDUCTOR_FREEZING=1 python x.py",
    "unittest.main()",
    "backend='tvm'",
]
UNUSED = [
    "def $name():\n    pass",
    "def $name(model, loader):\n    return sum(model(batch) for batch in loader)",
    "def $name():\n    return missing(transformers.pipeline('a'), device='mps', fullgraph=True)",
    '@torch.no_grad()\ndef $name(x):\n    """torch.compile works on 2.4.1."""\n    return x.cuda()',
]
places = st.integers(0, 20)


def outcome(title, body, statements, names):
    """The job but for its script's text, and the calls that were added to that."""
    code = Template("\n".join(statements)).substitute(names)
    report = read_issue(Issue(title=title, body=body.format(f"```python\n{code}\n```")))
    assert report.snippet.count(code) == 1
    calls = report.snippet.partition(code)[2].split()
    roles = [role for role, name in names.items() for call in calls if call == f"{name}()"]
    return plan(report, Matrix()).model_dump(exclude={"snippet"}), report.undefined_names, len(calls), roles


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    st.sampled_from(ISSUES),
    st.sampled_from(SCRIPTS),
    st.permutations(NAMES),
    st.lists(st.tuples(places, st.sampled_from(UNUSED)), max_size=3),
    st.lists(st.tuples(places, st.sampled_from(COMMENTS), st.booleans()), max_size=4),
)
def test_rewording_a_script_leaves_its_job_the_same(issue, script, names, unused, comments):
    reworded = list(script)
    for name, (place, definition) in zip(names[2:], unused, strict=False):
        reworded.insert(1 + place % len(reworded), Template(definition).substitute(name=name))
    lines = "\n".join(reworded).split("\n")
    for place, comment, is_trailing in comments:
        line = lines[place % len(lines)]
        lines[place % len(lines)] = f"{line}  # {comment}" if is_trailing else f"# {comment}\n{line}"

    original = outcome(*issue, script, {"a": "first", "b": "second"})
    assert outcome(*issue, lines, {"a": names[0], "b": names[1]}) == original
