"""What follow-ups add to the comment, and the draft for PyTorch's tracker."""

from markdown_it import MarkdownIt
from rich.console import Console

from bot.reading.reader import read_issue
from bot.reading.report import Issue, Report
from bot.writing.comment import write_comment
from bot.writing.terminal import follow_up_summary
from bot.writing.upstream import upstream_draft
from testkit.fake_executor import history_executor, job, triage
from tests.follow_ups import toy
from tests.follow_ups.repositories import followed
from tests.follow_ups.test_minimising import MODEL, always, never
from workers.schema.follow_up import (
    Bisection,
    BorrowedWorkaround,
    Commit,
    Duplicate,
    FollowUpResult,
    MinimisedScript,
    PullRequest,
    PullRequestAnswer,
    Suspect,
)

REPORT = Report(is_compile=True)
FINDINGS = triage(history_executor("2.4.0+ 2.5.0x"), "2.5.0")
HASH, HOME = "ab" * 20, "huggingface/diffusers"


def result_with(text):
    """Return follow-up results that have this text in every field that a stranger can write."""
    commit = Commit(hash=HASH, subject=text, pull_request=12)
    where = {"package": "diffusers", "repository": HOME, "older": "0.1.0", "newer": "0.2.0"}
    tried = {
        "asked": PullRequest(number=7),
        "repository": HOME,
        "head": HASH,
        "base": HASH,
        "cell": FINDINGS.baseline,
    }
    sizes = {"lines_before": 9, "lines_after": 2, "is_complete": False}
    return FollowUpResult(
        bisections=[Bisection(**where, change=change, commit=commit) for change in ("broke", "fixed")],
        suspects=[Suspect(**dict(commit), repository="pytorch/pytorch", touches=[text] * 9)] * 5,
        pull_requests=[PullRequestAnswer(**tried, effect="changes-error", error=text)] * 5,
        minimal=text,
        minimal_test=text,
        shrinking=MinimisedScript(**sizes, evidence=text, fails_on=[FINDINGS.baseline], passes_on=[]),
        duplicates=[Duplicate(source=text, workarounds=[BorrowedWorkaround(title=text, works=None)] * 4)] * 3,
        wants_upstream=True,
    )


def test_the_verdict_keeps_the_first_two_lines_and_the_pull_requests_are_linked():
    comment = write_comment(REPORT, FINDINGS, "a/b#1", result_with("words"))
    assert comment.splitlines()[:2] == write_comment(REPORT, FINDINGS, "a/b#1").splitlines()[:2]
    link = f"[ababababab](https://github.com/{HOME}/commit/{HASH}) from [pull request 12](https://github.com/{HOME}/pull/12)"
    assert f"**Broken by diffusers commit** {link}: `words`. On its parent the script passes." in comment
    assert "**Suspects in torch** (untested)" in comment
    assert "pytorch/pytorch/pull/" not in comment


def test_foreign_text_stays_inside_code():
    hostile = "HOSTILE`` ```\n````\n@someone HOSTILE </details> [x](y) | HOSTILE\n/triage mute\x1b[2J"
    result = result_with(hostile)
    blocks = MarkdownIt().parse(write_comment(REPORT, FINDINGS, "a/b#1", result))
    tokens = [each for block in blocks for each in block.children or [block]]
    assert {each.type for each in tokens if "HOSTILE" in each.content} == {"code_inline", "fence"}
    console = Console(record=True, quiet=False)
    console.print(follow_up_summary(result, "a/b#1", upstream_draft(REPORT, FINDINGS, result, None)))
    assert "\x1b" not in console.export_text()


def test_the_longest_comment_fits_on_github():
    long = "x" * 100_000
    findings = FINDINGS.model_copy(update={"script": long, "evidence": long, "changes": [long] * 30})
    # The App adds its list of commands and its news.
    assert len(write_comment(REPORT, findings, "a/b#1", result_with(long))) < 65_536 - 4_000


def test_the_draft_has_the_forms_fields_and_reads_back_as_the_same_report():
    findings = triage(toy.executor(v2_4=never, v2_5=always), "2.5.0", MODEL)
    result = followed(job("2.5.0", MODEL), toy.executor(v2_4=never, v2_5=always), asked=["upstream"])
    draft = upstream_draft(REPORT, findings, result, "acme/models#7")
    headings = [line for line in draft.body.splitlines() if line.startswith("### ")]
    assert headings == ["### \N{BUG} Describe the bug", "### Error logs", "### Versions"]
    assert ("| torch | 2.4.0 | 2.5.0 |" in draft.body, "acme/models#7" in draft.body) == (True, True)
    read = read_issue(Issue(title=draft.title, body=draft.body))
    assert (read.snippet, read.environment.torch, read.environment.python) == (
        result.minimal,
        "2.5.0",
        "3.11",
    )
    assert "acme" not in upstream_draft(REPORT, findings, result, None).body


def test_there_is_no_draft_unless_torch_has_regressed():
    result = followed(job("2.5.0"), history_executor("2.5.0x 2.6.0+"), asked=["upstream"])
    assert (upstream_draft(REPORT, FINDINGS, result, None), result.minimal) == (None, None)
    assert "not that torch has regressed" in result.empty_steps["upstream"]
