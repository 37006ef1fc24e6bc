"""Tests what is read from a whole thread: corrections, the device, packages and output."""

import pytest

from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Comment, Issue
from bot.sources import issue_from_text
from workers.schema.triage import Matrix

SCRIPT = """\
import torch

def scale(x, sizes):
    total = sum(sizes)
    return x * total

print(torch.compile(scale)(torch.ones(2), [1, 2]))
"""
OLD, NEW = "total = sum(sizes)", "total = sum(map(abs, sizes))"
CORRECTED = SCRIPT.replace(OLD, NEW)
BODY = f"It fails:\n\n```python\n{SCRIPT}```\n"


def read(*replies, body=BODY, title="torch.compile fails", **fields):
    comments = [Comment(author=author, body=text) for author, text in replies]
    return read_issue(Issue(title=title, body=body, author="ann", comments=comments, **fields))


@pytest.mark.parametrize(
    "reply",
    [
        f"Line 4 should be\n\n```python\n    {NEW}\n```",
        f"Sorry, I pasted an old version. It is really\n\n```\n{NEW}\n```",
        f"Oops, line 4 should be `{NEW}`.",
        "My mistake: replace `sum(sizes)` with `sum(map(abs, sizes))`.",
        "Typo above, it is `sum(map(abs, sizes))`, not `sum(sizes)`.",
        f"Correction:\n\n```diff\n-    {OLD}\n+    {NEW}\n```",
        f"Sorry, the function is\n\n```python\ndef scale(x, sizes):\n    {NEW}\n    return x * total\n```",
        f"Here is the exact script:\n\n```python\n{CORRECTED}```",
        f"```python\n{CORRECTED}```",
    ],
)
def test_the_authors_correction_wins(reply):
    report = read(("bob", "It passes for me."), ("ann", reply))
    assert (report.snippet, report.earlier_snippets) == (CORRECTED, [SCRIPT])


@pytest.mark.parametrize(
    ("author", "reply"),
    [
        ("bob", f"Line 4 should be\n\n```python\n{NEW}\n```"),
        ("ann", f"I found a workaround:\n\n```python\n{CORRECTED}```"),
        ("ann", "Sorry for the delay, it still fails."),
    ],
)
def test_other_replies_change_nothing(author, reply):
    report = read((author, reply))
    assert (report.snippet, report.other_code) == (SCRIPT, False)


def test_a_forgotten_setting_goes_after_the_imports():
    setting = "torch._dynamo.config.capture_scalar_outputs = True"
    assert (
        f"{setting}\n\ndef scale"
        in read(("ann", f"I forgot this line:\n\n```python\n{setting}\n```")).snippet
    )


def test_a_correction_that_fits_nowhere_keeps_the_report_from_being_cleared():
    assert read(("ann", "Sorry, I left out\n\n```python\nwarm_up(loader, steps=3)\n```")).other_code


def test_a_copied_thread_that_does_not_name_its_author_can_only_reproduce():
    text = f"torch.compile fails\n\n{BODY}\nann commented\n\nSorry, it is\n\n```python\n{CORRECTED}```\n"
    job = plan(read_issue(issue_from_text(text)), Matrix())
    assert (job.snippet, job.repaired) == (CORRECTED, True)


@pytest.mark.parametrize(
    ("script", "repaired"),
    [
        (SCRIPT, False),
        (SCRIPT.replace("    ", "\N{NO-BREAK SPACE}" * 4), False),
        (SCRIPT.replace("import torch", ""), True),
    ],
)
def test_undoing_paste_damage_does_not_count_as_a_repair(script, repaired):
    assert plan(read(body=f"It fails:\n\n```python\n{script}```\n"), Matrix()).repaired == repaired


@pytest.mark.parametrize(
    ("said", "device"),
    [
        ("It works fine on CPU.", "cuda"),
        ("This only happens on CUDA.", "cuda"),
        ("I can't reproduce it on the CPU.", "cuda"),
        ("On CPU the result is correct.", "cuda"),
        ("CPU is fine, the GPU gives NaNs.", "cuda"),
        ("Wrong on AMD GPUs only.", "rocm"),
        ("It is MPS-specific.", "mps"),
        ("It doesn't work on CPU.", None),
        ("Eager works on CPU.", None),
        ("I only tested on CUDA.", None),
        ("It works on CUDA but fails on CPU.", None),
        ("It works with CPU offload.", None),
        ("It happens not only on CUDA.", None),
    ],
)
def test_the_device_that_the_bug_needs(said, device):
    assert read(body=f"{said}\n\n{BODY}").environment.only_on == device


SHOWN = """
`pip install -U my-kernels==0.3 'ring_tools[gpu]' -r wants.txt --index-url https://example.com/simple`
  File "/env/lib/python3.11/site-packages/accelerate/hooks.py", line 3, in send
  File "/home/ann/helpers/util.py", line 1, in load
house-style==2.1
"""


def test_packages_are_known_by_a_version_an_install_or_a_path():
    assert set(read(body=BODY + SHOWN).installed) == {"my-kernels", "ring-tools", "accelerate", "house-style"}


def test_a_private_issues_packages_are_not_looked_up():
    assert read(body=BODY + SHOWN, is_private=True).installed == ["accelerate"]


def test_a_package_is_named_by_a_sentence_on_installing_it():
    assert read(body=f"Only with einops installed. I use it for transformers.\n\n{BODY}").named_packages == [
        "einops"
    ]


def test_what_the_script_printed_is_kept():
    body = f"It gives `tensor([3., 4.])`:\n\n```python\n{SCRIPT}```\n\n```\nFalse\n```\n\n### Versions\n\nx 1"
    assert read(body=body, title="Wrong result").output == ["tensor([3., 4.])", "False"]
