"""Checks that reasons are stored as codes, and are put into words only for output."""

from typing import get_args

import pytest

from bot.reading.report import Report
from bot.store.migrations.codes import TABLES, with_codes
from bot.writing.advice import workaround_title
from bot.writing.comment import write_comment
from bot.writing.json_output import to_json
from bot.writing.reasons import WORDS
from testkit.fake_executor import FakeExecutor, failing, passing, releases, triage
from workers.known import known_failures
from workers.schema.kinds import KINDS, Kind
from workers.schema.observation import Error, Observation, Run
from workers.schema.reasons import Reason, ReasonCode
from workers.schema.triage import Findings, Trial, Workaround
from workers.search.catalogue import GIVING_UP, NARROW, keeping_out

CODES = {code for literal in get_args(ReasonCode) for code in get_args(literal)}
TRIAL = {"python": "3.11", "device": "cpu", "packages": {"torch": "2.6.0"}, "outcome": "other", "seconds": 0}


def test_each_code_has_words_and_each_kind_an_entry():
    assert (set(WORDS), set(KINDS)) == (CODES, set(get_args(Kind)))
    assert set(TABLES["reasons"].values()) <= CODES


def test_the_remedies_of_a_known_failure_have_names_of_their_own():
    for known in known_failures().values():
        assert len({remedy.name for remedy in known.remedies}) == len(known.remedies)


def test_words_are_in_the_users_json_and_not_in_what_is_stored():
    upgrade = Workaround(kind="upgrade", package="torch", verified_on="2.7.0", code="", verified=True)
    trial = Trial(**TRIAL, why=Reason("no-graph"), observation=Observation())
    findings = Findings(
        status="inconclusive", why=Reason("missing-package", "a"), workarounds=[upgrade], trials=[trial]
    )
    shown = to_json(findings)
    assert shown["reason"] == "the script imports `a`, which the runner doesn't install"
    assert shown["trials"][0]["reason"] == "no graph was compiled"
    assert shown["workarounds"][0]["title"] == "upgrade to torch 2.7.0"
    assert not any(word in findings.model_dump_json() for word in ("reason", "title"))
    assert Findings.model_validate(with_codes(shown)) == findings


@pytest.mark.parametrize(
    "entry", [*NARROW, *GIVING_UP, keeping_out("helper")], ids=lambda entry: str(entry.override)
)
def test_a_stored_title_becomes_the_override_that_it_named(entry):
    workaround = Workaround(kind="override", override=entry.override, code="x", verified=True)
    old = {"title": workaround_title(workaround), "code": "x", "verified": True}
    assert Workaround.model_validate(with_codes(old)) == workaround


@pytest.mark.parametrize(
    ("title", "kind", "remedy"),
    [
        ("upgrade to torch 2.7.0", "upgrade", None),
        ("downgrade to torch 2.7.0, with the libraries of its date", "downgrade", None),
        ("set `force_upcast = False`, with a VAE that is made for float16", "remedy", "no-upcast"),
        ("do what no release knows of", "remedy", ""),
    ],
)
def test_other_stored_titles_read_as_before(title, kind, remedy):
    old = {"title": title, "code": "x", "verified": True, "package": "torch", "verified_on": "2.7.0"}
    new = Workaround.model_validate(with_codes(old))
    assert (workaround_title(new), new.kind, new.remedy and new.remedy.name) == (title, kind, remedy)


@pytest.mark.parametrize(
    ("problem", "why"),
    [
        ("could not be installed: https://a:secret@index/ refused", Reason("not-installed")),
        ("torch 2.1.0 doesn't support Python 3.12", Reason("unsupported-python")),
        ("the trial met its scratch disk limit", Reason("disk-limit")),
        ("this release has no torch.a.b", Reason("missing-setting", "torch.a.b")),
        ("the trial gave no usable report: a\nb", Reason("no-report")),
    ],
)
def test_a_stored_problem_becomes_a_code_and_keeps_its_detail(problem, why):
    converted = with_codes(TRIAL | {"reason": problem, "observation": {"problem": problem}})
    trial = Trial.model_validate(converted)
    assert (trial.why, trial.observation.not_run, trial.observation.problem) == (why, why.code, problem)
    assert with_codes(converted) == converted


def test_a_stored_sentence_without_a_code_is_kept():
    old = {"status": "inconclusive", "reason": "the script could not be run"}
    assert to_json(Findings.model_validate(with_codes(old)))["reason"] == old["reason"]


def test_why_a_release_gave_no_answer_is_folded_and_has_no_path_of_the_sandbox():
    message = "no name 'x' in 'torch.nn' (/env/lib/python3.11/site-packages/torch/nn.py), from /work/repro.py"
    stopped = Run(ended="raised", error=Error(stage="script", chain=["ImportError"], message=message))
    seen = {"2.4.0": passing(), "2.5.0": Observation(eager=stopped, plain=stopped, compiled=stopped)}
    executor = FakeExecutor(
        lambda experiment: seen.get(experiment.cell.packages["torch"], failing()),
        torch=releases([*seen, "2.6.0"]),
    )
    unfolded, _, folds = write_comment(Report(is_compile=True), triage(executor, "2.6.0"), "a.md").partition(
        "<details>"
    )
    assert "ImportError" not in unfolded
    assert "'torch.nn' (torch/nn.py), from repro.py`" in folds
