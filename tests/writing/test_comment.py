import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from rich.console import Console

from bot.jobs import plan
from bot.reading.report import Report
from bot.writing.comment import write_comment
from bot.writing.labels import PROFILES, labels_for
from bot.writing.terminal import summary
from testkit.fake_executor import FakeExecutor, error, failing, history_executor, passing, releases, triage
from workers.schema.observation import Run
from workers.schema.triage import Findings, Matrix, ReportedEnvironment, ReportedFailure

REPORT = Report(is_compile=True, environment=ReportedEnvironment(torch="2.5.0+cu124"))


def comment_on(history, reported="2.5.0"):
    return write_comment(REPORT, triage(history_executor(history), reported), "acme/widgets#7")


@pytest.mark.parametrize(
    ("history", "opening"),
    [
        (
            "2.4.0+ 2.5.0x 2.6.0+",
            "**Regression in torch 2.5.0**, fixed in 2.6.0. Last good: 2.4.0 ([compare](",
        ),
        ("2.4.0+ 2.5.0x 2.6.0x", "**Regression in torch 2.5.0**, still failing in 2.6.0"),
        ("2.3.0+ 2.4.0? 2.5.0x", "**Regression in torch after 2.3.0, by 2.5.0**"),
        ("2.4.0x 2.5.0x 2.6.0+", "**Reproduced on torch 2.5.0**, fixed in 2.6.0. No earlier release"),
        ("2.5.0x 2.6.0+", "**Reproduced on torch 2.5.0**, fixed in 2.6.0. Fails in Dynamo."),
        ("2.5.0x 2.6.0x", "**Reproduced on torch 2.5.0**, still failing in 2.6.0, the newest tried. Fails"),
        ("2.5.0x 2.6.0?", "**Reproduced on torch 2.5.0**, not known to be fixed"),
        ("2.5.0x 2.6.0? 2.7.0+", "**Reproduced on torch 2.5.0**, passing again by 2.7.0"),
        ("2.5.0x 2.6.0+ 2.7.0x", "**Reproduced on torch 2.5.0**, fixed in 2.6.0, but failing again in 2.7.0"),
        ("2.5.0+ 2.6.0+", "**Not reproduced** on torch 2.5.0"),
        ("2.4.0+ 2.6.0+", "**No verdict**"),
    ],
)
def test_the_first_line_is_the_answer(history, opening):
    assert comment_on(history).startswith(opening)


def test_the_table_marks_the_reported_release_and_names_the_untried():
    text = comment_on("2.5.0x 2.6.0x 2.7.0x 2.8.0x")
    assert "| torch | 2.5.0 (reported) | 2.6.0 | 2.8.0 |" in text
    assert "Not tried: 2.7.0" in text


def test_releases_that_passed_while_the_failure_was_looked_for_are_in_the_table():
    failure = ReportedFailure(type="Unsupported", message="cannot trace this")
    found = triage(history_executor("2.1.0x 2.2.0+ 2.3.0+ 2.4.0+ 2.5.0+"), failure=failure)
    text = write_comment(REPORT, found, "issue.md")
    assert "| FAIL | pass | pass | pass | pass |" in text
    assert "Not tried" not in text


@pytest.mark.parametrize(
    ("message", "is_flagged"),
    [("cannot trace this", False), ("42", False), (None, False), ("no such method", True)],
)
def test_a_failure_that_only_shares_the_reported_line_is_flagged(message, is_flagged):
    failure = ReportedFailure(type="Unsupported", message=message, line="return x + 1")
    executor = FakeExecutor(lambda e: failing(error(user_code="return x + 1")), torch=releases(["2.5.0"]))
    report = REPORT.model_copy(update={"failure": failure})
    text = write_comment(report, triage(executor, "2.5.0", failure=failure), "issue.md")
    assert text.startswith("**Reproduced")
    assert ("The error's message differs from the issue's." in text) == is_flagged


def test_a_release_that_fails_in_another_way_says_how():
    assert "- 2.6.0: stops with `Unsupported: cannot trace this`" in comment_on("2.5.0x 2.6.0?")


