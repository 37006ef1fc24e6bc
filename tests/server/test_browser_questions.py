"""A release manager's questions to the dashboard, in headless Chromium."""

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from sqlalchemy import update

from bot.store.tables import ChangeRow, SweepRow
from bot.tasks.dispatch import CONFIRM
from bot.tasks.sweep import advance, begin
from testkit import samples
from testkit.fake_executor import MARKS, history_executor, passing, triage
from testkit.github_server import BAD_GATEWAY
from testkit.population import populate
from testkit.processes import serve_in_thread, wait_until
from tests.server.browser import PHONE, find, follow, hurry, leave, set_screen, texts
from tests.server.local_bot import on_sqlite
from tests.server.test_sweep import swept, triaged
from tests.sweep.releases import Index
from workers.schema.follow_up import FollowUpResult

pytestmark = on_sqlite

ISSUE = "/issues/Acme/models/1"


def search(browser, text, field="q"):
    find(browser, f"[name={field}]").clear()
    leave(browser, lambda: find(browser, f"[name={field}]").send_keys(text, Keys.ENTER))
    return texts(browser, ".title")


def test_an_issues_own_error_line_finds_it(browser, bot):
    lines = [
        "torch._dynamo.exc.Unsupported: Tensor.item",
        "TypeError: cat(): argument #1 must be tuple, not list",
    ]
    for line in lines:
        bot.triaged(f"{samples.fenced(samples.SCRIPT)}\n```\n{line}\n```", f"torch.compile: {line[:5]}")
    browser.get(bot.address)
    assert [search(browser, line) for line in lines] == [["torch.compile: torch"], ["torch.compile: TypeE"]]


def test_what_a_release_broke_from_a_sweep_through_to_the_pages(browser, bot, github):
    index = Index("2.4.1+ 2.5.1x")
    triaged(bot, index)

    def row():
        browser.get(bot.address)
        return texts(browser, "td.version")

    swept(bot, index, "2.6.0.dev20241201+")
    assert row() == ["torch 2.5.1", "no release yet"]
    leave(browser, lambda: Select(find(browser, "[name=regression]")).select_by_value("unfixed"))
    assert len(texts(browser, ".title")) == 1
    for news in ("2.6.0+", "2.7.0+", "2.8.0x"):
        swept(bot, index, news)
    assert row() == ["torch 2.5.1, back in 2.8.0", "2.6.0, but back"]
    assert [
        len(search(browser, typed, "first_bad"))
        for typed in ("2.8.0", "torch v2.8", "2.7.0", "diffusers 2.8")
    ] == [1, 1, 0, 0]
    swept(bot, index, "2.9.0+")
    assert row() == ["torch 2.5.1, back in 2.8.0", "2.9.0, first in 2.6.0"]
    assert len(search(browser, "2.9.0", "fixed_in")) == 1
    follow(browser, "Regressions")
    assert texts(browser, ".chart a title") == [
        "1 opened in 2.5.1",
        "1 fixed in 2.6.0",
        "1 opened in 2.8.0",
        "1 fixed in 2.9.0",
    ]
    leave(browser, find(browser, "a[href*='first_bad=2.8.0'] rect").click)
    assert len(texts(browser, ".title")) == 1


def test_a_sweep_that_checked_nothing_says_so_and_a_long_one_has_all_its_changes(browser, bot):
    triaged(bot, Index("2.4.1+ 2.5.1x"), 2)
    begin(bot.context, nightly=False)
    bot.let_pass(days=1)
    advance(bot.context)
    bot.tick(CONFIRM)
    browser.get(f"{bot.address}/sweeps")
    assert texts(browser, "#sweep-1 .chips .badge") == ["Nothing was checked"]
    with bot.database.begin() as session:
        session.execute(update(SweepRow).values(checked=2))
        for number in range(130):
            kind = "back" if number >= 125 else "fixed"
            session.add(
                ChangeRow(sweep_id=1, kind=kind, issue_id=1, package="torch", version="2.6.0", summary=kind)
            )
    browser.refresh()
    assert texts(browser, "#sweep-1 .badge")[:8] == ["130 changes", "5 back", *["Back"] * 5, "Fixed"]
    follow(browser, "And 30 more")
    assert texts(browser, ".change .badge") == ["Fixed"] * 30


