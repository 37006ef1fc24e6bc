"""An issue's page in headless Chromium: under a slow GitHub, with a patch, and with a script's trace."""

import base64
import io
import json
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from bot.writing.trace import FILE_BYTES
from testkit import samples
from testkit.processes import wait_until
from tests.server.browser import find, follow, hurry, texts
from tests.server.local_bot import on_sqlite
from tests.server.test_browser import HOSTILE
from workers.schema.follow_up import Cause, FollowUpResult
from workers.schema.observation import Observation

pytestmark = on_sqlite

ISSUE = "/issues/Acme/models/1"
GITHUB_SECONDS = 0.3


def slow_down(github):
    answer = github.app.wsgi_app

    def slowly(environ, start):
        time.sleep(GITHUB_SECONDS)
        return answer(environ, start)

    github.app.wsgi_app = slowly


def store_events(bot):
    """Deliver GitHub's events to the webhook, without letting the control worker read them yet."""
    while bot.github.outbox:
        event = bot.github.outbox.popleft()
        assert bot.http.post("/webhook", **samples.signed(event.payload, event.name, event.guid)).json


@pytest.mark.parametrize("edited", ["the issue", "a comment"])
def test_a_live_page_outlasts_an_edit_that_a_slow_github_keeps_unread(browser, bot, github, edited):
    issue = bot.queued()
    comment = github.say(issue, "I see it too.", "someone")
    bot.listen()
    claim = bot.claim()
    findings = samples.investigate(claim.job, lambda progress: None, [])
    bot.client.report_trial(claim, 0, findings.trials[0])
    browser.get(bot.address + ISSUE)
    find(browser, "#trial-list summary").click()
    hurry(browser)
    slow_down(github)
    if edited == "the issue":
        github.change(issue, "edited", body=f"{issue.body}\nThanks!")
    else:
        github.reword(issue, comment, "I see it too. Thanks!", "someone")
    store_events(bot)
    wait_until(lambda: "reading an edit" in find(browser, "#stale").text)
    with ThreadPoolExecutor() as control:
        reading = control.submit(bot.run_control)
        while not reading.done():
            assert texts(browser, "h1") == [samples.TITLE]
        reading.result()
    wait_until(lambda: not find(browser, "#stale").is_displayed())
    bot.client.report_result(claim, findings)
    wait_until(lambda: texts(browser, "#verdict strong")[:1] == [samples.VERDICT])
    assert samples.LOG in find(browser, "details[open]").text


def test_a_page_that_is_opened_during_an_edit_shows_no_old_text_and_comes_back(browser, bot, github):
    issue = bot.queued(samples.WORDY_BODY)
    github.change(issue, "edited", body=samples.BODY)
    store_events(bot)
    browser.get(bot.address + ISSUE)
    hurry(browser)
    assert texts(browser, "h1") == ["Just edited"] and samples.WORD not in browser.page_source
    bot.run_control()
    wait_until(lambda: texts(browser, "h1") == [samples.TITLE])
    assert samples.TITLE in browser.title and samples.WORD not in browser.page_source


def test_a_live_page_closes_with_its_issue_and_a_private_edit_looks_like_no_issue(browser, bot, github):
    github.private.add("Acme/secret")
    issue, secret = bot.queued(), bot.queued(repository="Acme/secret")
    browser.get(bot.address + ISSUE)
    hurry(browser)
    github.change(issue, "deleted", deleted=True)
    github.change(secret, "edited", title="another")
    store_events(bot)
    wait_until(lambda: texts(browser, "h1") == ["Not Found"])
    assert samples.TITLE not in browser.page_source
    assert len({bot.http.get(f"/api/issues/Acme/secret/{number}").text for number in (1, 2)}) == 1


def test_a_patch_comes_with_the_comments_instructions(browser, bot, github):
    issue = bot.triaged()
    github.say(issue, "/triage cause")
    cause = Cause(
        verified=True, package="torch", good="2.4.1", bad="2.5.1", definitions=[], patch="--- a/torch/a.py\n"
    )
    bot.work(follow=lambda asked, job, on_progress, known: FollowUpResult(cause=cause))
    browser.get(bot.address + ISSUE)
    [instructions] = texts(browser, "#patch-1 p")
    assert "patch -p1" in instructions and instructions in issue.verdict.replace("`", "")


def record(fields, payload=None):
    """Return one record of a TORCH_TRACE log, as torch writes it."""
    line = json.dumps(fields | {"frame_id": 0, "frame_compile_id": 0, "attempt": 0})
    lines = [f"V0102 13:15:47.423000 22413 torch/_dynamo/output_graph.py:1989] {line}"]
    return "\n\t".join(lines + (payload.splitlines() if payload else [])) + "\n"


def traced(bot, files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)

    def investigate(job, on_progress, known):
        findings = samples.investigate(job, on_progress, known)
        seen = Observation(trace=base64.b64encode(packed.getvalue()).decode())
        trial = findings.trials[-1].model_copy(update={"observation": seen, "form": "traced"})
        return findings.model_copy(update={"trials": [*findings.trials, trial]})

    bot.github.open_issue()
    bot.work(investigate)


def test_a_trace_is_shown_as_text_and_none_of_a_scripts_html_is_served(browser, bot):
    forged = "<h1 class=hostile>Sign in again</h1><a href='https://example.com'>here</a>"
    graph = f"def forward(self, x):\n    return x.sin()  # {HOSTILE}"
    place = {"co_name": "f", "co_filename": "repro.py", "co_firstlineno": 3}
    log = [
        record({"dynamo_start": {"stack": []}}),
        record({"chromium_event": {}}, "{}"),
        record({"dynamo_output_graph": {}}, graph),
        record({"artifact": {"name": HOSTILE}}, forged),
        record({"artifact": 7}, "no record of torch's"),
        f"{forged}\n",
        record({"compilation_metrics": place | {"fail_reason": HOSTILE}}),
    ]
    traced(bot, {"trace.log": "".join(log), "index.html": forged, "other.html": forged})
    browser.get(bot.address + ISSUE)
    follow(browser, "What the failing run compiled")
    assert texts(browser, ".hostile, img") == [] and "Sign in again" not in browser.page_source
    assert texts(browser, ".compilation :is(code, pre, a)") == [
        *("f in repro.py:3", HOSTILE),
        *("dynamo_output_graph", HOSTILE),
    ]
    follow(browser, "dynamo_output_graph")
    assert find(browser, "body").text == graph
    log_file = bot.http.get(f"{ISSUE}/trace/trace.log")
    assert (log_file.mimetype, log_file.text) == ("text/plain", "".join(log))
    assert {bot.http.get(f"{ISSUE}/trace/{name}").status_code for name in ("other.html", "../1")} == {404}


def test_a_trace_that_unpacks_past_the_limit_is_refused(bot):
    traced(bot, {"trace.log": bytes(FILE_BYTES + 1)})
    assert {bot.http.get(f"{ISSUE}/trace/{name}").status_code for name in ("index.html", "trace.log")} == {
        404
    }
