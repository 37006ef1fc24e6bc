"""What successive sweeps conclude about one issue, as new versions come out."""

from dataclasses import replace

import pytest

from bot.reading.report import Report
from bot.writing.comment import write_comment
from bot.writing.labels import labels_for
from bot.writing.transitions import transition_words
from testkit.fake_executor import SCRIPT, job, passing, releases
from tests.sweep.releases import BUG, MARKS, Index
from workers.daemon.attempt import run_check
from workers.schema.observation import Observation
from workers.schema.sweep import Check
from workers.schema.triage import Findings
from workers.search.investigate import investigate
from workers.sweep.shared_executor import SweepExecutor

REPORT = Report(is_compile=True)
N1, N2, N3, N4 = (f"2.7.0.dev2025010{day}" for day in range(1, 5))


class Repro:
    def __init__(self, index, **details):
        self.index, self.job = index, job("2.5.1", **details)
        self.findings = investigate(self.job, index, lambda progress: None)
        assert self.findings.status == "reproduced"

    def sweep(self, history=""):
        """Publish the new versions, run one sweep, and return what it would report."""
        self.index.publish(history)
        check = Check(id=1, job=self.job, findings=self.findings)
        self.checked = run_check(check, SweepExecutor(self.index), lambda progress: None)
        self.findings = Findings.model_validate_json(
            (self.checked.findings or self.findings).model_dump_json()
        )
        return [transition_words(turn) for turn in self.checked.turns]

    @property
    def comment(self):
        return write_comment(REPORT, self.findings, "a/b#1")

    @property
    def labels(self):
        return labels_for(REPORT, self.findings)


@pytest.fixture
def repro():
    return Repro(Index("2.4.1+ 2.5.1x"))


@pytest.mark.parametrize(
    "nights",
    [
        {"2.6.0x": []},
        {"2.6.0?": []},
        {"2.6.0+": ["fixed in 2.6.0"], "2.7.0+": []},
        {"2.6.0?": [], "2.7.0+": ["passing again by 2.7.0"]},
        {"2.6.0+": ["fixed in 2.6.0"], "2.7.0?": [], "2.8.0x": ["failing again by 2.8.0"]},
        {"2.6.0+": ["fixed in 2.6.0"], "2.7.0x": ["back in 2.7.0"], "2.8.0+": ["fixed in 2.8.0"]},
        {"2.6.0+ 2.7.0x": ["fixed in 2.6.0", "back in 2.7.0"]},
        {"2.6.0x 2.6.1+ 2.7.0+ 2.8.0+ 2.9.0+": ["fixed in 2.6.1"]},
        {"2.6.0+": ["fixed in 2.6.0"], "2.5.2+": ["fixed in 2.5.2"]},
        {"2.4.2+": []},
        {f"{N1}x": [], f"{N2}x {N3}+ {N4}+": [f"fixed in {N3} (nightly)"], "2.7.0+": ["fixed in 2.7.0"]},
        {f"{N1}+": [f"fixed in {N1} (nightly)"], f"2.6.0x {N2}+": [], f"{N3}x": [f"back in {N3} (nightly)"]},
        {f"2.6.0+ {N1}+": ["fixed in 2.6.0"], f"{N2}?": [], f"{N3}x": [f"back in {N3} (nightly)"]},
    ],
    ids=" / ".join,
)
def test_each_fix_and_relapse_is_reported_once(repro, nights):
    for history, news in nights.items():
        assert repro.sweep(history) == news
        assert all(words in repro.comment for words in news[-1:])
        assert (repro.sweep(), repro.index.experiments, repro.checked.findings) == ([], [], None)


def test_a_sweep_ends_where_a_new_triage_would(repro):
    repro.sweep("2.6.0+")
    repro.sweep("2.7.0x")
    anew = Repro(repro.index).findings
    same = {"releases", "last_good", "first_bad", "fixed_in", "next_good", "fails_again", "workarounds"}
    assert repro.findings.model_dump(include=same) == anew.model_dump(include=same)


def test_no_change_costs_one_trial_and_a_fix_is_confirmed_in_a_fresh_process(repro):
    repro.sweep("2.6.0x")
    assert repro.index.tried == ["2.6.0"]
    repro.sweep("2.7.0+")
    fresh = {each.packages["torch"] for each in repro.findings.trials if each.fresh}
    assert {"2.6.0", "2.7.0"} <= fresh


def test_a_pass_that_a_fresh_process_does_not_repeat_is_no_fix(repro):
    repro.index.behave = lambda each: BUG if each.fresh else passing()
    assert repro.sweep("2.6.0+") == []
    assert "fixed in" not in repro.comment
    assert "2.6.0: it passes under the bot's harness, but not when it runs by itself" in repro.comment


