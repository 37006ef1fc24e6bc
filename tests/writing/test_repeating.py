"""Checks that the command in a comment, when a shell runs it, leads to the same verdict."""

import json
import subprocess

import pytest
from markdown_it import MarkdownIt

from bot.jobs import parse_versions, plan
from bot.reading.reader import read_issue
from bot.reading.report import Report
from bot.sources import issue_from_json
from bot.writing.comment import write_comment
from testkit.fake_executor import SCRIPT, history_executor
from workers.errors import UnusableInputError
from workers.schema.triage import Matrix, ReportedEnvironment, ReportedFailure
from workers.search.investigate import investigate

AWKWARD = f'{SCRIPT}note = """\nEOF\n$(touch x) `id` ``````````` é\n"""\n'
SHOWING = "compile-triage() { printf '%s\\n' \"$*\"; cat; }\n"


def report_on(torch, script=AWKWARD):
    failure = ReportedFailure(type="Unsupported", message="cannot trace this")
    environment = ReportedEnvironment(torch=torch)
    variables = {"TORCH_LOGS": "+dynamo"}
    return Report(
        is_compile=True, snippet=script, environment=environment, failure=failure, variables=variables
    )


def comment_on(report, history, matrix):
    found = investigate(plan(report, matrix), history_executor(history), print)
    # The command stands wherever there is no reproducer, as for a known failure.
    return write_comment(report, found.model_copy(update={"reproducer": None}), "acme/private#7")


def command_in(comment):
    return [token.content for token in MarkdownIt().parse(comment) if token.info == "shell"][-1]


@pytest.mark.parametrize(
    ("torch", "history"),
    [
        ("2.5.0+cu124", "2.1.0+ 2.2.0+ 2.3.0x 2.3.1x 2.4.0x 2.4.1x 2.5.0x 2.6.0+ 2.7.0+ 2.8.0+"),
        ("2.6.0.dev20241101", "2.5.0+ 2.6.0.dev20241101x 2.6.0+"),
    ],
    ids=["a release", "a nightly"],
)
def test_it_needs_nothing_but_itself(torch, history, tmp_path):
    first = comment_on(report_on(torch), history, Matrix())
    shell = ["bash", "-c", SHOWING + command_in(first)]
    words, given = subprocess.run(shell, cwd=tmp_path, capture_output=True, text=True).stdout.splitlines()
    report = read_issue(issue_from_json(given))
    assert (words.split()[:2], report, list(tmp_path.iterdir())) == (["triage", "-"], report_on(torch), [])
    again = comment_on(report, history, Matrix(versions=parse_versions(words.split()[-1])))
    assert again.splitlines()[:2] == first.splitlines()[:2]


def test_where_the_script_is_too_long_it_names_the_issue_and_says_so():
    command = command_in(comment_on(report_on("2.5.0", SCRIPT + "x = 1\n" * 3000), "2.5.0x", Matrix()))
    assert "as it is now" in command
    assert "'acme/private#7'" in command


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"variables": {"LD_PRELOAD": "x"}}, "LD_PRELOAD"), ({"snippet": 3}, "report.snippet")],
)
def test_a_saved_report_is_checked_like_any_input(fields, cause):
    with pytest.raises(UnusableInputError, match=cause):
        issue_from_json(json.dumps({"report": {"is_compile": True, **fields}}))
