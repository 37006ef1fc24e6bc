"""The ways in which people and their scripts write an exception."""

import pytest

from bot.reading.reader import read_issue
from bot.reading.report import Issue

SCRIPT = "```python\nimport torch\ntorch.compile(torch.sin)(torch.ones(1))\n```\n"


def failure_in(text):
    failure = read_issue(Issue(title="torch.compile fails", body=SCRIPT + text)).failure
    return failure.type, failure.message


@pytest.mark.parametrize(
    "text",
    [
        "**RuntimeError: bad shape**",
        "**RuntimeError**: bad shape",
        "**RuntimeError:** bad shape",
        "`RuntimeError`: bad shape",
        "<b>RuntimeError</b>: bad shape",
        'It fails with `RuntimeError("bad shape")`.',
        'I get a RuntimeError saying "bad shape".',
        "| compiled | RuntimeError: bad shape |",
        "```\nRuntimeError('bad shape')\n```",
        "```\ncompiled: FAILED (RuntimeError) bad shape\n```",
        "```\ninductor failed: RuntimeError - bad shape\n```",
        "```\n<class 'RuntimeError'> bad shape\n```",
        "```\nRuntimeError\uff1abad shape\n```",
    ],
)
def test_each_spelling_gives_the_class_and_the_message(text):
    assert failure_in(text) == ("RuntimeError", "bad shape")


def test_an_exception_inside_a_message_stays_there():
    message = "fake tensors: KeyError('weight')"
    assert failure_in(f"```\nRuntimeError: {message}\n```") == ("RuntimeError", message)


def test_a_class_with_any_name_is_read_only_at_the_end_of_a_traceback():
    frames = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n    f()\n'
    assert failure_in(f"```\n{frames}BadPlan: no steps\n```") == ("BadPlan", "no steps")
    assert failure_in("```\nBadPlan: no steps\n```") == (None, None)


def test_a_debuggers_exception_is_not_a_python_exception():
    assert failure_in("```\nCUDA Exception: Warp Illegal Address\n```") == (None, None)
