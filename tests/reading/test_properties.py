import ast
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from bot.reading.reader import read_issue
from bot.reading.report import Comment, Issue, Report
from workers.settings import ALLOWED

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
SAMPLE_LINES = sorted(
    {
        line
        for path in (Path(__file__).parent / "samples").glob("*.txt")
        for line in path.read_text(encoding="utf-8").split("+++\n")[2].split("\n")
    }
)
MARKUP = [
    "```",
    "```python",
    "~~~",
    ">>> ",
    "... ",
    "    ",
    '"""',
    "(",
    ")",
    "\\",
    "<!--",
    "\0",
    "\ud800",
    "\r",
]
lines = st.one_of(st.sampled_from(SAMPLE_LINES), st.sampled_from(MARKUP), st.text(max_size=10))
texts = st.lists(st.tuples(lines, st.sampled_from(["\n", "\n", "\n\n", ""])), max_size=30).map(
    lambda parts: "".join(line + ending for line, ending in parts)
)
STATEMENTS = [
    "x = x + 1",
    "y = torch.cat(\n    [x, x],\n)",
    "def g(a):\n\n    # a remark\n    return a * 2",
    "for i in range(2):\n    if i:\n        print(i)\n    else:\n        pass",
    'note = """\nPlain words, with (a bracket.\n"""',
    "try:\n    x.sum()\nexcept ValueError:\n    pass",
    "class Net(torch.nn.Module):\n    size: int = 3",
    "with torch.no_grad():\n    x[0] = 2",
    "assert x.sum() > 0, 'empty'",
    "a, (b, c) = 1, (2, 3)",
    "x.data[:1].zero_()",
    "x.shape",
    "sizes = {'a': [1]}\nsizes['a'][0] = 2",
]
WRAPPINGS = [
    lambda code: f"```python\n{code}\n```",
    lambda code: f"~~~\n{code}\n~~~",
    lambda code: f"<details>\n\n```\n{code}\n```\n</details>",
    lambda code: "\n".join(f"    {line}" for line in code.split("\n")),
    lambda code: f"```\n$ cat a.py\n{code}\n$ python a.py\ntensor([1.])\n```",
    lambda code: code,
]


@SEEDED
@given(texts, texts, texts, st.booleans())
@example("", "```\n" + "f(" * 5000 + "\n```", "x = " + "-" * 5000 + "1\ny = f(x)", False)
@example("", "import torch\nx = f(1" + "+1" * 20_000 + ")", "", True)
def test_any_text_gives_a_consistent_report(title, body, comment, is_script):
    report = read_issue(Issue(title=title, body=body, comments=[Comment(body=comment)], is_script=is_script))
    assert Report.model_validate_json(report.model_dump_json()) == report
    assert report.is_compile == bool(report.evidence)
    assert all(ALLOWED.fullmatch(name) for name in report.variables)
    if report.snippet and not report.syntax_error:
        assert isinstance(ast.parse(report.snippet), ast.Module)


@SEEDED
@given(st.lists(st.sampled_from(STATEMENTS), max_size=6), st.sampled_from(WRAPPINGS))
def test_a_valid_script_comes_out_as_it_went_in(statements, wrap):
    code = "\n".join(["import torch", "x = torch.ones(2)", *statements, "torch.compile(torch.sin)(x)"])
    report = read_issue(Issue(title="t", body=f"I ran this:\n\n{wrap(code)}\n\nIt goes wrong (always)."))
    assert report.snippet == code + "\n"


@SEEDED
@given(texts, st.sampled_from(["ann", "bob", None]))
def test_no_comment_overwrites_the_reporters_environment(comment, author):
    body = "PyTorch version: 2.1.0\nPython version: 3.9.1\ndiffusers==0.20.0"
    issue = Issue(title="t", body=body, author="ann", comments=[Comment(body=comment, author=author)])
    found = read_issue(issue).environment
    assert (found.torch, found.python, found.packages["diffusers"]) == ("2.1.0", "3.9.1", "0.20.0")


@pytest.mark.parametrize("is_script", [False, True])
def test_nothing_that_is_read_is_run(is_script, tmp_path):
    trace = tmp_path / "ran"
    code = f"import torch\nopen({str(trace)!r}, 'w')\n"
    assert read_issue(Issue(title="t", body=code, is_script=is_script)).snippet == code
    assert not trace.exists()