def test_what_holds_answers_back_is_shown_and_no_unposted_verdict_counts_as_answered(
    browser, make_bot, github
):
    bot = make_bot(AUTHOR_QUOTA=2, WRITES_PER_MINUTE=1)

    def notices():
        browser.get(f"{bot.address}/runners")
        return " ".join(texts(browser, "#heading .notice"))

    assert "control process" in notices()
    github.faults_before["create_comment"].append(BAD_GATEWAY)
    for _ in range(3):
        bot.triaged()
    bot.tick(CONFIRM)
    shown = notices()
    assert "control process" not in shown and texts(browser, "#queued .badge") == ["over quota"]
    assert all(
        words in shown
        for words in (
            "1 comment held back by the pace",
            "1 comment held back by GitHub's errors",
            "1 job held back",
        )
    )
    follow(browser, "Record")
    assert "0 answered, 2 with a verdict that is not posted" in find(browser, ".tiles").text


def test_an_open_page_says_when_it_is_stale(browser, bot):
    server, address = serve_in_thread(bot.http.application)
    browser.get(f"{address}/record")
    browser.execute_script("fetchedAt -= 6 * 60000")
    hurry(browser)
    wait_until(lambda: "This page is as of" in find(browser, "#stale").text)
    browser.get(f"{address}/runners")
    hurry(browser)
    assert not find(browser, "#stale").is_displayed()
    server.app = lambda environ, start: start("502 Bad Gateway", []) and []
    wait_until(lambda: "doesn't answer" in find(browser, "#stale").text)
    server.app = bot.http.application
    wait_until(lambda: not find(browser, "#stale").is_displayed())
    server.shutdown()


def test_the_heat_map_has_totals_that_stay_in_view_and_tells_repositories_apart(browser, bot):
    populate(bot.database, 400, kinds=8)
    pages = [bot.http.get(f"/api/heatmap?page={page}").json for page in range(1, 9)]
    repros = [repro for page in pages for each in page["packages"].values() for repro in each["repros"]]
    browser.get(f"{bot.address}/heatmap?page=2")
    failing = [
        sum(repro["results"].get(version) == "bad" for repro in repros)
        for version in texts(browser, ".versions th")[1:]
    ]
    assert (
        texts(browser, ".failing-totals > *") == [f"Failing, of all {len(repros)}", *map(str, failing)]
        and max(failing) > 50
    )
    offset = browser.execute_script(
        """const frame = document.querySelector('.tall'); frame.scrollTop = 600;
        const top = each => each.getBoundingClientRect().top;
        return [frame.scrollTop, top(frame.querySelector('thead')) - top(frame)]"""
    )
    assert offset[0] == 600 and 0 <= offset[1] < 20
    assert {name.partition("#")[0] for name in texts(browser, ".heat tbody .dim")} == {
        "Acme/models",
        "Acme/kernels",
    }


def test_after_back_the_form_is_the_lists(browser, bot):
    bot.triaged()
    browser.get(bot.address)
    leave(browser, lambda: Select(find(browser, "[name=status]")).select_by_value("needs-gpu"))
    leave(browser, browser.back)
    wait_until(lambda: find(browser, "[name=status]").get_attribute("value") == "")
    assert len(texts(browser, ".title")) == 1


def test_an_open_trial_stays_itself_when_the_verdict_lands(browser, bot):
    bot.queued()
    claim = bot.claim()
    findings = samples.investigate(claim.job, lambda progress: None, [])
    for position, trial in enumerate(reversed(findings.trials)):
        bot.client.report_trial(claim, position, trial)
    browser.get(bot.address + ISSUE)
    find(browser, ".grid .bad a").click()
    link = browser.current_url
    hurry(browser)
    bot.client.report_result(claim, findings)
    wait_until(lambda: texts(browser, "#verdict strong")[:1] == [samples.VERDICT])
    assert (texts(browser, "#trial-list .version"), texts(browser, "details[open] .version")) == (
        ["torch 2.4.1", "torch 2.5.1"],
        ["torch 2.5.1"],
    )
    browser.get("about:blank")
    browser.get(link)
    assert texts(browser, "details[open] .version") == ["torch 2.5.1"]


