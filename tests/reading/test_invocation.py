"""The command in a post gives its script the arguments and variables that the script reads."""

import pytest

from bot.reading.reader import read_issue
from bot.reading.report import Issue

READS = (
    "import os, sys\nimport torch\ntorch.compile(torch.sin)(torch.ones(len(sys.argv)), os.getenv('MODE'))\n"
)
DEAF = "import torch\ntorch.compile(torch.sin)(torch.ones(1))\n"
ARGUMENTS = "import sys; sys.argv[1:] = ['--size', 'a b']"


def read(said, script=READS):
    return read_issue(Issue(title="torch.compile fails", body=f"```python\n{script}```\n\n{said}"))


@pytest.mark.parametrize(
    ("said", "added"),
    [
        ("```\n$ python repro.py --size 'a b'\n```", [ARGUMENTS]),
        ("```\npython3 -u repro.py \\\n  --size 'a b' 2>&1 | tee log\n```", [ARGUMENTS]),
        ("I run it with `python repro.py --size 'a b'` and it fails.", [ARGUMENTS]),
        ("```\nOTHER=1 MODE=fast python repro.py\n```", ["import os; os.environ['MODE'] = 'fast'"]),
        ("When you run python repro.py it fails at once.", []),
        ("As a workaround, `python repro.py --eager` works.", []),
    ],
)
def test_a_script_gets_what_it_reads_of_its_command(said, added):
    report = read(said)
    assert report.snippet == "\n".join([*added, READS])
    assert len(report.repairs) == len(added) and not report.other_code
    assert read(said, DEAF).snippet == DEAF


def test_a_pass_with_one_of_several_commands_clears_nothing():
    assert read("```\npython repro.py --eager\npython repro.py --compile\n```").other_code
