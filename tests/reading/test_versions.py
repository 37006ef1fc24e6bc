import pytest

from bot.reading.reader import read_issue
from bot.reading.report import Issue

# The words, the torch that fails, the torch that works.
SAYINGS = [
    ("torch2.3.1", "2.3.1", None),
    ("PyTorch v2.3", "2.3", None),
    ("I'm on 2.6 (CPU).", "2.6", None),
    ("Seen on 2.7.1 with Python 3.12.", "2.7.1", None),
    ("**torch**: `2.8.0+cpu`", "2.8.0+cpu", None),
    ("torch: version 2.4.0", "2.4.0", None),
    ("torch version is 2.4.0.", "2.4.0", None),
    ("torch.__version__ == '2.2.1'", "2.2.1", None),
    ("torch 2.9.0.dev20250701+cpu (nightly)", "2.9.0.dev20250701+cpu", None),
    ("pytorch nightly (2.5.0.dev20240716+cu121)", "2.5.0.dev20240716+cu121", None),
    ("conda install pytorch=2.1.2 pytorch-cuda=11.8", "2.1.2", None),
    ('uv pip install "torch==2.6.0"', "2.6.0", None),
    ("image pytorch/pytorch:2.5.1-cuda12.4-cudnn9-runtime", "2.5.1", None),
    ("### PyTorch version\n\n2.4.1", "2.4.1", None),
    ("Env: Python 3.11, torch 2.10.0, Linux", "2.10.0", None),
    ("torchvision 0.19.0 and galore-torch==1.0", None, None),
    ("It needs torch>=2.1.", None, None),
    ("The error is 2.5 in place of 1.5.", None, None),
    ("It fails with Stable Diffusion 2.1 and takes 2.5 s.", None, None),
    ("Fine on torch 2.4.1, broken on torch 2.5.0.", "2.5.0", "2.4.1"),
    ("torch 2.4.1 works, torch 2.5.0 doesn't.", "2.5.0", "2.4.1"),
    ("It doesn't work on 2.5.0 but does on 2.4.1.", "2.5.0", "2.4.1"),
    ("Fails on 2.5.1 but not on 2.4.1.", "2.5.1", "2.4.1"),
    ("2.4.1 is fine and 2.5.1 crashes.", "2.5.1", "2.4.1"),
    ("On 2.4.1, it runs correctly. On 2.5.1 it raises.", "2.5.1", "2.4.1"),
    ("Last good: 2.4.1\nFirst bad: 2.5.0", "2.5.0", "2.4.1"),
    ("- 2.4.1: OK\n- 2.5.1: wrong", "2.5.1", "2.4.1"),
    ("torch 2.4.1 -> 2.5.1", "2.5.1", "2.4.1"),
    ("A regression from 2.4 to 2.5.", "2.5", "2.4"),
    ("I use torch 2.6.0. Downgrading to 2.5.1 helps.", "2.6.0", "2.5.1"),
    ("No error with torch==2.3.1. With torch==2.4.0 there is one.", "2.4.0", "2.3.1"),
    ("It did not happen in 2.3.1.\n\nPyTorch version: 2.4.0", "2.4.0", "2.3.1"),
    ("This used to compile in 2.2.\n\ntorch 2.6.0", "2.6.0", "2.2"),
    ("Eager works on torch 2.6.0, the compiled function fails.", "2.6.0", None),
    ("It works without compile on torch 2.6.0.", "2.6.0", None),
    ("With torch 2.6.0 the eager result is correct.", "2.6.0", None),
    ("torch 2.6.0 (also 2.7.1)", "2.6.0", None),
    ("Works on 2.4.0 and 2.4.1, fails on 2.5.0.", "2.5.0", "2.4.0"),
    ("It started after we upgraded to 2.7.", "2.7", None),
    ("I am working with torch 2.5.1.", "2.5.1", None),
    ("We've been working on torch 2.5.1 for a month.", "2.5.1", None),
    ("I currently work with 2.5.1.", "2.5.1", None),
    ("Working with torch 2.5.1, I met this.", "2.5.1", None),
    ("Seen while working with PyTorch 2.5.1.", "2.5.1", None),
    ("I am fine-tuning with torch 2.5.1.", "2.5.1", None),
    ("This is the backward pass on torch 2.5.1.", "2.5.1", None),
    ("It was working with torch 2.4.1. I am working with torch 2.5.1.", "2.5.1", "2.4.1"),
    ("It has been working on 2.4.1, and stopped working on 2.5.1.", "2.5.1", "2.4.1"),
]


@pytest.mark.parametrize(("words", "failing", "working"), SAYINGS)
def test_torch_in_prose(words, failing, working):
    environment = read_issue(Issue(title="torch.compile fails", body=words)).environment
    assert (environment.torch, environment.works_on.get("torch")) == (failing, working)


@pytest.mark.parametrize("title", ["[2.5.1] sum fails", "Regression in 2.5.1: sum", "sum fails on PT2.5.1"])
def test_torch_in_the_title(title):
    assert read_issue(Issue(title=title)).environment.torch == "2.5.1"
