"""The grading of verdicts.py, and the shape of its cases. Nothing here runs a triage."""

from typing import get_args

import pytest

from benchmarks import verdicts
from benchmarks.verdicts import CASES, RELEASES, Truth, all_names, grade
from workers.schema.triage import Kind, Status

CAME_AND_WENT = Truth("reproduced", ["2.5.1"], "error")
NEW = Truth("reproduced", ["2.6.0"], "error")
BY_DESIGN = Truth("reproduced", list(RELEASES), "error", by_design=True)
MISTAKE = Truth("not-a-compile-bug", list(RELEASES))
NEEDS_GPU = Truth("needs-gpu", list(RELEASES))


def found(status="reproduced", last_good=None, first_bad=None, fixed_in=None, kind="error", by_design=None):
    boundaries = {"last_good": last_good, "first_bad": first_bad, "fixed_in": fixed_in}
    return {"status": status, "kind": kind, "by_design": by_design, **boundaries}


@pytest.mark.parametrize(
    ("truth", "answer", "expected"),
    [
        (CAME_AND_WENT, found("reproduced", *RELEASES), "exact"),
        (CAME_AND_WENT, found("reproduced", *RELEASES, by_design=False), "exact"),
        (CAME_AND_WENT, found("reproduced", "2.4.1", "2.5.1"), "unsure"),
        (CAME_AND_WENT, found("inconclusive"), "unsure"),
        (CAME_AND_WENT, found("not-reproduced"), "wrong"),
        (CAME_AND_WENT, found("reproduced", "2.5.1"), "wrong"),
        (CAME_AND_WENT, found("reproduced", *RELEASES, kind="crash"), "wrong"),
        (CAME_AND_WENT, found("reproduced", *RELEASES, by_design=True), "wrong"),
        (NEW, found("reproduced", "2.5.1", "2.6.0"), "exact"),
        (NEW, found("reproduced", "2.4.1"), "unsure"),
        (NEW, found("reproduced", "2.4.1", "2.5.1"), "wrong"),
        (BY_DESIGN, found(by_design=True), "exact"),
        (BY_DESIGN, found(), "unsure"),
        (BY_DESIGN, found(by_design=False), "wrong"),
        (BY_DESIGN, found(by_design=True, last_good="2.4.1"), "wrong"),
        (BY_DESIGN, found(by_design=True, fixed_in="2.6.0"), "wrong"),
        (MISTAKE, found("not-a-compile-bug"), "exact"),
        (MISTAKE, found("reproduced"), "wrong"),
        (NEEDS_GPU, found("needs-gpu"), "exact"),
        (NEEDS_GPU, found("inconclusive"), "unsure"),
        (NEEDS_GPU, found("not-reproduced"), "wrong"),
    ],
)
def test_a_false_claim_is_wrong_and_a_missing_one_is_unsure(truth, answer, expected):
    assert grade(truth, answer)[0] == expected


@pytest.mark.parametrize(
    ("status", "summary", "exit_status"),
    [("inconclusive", "0 exact, 1 unsure, 0 wrong", 0), ("reproduced", "0 exact, 0 unsure, 1 wrong", 1)],
)
def test_only_a_wrong_verdict_fails_the_command(monkeypatch, capsys, status, summary, exit_status):
    monkeypatch.setattr(verdicts, "triage", lambda case: found(status))
    assert verdicts.main(["only-rounding"]) == exit_status
    assert capsys.readouterr().out.splitlines()[-1] == summary


@pytest.mark.parametrize("name", all_names())
def test_a_case_is_whole(name):
    truth = Truth.of(CASES / name)
    assert (CASES / name / "repro.py").is_file()
    assert truth.status in get_args(Status)
    assert " ".join(truth.fails_on) in " ".join(RELEASES)
    if truth.status == "reproduced":
        assert truth.fails_on and truth.kind in get_args(Kind)