@pytest.mark.parametrize(("prints", "advice"), [(True, "prints the same"), (False, "collect_env")])
def test_a_difference_that_is_printed_uncompiled_too_is_explained(prints, advice):
    seen = passing().model_copy(update={"plain": Run(ended="finished") if prints else None})
    report = REPORT.model_copy(update={"failure": ReportedFailure(kind="wrong-result")})
    found = triage(FakeExecutor(lambda e: seen, torch=releases(["2.5.0"])), "2.5.0", failure=report.failure)
    first, second = write_comment(report, found, "issue.md").splitlines()[:2]
    assert first.rstrip().endswith("the results match eager.")
    assert advice in second


def test_refused_arguments_get_no_verdict_and_a_next_step():
    refusal = error(stage="script", chain=["TypeError"], message="unexpected 'full_graph'", call=None)
    seen = failing(refusal, refused=True, calls=0, call_errors=[])
    found = triage(FakeExecutor(lambda e: seen, torch=releases(["2.5.0"])), "2.5.0")
    first, second = write_comment(REPORT, found, "issue.md").splitlines()[:2]
    assert first.startswith("**No verdict**: torch.compile refuses its arguments")
    assert second == "Tried on torch 2.5.0. Please check them against the error below."


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "the issue has none"),
        ({"script_link": True}, "behind a link"),
        ({"snippet": "f(batch)", "undefined_names": ["f", "batch"]}, "doesn't define `f`, `batch`"),
        ({"snippet": "f(", "syntax_error": "line 1: never closed"}, "`line 1: never closed`"),
        ({"is_defect": False}, "Nothing was run"),
    ],
)
def test_with_nothing_to_run_the_comment_says_what_is_missing(fields, expected):
    report = REPORT.model_copy(update=fields)
    assert expected in write_comment(report, plan(report, Matrix()), "issue.md")


def with_text_everywhere(text):
    environment = ReportedEnvironment(torch=text, python=text, gpu=text, os=text)
    report = Report(is_compile=True, environment=environment, repairs=[text] * 50, variables={"A": text})
    return report, FOUND.model_copy(
        update={"evidence": text, "script": text, "place": "lowering", "culprit": text}
    )


FOUND = triage(history_executor("2.4.0+ 2.5.0x 2.6.0+"), "2.5.0")
PIECES = [
    "@CANARY",
    "![a](//CANARY)",
    "<img CANARY>",
    "\n/triage CANARY",
    "`",
    "```",
    "~~~",
    "\n",
    "\r",
    "|",
    "\\",
    "</details>",
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_foreign_text_stays_inside_code(text):
    tokens = (
        MarkdownIt("commonmark").enable("table").parse(write_comment(*with_text_everywhere(text), "a/b#1"))
    )
    leaves = [leaf for token in tokens for leaf in token.children or [token]]
    outside = [leaf for leaf in leaves if leaf.type not in ("fence", "code_inline")]
    assert not [leaf for leaf in outside if "CANARY" in leaf.content + str(leaf.attrs)]


@pytest.mark.parametrize("unit", ["x", "`", "`x", "\n"])
def test_a_comment_fits_whatever_the_script_prints(unit):
    assert len(write_comment(*with_text_everywhere("a" + unit * 500_000), "a/b#1")) < 60_000


def test_a_script_cannot_steer_the_terminal():
    console = Console(record=True, force_terminal=False)
    with console.capture() as captured:
        console.print(summary(*with_text_everywhere("\x1b]0;title\x07[bold]kept"), []))
    assert "\x1b" not in captured.get()
    assert "[bold]kept" in captured.get()


@pytest.mark.parametrize(
    ("profile", "fixed", "unscripted"),
    [
        (
            "neutral",
            ["compile", "reproduced", "dynamo", "regression", "fixed in newer release", "has workaround"],
            ["compile", "needs repro"],
        ),
        (
            "pytorch",
            ["oncall: pt2", "module: dynamo", "module: regression", "has workaround"],
            [],
        ),
        ("diffusers", ["torch.compile"], ["torch.compile", "needs-code-example"]),
    ],
)
def test_labels_by_profile(profile, fixed, unscripted):
    assert labels_for(REPORT, FOUND, PROFILES[profile]) == fixed
    assert labels_for(REPORT, Findings(status="needs-repro"), PROFILES[profile]) == unscripted
