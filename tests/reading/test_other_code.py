"""A pass clears a report only where there is no doubt about which code fails."""

import pytest

from bot.reading.reader import read_issue
from bot.reading.report import Comment, Issue

SCRIPT = "```python\nimport torch\n\nf = torch.compile(lambda x: x + {})\nf(torch.ones(2))\n```\n"
SETTING = "```python\ntorch._dynamo.config.specialize_int = True\n```\n"


@pytest.mark.parametrize(
    ("body", "reply", "other_code"),
    [
        (f"The result should be 2.\n\n{SCRIPT.format(1)}", "", False),
        (f"{SCRIPT.format(1)}\nAs a workaround:\n\n{SCRIPT.format(2)}", "", False),
        (f"{SCRIPT.format(1)}\n{SCRIPT.format(2)}", "", True),
        (f"{SCRIPT.format(1)}\nBut only together with\n\n{SETTING}", "", True),
        (f"{SCRIPT.format(1)}\nWith\n\n```python\ndef f(x):\n    return x\n```\n\nit is wrong.", "", True),
        ("It fails.", f"You could try this:\n\n{SCRIPT.format(1)}", True),
    ],
    ids=[
        "one script",
        "and its workaround",
        "two variants",
        "a setting apart",
        "a function apart",
        "a reply's advice",
    ],
)
def test_other_code(body, reply, other_code):
    report = read_issue(Issue(title="torch.compile fails", body=body, comments=[Comment(body=reply)]))
    assert (bool(report.snippet), report.other_code) == (True, other_code)


@pytest.mark.parametrize(
    ("sentence", "other_code", "uncomment"),
    [
        ("This passes. Set `SHARED = True` and it fails with the error below.", True, False),
        ("Changing `SHARED` to `True` gives a wrong result.", True, False),
        ("If you uncomment the second line, the result is wrong.", True, True),
        ("It goes wrong when SHARED is on.", True, False),
        ("Before, I had `f(torch.ones(0))` there.", True, False),
        ("`f(torch.ones(2))` gives `tensor([1., 1.])`.", False, False),
        ("It is fine like this, but try three elements.", True, False),
        ("It fails when I set `SHARED=False`.", False, False),
        ("Setting `SHARED = True` fixes the error.", False, False),
        ("It also fails if I set `SHARED = True`.", False, False),
        ("Uncommenting the second line makes it work.", False, False),
    ],
)
def test_an_edit_that_the_failure_needs(sentence, other_code, uncomment):
    script = SCRIPT.format(1).replace("import torch\n", "import torch\nSHARED = False\n# SHARED = True\n")
    report = read_issue(Issue(title="torch.compile fails", body=f"{sentence}\n\n{script}"))
    assert (report.other_code, report.uncomment) == (other_code, uncomment)
