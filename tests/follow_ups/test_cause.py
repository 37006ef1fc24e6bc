"""The search for the definitions that broke a script or fixed it."""

import subprocess

import pytest

from bot.reading.report import Report
from bot.writing.comment import write_comment
from bot.writing.follow_ups import cause_lines
from testkit.fake_executor import history_executor, triage
from tests.follow_ups.toy_torch import FILE
from workers.follow_ups.cause.changes import Changes
from workers.follow_ups.cause.definitions import SourceFile
from workers.follow_ups.cause.ranking import LinesRun, Ranking

HELPER = "\n\ndef clamp(size):\n    return min(size, 1)\n"


def names(cause):
    return [definition.name for definition in cause.definitions]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"update": "size + 9", "unused": 1, "prepare": 1}, ["update"]),
        ({"prepare": 9, "first": 1}, ["prepare"]),
        ({"limit": -1, "first": 1}, ["LIMIT"]),
        ({"prepare": 9, "update": "size + 9", "unused": 1}, ["prepare", "update"]),
    ],
)
def test_the_smallest_set_is_named(torch, bad, cause):
    torch.change(**bad)
    torch.release("2.5.0")
    found = torch.follow(asked=["cause"])
    assert (names(found.cause), found.cause.verified, found.cause.both_ways, found.fix) == (
        cause,
        True,
        True,
        None,
    )
    assert "first = " not in "".join(line for line in found.cause.patch.splitlines() if line[0] in "+-")


def test_a_fix_brings_its_helper_and_its_patch_applies(torch, tmp_path):
    torch.change(prepare=9)
    torch.release("2.5.0")
    torch.change(update="clamp(size)", more=HELPER, unused=2)
    torch.release("2.6.0")
    found = torch.follow(asked=["cause"])
    assert (names(found.cause), names(found.fix)) == (["prepare"], ["update", "clamp"])
    assert cause_lines(found)[0] == f"**Caused by** the change to `prepare` in `{FILE}` (verified both ways)."
    (tmp_path / FILE).parent.mkdir(parents=True)
    (tmp_path / FILE).write_text(torch.files["2.5.0"])
    subprocess.run(["patch", "-p1", "--fuzz=0"], input=found.fix.patch, text=True, cwd=tmp_path, check=True)
    assert (tmp_path / FILE).read_text().split() == torch.files["2.6.0"].replace(
        "return 2", "return 0"
    ).split()


def test_a_patch_that_fails_in_a_fresh_process_is_not_named(torch):
    torch.change(prepare=9, first=1)
    torch.release("2.5.0")
    run = torch.behave
    torch.behave = lambda each: run(each.__class__(**vars(each) | {"sources": {}}))
    found = torch.follow(asked=["cause"])
    assert found.cause is None
    assert cause_lines(found) == [
        "**The cause was not found** in the code between torch 2.4.0 and 2.5.0. "
        "The script runs 2 changed definitions. "
        f"Taken alone, these don't cure it: `update` in `{FILE}`."
    ]


def test_a_patch_is_printed_whole_or_not_at_all(torch):
    torch.change(prepare=9)
    torch.release("2.5.0")
    found, findings = torch.follow(asked=["cause"]), triage(history_executor("2.4.0+ 2.5.0x"), "2.5.0")
    assert found.cause.patch in write_comment(Report(is_compile=True), findings, "a/b#1", found)
    long = found.model_copy(update={"cause": found.cause.model_copy(update={"patch": "+x\n" * 30_000})})
    comment = write_comment(Report(is_compile=True), findings, "a/b#1", long)
    assert "too long for a comment" in comment and "+x" not in comment


@pytest.mark.parametrize(
    ("bad", "good", "acts_at_import"),
    [
        ("@register(1)\ndef rule(): a()", "@register(2)\ndef rule(): a()", True),
        ("@register(1)\ndef rule(): a()", "@register(1)\ndef rule(): b()", False),
        ("@functools.lru_cache(None)\ndef rule(): a()", "@functools.lru_cache(None)\ndef rule(): b()", True),
        ("", "@register(1)\ndef rule(): a()", True),
        ("", "def rule(): a()", False),
    ],
)
def test_a_change_that_a_warm_process_would_miss_is_known(bad, good, acts_at_import):
    changes = Changes(*(lambda file, text=text: SourceFile(f"import os\n{text}\n") for text in (bad, good)))
    assert [*map(changes.acts_at_import, changes.hunks(FILE, ("rule", 0)))] == [acts_at_import]


def test_a_function_that_a_cure_avoids_is_tried_first():
    source = "def early():\n    return {0}\ndef late():\n    return {0}\n"
    changes = Changes(*(lambda file, value=value: SourceFile(source.format(value)) for value in (1, 2)))
    ran = LinesRun({FILE: {2: 0, 4: 1}}, {})
    for line, first in (2, "late"), (4, "early"):
        ranking = Ranking(changes, ran, ran, [], "inductor", cured={FILE: {line: 0}})
        assert ranking.candidates()[0].key[0] == first
