"""The pages in headless Chromium."""

from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from sqlalchemy import update

from bot.reading.report import Report
from bot.store.columns import now
from bot.store.tables import ChangeRow, JobRow, SweepRow
from bot.web.dashboard.rendering import render
from bot.writing.issue_page import issue_page_of
from testkit import samples
from testkit.population import populate
from testkit.processes import wait_until
from tests.server.browser import DESK, PHONE, find, follow, hurry, leave, set_screen, texts
from tests.server.local_bot import TOKEN as RUNNERS_TOKEN
from tests.server.local_bot import on_sqlite
from workers.schema.follow_up import FollowUpResult
from workers.schema.observation import Error, Observation, Run
from workers.schema.triage import NamedRemedy, Workaround

pytestmark = on_sqlite

TOKEN = "the-operators-token"
HOSTILE = """</title></pre>'"><img class=hostile src=x onerror=alert(1)><script>alert(2)</script>{{7*7}}"""
UNBROKEN = "x" * 200
PAGES = ["/", "/heatmap", "/regressions", "/sweeps", "/runners", "/record"]


def hostile_findings(job, on_progress, known):
    findings = samples.investigate(job, on_progress, known)
    error = Error(stage="dynamo", chain=[HOSTILE], message=HOSTILE, traceback=HOSTILE)
    run = Run(
        ended="raised", error=error, output=f"\x1b[31m{HOSTILE}\x1b[0m{UNBROKEN}", graph_breaks=[HOSTILE]
    )
    seen = {"observation": Observation(compiled=run), "reason": HOSTILE}
    return findings.model_copy(
        update={
            "trials": [trial.model_copy(update=seen) for trial in findings.trials],
            "workarounds": [
                Workaround(
                    kind="remedy", remedy=NamedRemedy(name="a", title=HOSTILE), code=HOSTILE, verified=True
                )
            ],
            "changes": [HOSTILE],
            **dict.fromkeys(("script", "evidence", "culprit"), HOSTILE),
        }
    )


def test_a_maintainer_walks_from_the_chart_to_a_log(browser, make_bot):
    bot = make_bot(OPERATOR_TOKEN=TOKEN)
    populate(bot.database, 70, kinds=8)
    browser.get(bot.address)
    newest = texts(browser, ".title + span")
    follow(browser, "Older")
    assert len(newest) == 50 and not {*newest} & {*texts(browser, ".title + span")}

    leave(browser, lambda: find(browser, "[name=q]").send_keys("cumsum", Keys.ENTER))
    leave(browser, lambda: Select(find(browser, "[name=status]")).select_by_visible_text("Reproduced"))
    assert {"cumsum" in title for title in texts(browser, ".title")} == {True}
    assert {*texts(browser, "td .badge")} == {"Reproduced"}

    follow(browser, "Regressions")
    count, _, _, version = texts(browser, ".chart a title")[0].split()
    leave(browser, find(browser, ".chart rect").click)
    assert texts(browser, "td[data-label='broke in']") == [f"torch {version}"] * int(count)

    leave(browser, find(browser, ".title").click)
    assert f"Regression in torch {version}" in find(browser, "#verdict").text
    assert "Traceback" not in find(browser, "#trial-list").text
    find(browser, ".grid .bad a").click()
    wait_until(lambda: "Traceback" in find(browser, "#trial-list").text)

    for link, selector in {"Heat map": ".heat .bad", "Sweeps": ".change", "Record": ".bar"}.items():
        follow(browser, link)
        assert texts(browser, "nav [aria-current]") == [link] and find(browser, selector).is_displayed()
    follow(browser, "Runners")
    assert "gpu-1" not in find(browser, "main").text
    follow(browser, "Sign in")
    leave(browser, lambda: find(browser, "[name=token]").send_keys(TOKEN, Keys.ENTER))
    assert "gpu-1" in find(browser, "main").text


def test_hostile_text_stays_text_and_fits_a_phone_in_the_dark(browser, bot, github, tmp_path):
    title = HOSTILE + UNBROKEN
    github.open_issue(title=title)
    bot.work(hostile_findings)
    bot.queued(title=title)
    bot.claim()
    with bot.database.begin() as session:
        session.execute(update(JobRow).filter_by(state="running").values(step=HOSTILE))
        session.add(SweepRow(id=1, nightly=True, matrix={}, deadline=now(), versions=[HOSTILE]))
        session.flush()
        session.add(ChangeRow(sweep_id=1, kind="back", issue_id=1, package="", version="", summary=HOSTILE))
    file = tmp_path / "page.html"
    findings = hostile_findings(bot.claims[0].job, lambda progress: None, [])
    view = issue_page_of(title, HOSTILE, Report(is_compile=True), findings, [], FollowUpResult(), None)
    file.write_bytes(render("file", view=view))

    set_screen(browser, PHONE, "dark")
    paths = [*PAGES, f"/?q={HOSTILE}&package={HOSTILE}", "/issues/Acme/models/2", "/issues/Acme/models/1"]
    for address in [*(bot.address + path for path in paths), file.as_uri()]:
        browser.get(address)
        browser.execute_script("for (const each of document.querySelectorAll('details')) each.open = true")
        facts = browser.execute_script(
            """return [document.querySelectorAll('.hostile, img').length, document.scripts.length,
                performance.getEntriesByType('resource').filter(each => each.name != location.href).length,
                document.documentElement.scrollWidth - document.documentElement.clientWidth]"""
        )
        assert facts == [0, 1, 0, 0], address
        if not address.endswith(("regressions", "record", HOSTILE)):
            assert title in texts(browser, "bdi"), address
        if address.endswith(("/1", ".html")):
            assert texts(browser, "#trial-list > :first-child pre") == [HOSTILE, HOSTILE, title]
            assert texts(browser, "#script pre, #evidence pre, #workarounds pre") == [HOSTILE] * 3

    def brightness():
        return int(find(browser, "body").value_of_css_property("background-color").split(",")[1])

    dark = brightness()
    set_screen(browser, DESK, "light")
    assert dark < 50 and brightness() > 200


def test_a_running_issues_page_follows_it_and_keeps_an_open_log_open(browser, bot):
    bot.queued()
    claim = bot.claim()
    findings = samples.investigate(claim.job, lambda progress: None, [])

    def report(what, message):
        address = f"/runner/jobs/{claim.job_id}/attempts/{claim.attempt}/{what}"
        headers = {"Authorization": f"Bearer {RUNNERS_TOKEN}"}
        assert bot.http.post(address, data=message.model_dump_json(), headers=headers).status_code == 204

    report("trials/0", findings.trials[0])
    browser.get(f"{bot.address}/issues/Acme/models/1")
    assert texts(browser, ".grid td") == ["pass"] and "Running" in find(browser, "#news").text
    find(browser, "#trial-list > :first-child summary").click()
    hurry(browser)
    report("trials/1", findings.trials[1])
    wait_until(lambda: texts(browser, ".grid td") == ["pass", "FAIL"])
    report("findings", findings)
    wait_until(lambda: texts(browser, "#verdict strong")[:1] == [samples.VERDICT])
    assert samples.LOG in find(browser, "#trial-list > :first-child").text
    bot.listen()
    wait_until(lambda: (texts(browser, "#news"), texts(browser, "main[data-live]")) == ([""], []))