def test_a_pass_that_compiled_nothing_is_no_fix(repro):
    repro.index.behave = lambda each: passing(graphs=0)
    assert repro.sweep("2.6.0+") == []


def test_labels_follow_the_latest_fix_or_relapse(repro):
    def marks():
        return {"fixed in newer release", "failing again"} & {*repro.labels}

    repro.sweep(f"{N1}+")
    assert marks() == {"fixed in newer release"}
    repro.sweep(f"{N2}x")
    assert marks() == {"failing again"}
    repro.sweep("2.7.0+")
    assert marks() == {"fixed in newer release"}


def test_findings_do_not_grow_with_the_nights(repro):
    repro.sweep(f"{N1}x")
    count = len(repro.findings.trials)
    for night in (N2, N3, N4):
        repro.sweep(f"{night}x")
        assert repro.index.tried == [night]
    assert len(repro.findings.trials) == count


def test_a_release_that_could_not_be_installed_is_tried_again_and_is_no_neighbour(repro):
    assert repro.sweep("2.6.0-") == []
    assert [fault.kind for fault in repro.checked.faults] == ["uninstallable"]
    assert repro.sweep("2.6.0+") == ["fixed in 2.6.0"]
    assert repro.sweep("2.7.0- 2.8.0x") == ["failing again by 2.8.0"]


def test_a_version_that_fails_the_canary_brings_nothing_back(repro):
    repro.sweep("2.6.0+")
    assert repro.sweep(f"{N1}!") == []
    assert [(fault.version, fault.kind) for fault in repro.checked.faults] == [(N1, "broken")]


def test_a_release_that_drops_the_python_is_tried_on_another():
    index = Index("2.4.1+ 2.5.1x", pythons=("3.11", "3.12"))
    repro = Repro(index)
    index.marks["2.6.0"] = "+"
    index.publish = lambda history: None
    index.offered["torch"] = [
        *releases(["2.4.1", "2.5.1"], ("3.11", "3.12")),
        *releases(["2.6.0"], ("3.12",)),
    ]
    assert repro.sweep() == ["fixed in 2.6.0"]
    assert {
        (each.packages["torch"], each.outcome) for each in repro.findings.trials if each.python == "3.12"
    } == {
        ("2.5.1", "bad"),
        ("2.6.0", "good"),
    }


@pytest.mark.parametrize(
    ("with_it", "is_withdrawn"), [("+", False), ("x", True), ("?", True), ("-", False), ("dropped", True)]
)
def test_a_workaround_that_stops_working_is_withdrawn(with_it, is_withdrawn):
    marks = MARKS | {"dropped": Observation(not_run="missing-setting", missing_setting="a.b")}

    def behave(experiment):
        if experiment.override and experiment.override.arguments.get("dynamic") is False:
            return marks[with_it if experiment.cell.packages["torch"] == "2.6.0" else "+"]
        return BUG

    index = Index("2.5.1x")
    index.behave = behave
    repro = Repro(index, script=f"{SCRIPT}torch._dynamo.config.automatic_dynamic_shapes = True\n")
    assert "pass `dynamic=False`" in repro.comment.splitlines()[1]
    repro.sweep("2.6.0x")
    assert bool(repro.checked.withdrawals) == is_withdrawn
    assert ("dynamic=False" not in repro.comment.splitlines()[1]) == is_withdrawn
    assert ("withdrawn: it no longer works on torch 2.6.0" in repro.comment) == is_withdrawn
    assert ("has workaround" not in repro.labels) == is_withdrawn


def test_a_librarys_main_branch_is_followed_to_the_commit():
    index = Index("2.5.1x", diffusers=releases(["0.31.0"]))
    index.behave = lambda each: passing() if each.cell.packages["diffusers"][-1] in "cd" else BUG
    repro = Repro(index, script=SCRIPT + "import diffusers\n", packages={"diffusers": "0.31.0"})
    index.main = ["a" * 40]
    assert repro.sweep() == []
    index.main += [letter * 40 for letter in "bcd"]
    assert repro.sweep() == ["fixed in main at cccccccccccc"]
    assert "fixed in newer release" in repro.labels
    index.offered["diffusers"].append(replace(index.offered["diffusers"][0], version="0.31.1"))
    assert repro.sweep() == []  # a patch from a side branch, which lacks the fix


def test_a_pinned_torch_meets_no_nightly():
    repro = Repro(Index("2.5.1x"), versions={"torch": ["2.5.1"]})
    assert (repro.sweep(f"{N1}+"), repro.index.experiments) == ([], [])
