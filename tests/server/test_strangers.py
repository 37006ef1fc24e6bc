"""Nothing that a stranger writes, or that their script reports, spoils a job or holds up other issues."""

import base64
import io
import zipfile

from hypothesis import given
from hypothesis import strategies as st

from bot.commands import parser
from bot.github import events
from bot.github.thread import MOST_CHARACTERS
from bot.masking import storable
from bot.policy.text import ALL_OTHERS_SHARE
from bot.writing.markdown import BLOCKS, block, folded, shortened, span
from testkit import samples
from testkit.samples import ERROR, REPOSITORY, VERDICT, WORD, WORDY_SCRIPT, fenced
from tests.server.local_bot import on_sqlite
from workers.schema.observation import CompileEvent, Observation, Run
from workers.schema.triage import Progress


def observing(seen, **fields):
    """A runner whose every trial sees this."""

    def investigate(job, on_progress, known):
        found = samples.investigate(job, lambda progress: None, known)
        trials = [trial.model_copy(update={"observation": seen}) for trial in found.trials]
        for trial in trials:
            on_progress(Progress(step="running", trial=trial))
        return found.model_copy(update={"trials": trials, **fields})

    return investigate


def test_a_trace_that_looks_like_a_credential_is_kept_whole(bot, github):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        files.writestr("log", b"".join(b"." + base64.b64decode(f"/AKIA{'Q' * 18}/") * 2 for _ in range(3)))
    trace = base64.b64encode(archive.getvalue()).decode()
    assert storable(trace) != trace
    issue, token = github.open_issue(), "hf_" + "aB3" * 12
    bot.work(observing(Observation(eager=Run(ended="finished", output=token), trace=trace)))
    assert VERDICT in issue.verdict and VERDICT in bot.http.get(f"/issues/{REPOSITORY}/1").text
    assert trace in bot.stored_text() and token not in bot.stored_text()


@on_sqlite
def test_forged_line_numbers_leave_the_comment_whole(bot, github):
    forged = [CompileEvent(kind="graph-break", line=10**4000 + each, reason="why") for each in range(20)]
    issue = github.open_issue()
    bot.work(observing(Observation(compiled=Run(ended="finished", events=forged))))
    assert VERDICT in issue.verdict and "print(f(torch.ones(2)))" in issue.verdict
    assert len(issue.verdict) < MOST_CHARACTERS // 4


@on_sqlite
def test_any_other_value_that_is_too_long_is_left_out(bot, github):
    issue = github.open_issue()
    releases = ["2.4.1", *(f"2.5.{patch}" for patch in range(1, 4))]
    cell = samples.trial("2.5.1", "bad").cell.with_release("numpy", "1." * MOST_CHARACTERS + "0")
    bot.work(observing(Observation(), baseline=cell, releases=releases))
    assert VERDICT in issue.verdict and "too long for a comment" in issue.verdict


@given(st.lists(st.text("`~\n\r\x0c >-1<@", max_size=40), max_size=8), st.integers(0, 600))
def test_shortening_sets_no_foreign_text_free(texts, limit):
    parts = [each for text in texts for each in (block(f"@a{text}@a", 99), f"- {span(f'@a{text}')}")]
    short = shortened(folded("All", *parts), limit)
    assert len(short) <= limit
    inline = [token for each in parser.MARKDOWN.parse(short) for token in each.children or []]
    assert not any("@a" in token.content for token in inline if token.type != "code_inline")
    assert not any("@a" in token.content for token in BLOCKS.parse(short) if token.type == "html_block")


@on_sqlite
def test_a_flood_of_long_comments_is_neither_read_nor_crowds_out_a_script(bot, github, monkeypatch):
    issue = bot.triaged(ERROR)
    for number in range(100):
        github.say(issue, f"> /triage {number}\n" + "a/b " * 16_000, "stranger")
    github.outbox.clear()
    handled = []

    def counting(function):
        return lambda text: handled.append(len(text)) or function(text)

    monkeypatch.setattr(events, "storable", counting(storable))
    monkeypatch.setattr(parser.MARKDOWN, "parse", counting(parser.MARKDOWN.parse))
    github.say(issue, fenced(WORDY_SCRIPT), "helper")
    github.say(issue, "/triage run")
    bot.work()
    assert VERDICT in issue.verdict and WORD in issue.verdict
    assert sum(handled) < 2 * ALL_OTHERS_SHARE  # of 6.4 million characters
    github.exchanges.clear()  # checking them against GitHub's schema would take longer than the test