def test_a_rerun_or_a_follow_up_leaves_the_verdicts_evidence_and_is_followed(browser, bot, github):
    issue = bot.triaged()
    github.say(issue, "/triage minimise")
    bot.listen()
    browser.get(bot.address + ISSUE)
    assert "The follow-up is waiting" in find(browser, "#news").text
    hurry(browser)
    claim = bot.claim()
    bot.client.report_trial(claim, 0, samples.trial("2.3.0", "good"))
    wait_until(lambda: "torch 2.3.0" in texts(browser, "#trial-list .version"))
    bot.client.report_result(claim, FollowUpResult(minimal="import torch\n"))
    wait_until(lambda: texts(browser, "#minimal pre") == ["import torch"])

    github.say(issue, "/triage run")
    bot.listen()
    bot.client.report_trial(bot.claim(), 0, samples.trial("2.6.0", "good"))
    browser.refresh()
    assert (texts(browser, "#grids td"), texts(browser, "#run-grids td")) == (["pass", "FAIL"], ["pass"])
    find(browser, "#grids .bad a").click()
    wait_until(lambda: samples.LOG in find(browser, "#trial-list").text)


def test_the_grid_says_what_the_comment_does_and_shows_a_failure_on_a_phone(
    browser, make_bot, github, monkeypatch
):
    bot = make_bot(PUBLIC_URL="https://triage.example.com")
    monkeypatch.setitem(MARKS, "b", passing(graph_breaks=["print"]))
    history = " ".join(f"2.{minor}.0{'?' if minor else 'b'}" for minor in range(9)) + " 2.9.0x"
    issue = github.open_issue()
    bot.work(lambda job, on_progress, known: triage(history_executor(history), "2.9.0"))
    set_screen(browser, PHONE)
    browser.get(bot.address + ISSUE)
    assert "passes, with a graph break" in issue.verdict and "pass with a graph break" in texts(
        browser, ".grid td"
    )
    failure = browser.execute_script(
        "return document.querySelector('.grid .bad').getBoundingClientRect().toJSON()"
    )
    assert 0 < failure["left"] < failure["right"] < PHONE[0]
    assert "All trials" in issue.verdict
    github.say(issue, "/triage retract")
    bot.listen()
    assert "All trials" not in issue.verdict


@pytest.mark.parametrize("proxy", ["strips the path", "passes it on"])
def test_under_a_path_links_stay_within_a_wrong_address_gets_a_page_and_code_is_copied(
    browser, make_bot, listen, proxy
):
    bot = make_bot(PUBLIC_URL="http://example.com/triage")
    bot.triaged()
    app = bot.http.application

    def stripping(environ, start):
        return app(environ | {"PATH_INFO": environ["PATH_INFO"].removeprefix("/triage")}, start)

    address = listen(stripping if proxy == "strips the path" else app) + "/triage"
    for path in ("/", "/heatmap", "/regressions", "/record", "/no/such/page", ISSUE):
        browser.get(address + path)
        targets = browser.execute_script(
            """return [...document.querySelectorAll('a[href], form')].map(
                each => each.getAttribute('href') ?? each.getAttribute('action'))"""
        )
        assert [each for each in targets if each.startswith("/") and not each.startswith("/triage/")] == []
        assert (texts(browser, "h1") == ["Not Found"]) == ("no/such" in path)
    assert bot.http.get("/api/no-such").json["error"]
    browser.execute_cdp_cmd(
        "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
    )
    find(browser, "#script .copy").click()
    wait_until(lambda: texts(browser, "#script .copy") == ["Copied"])
    assert browser.execute_script("return navigator.clipboard.readText()") == samples.SCRIPT
