"""Checks that the comment, the list, the chart and the heat map agree on an issue's history."""

from bot.writing.history import MOST_UNRELEASED
from testkit import samples
from testkit.fake_executor import history_executor, triage
from tests.server.browser import PHONE, find, follow, leave, set_screen, texts
from tests.server.local_bot import on_sqlite
from tests.server.test_sweep import swept, triaged
from tests.sweep.releases import Index

pytestmark = on_sqlite

HISTORIES = {
    "relapse": "2.4.1+ 2.5.1x 2.8.0+ 2.9.0x",
    "late relapse": "2.4.1+ 2.5.1x 2.6.0+ 2.8.0? 2.9.0x",
    "ranges": "2.4.1+ 2.5.0? 2.5.1x 2.6.0? 2.8.0+ 2.9.0+",
}


def triaged_with(bot, title, history, **details):
    issue = bot.github.open_issue(title=title, **details)
    bot.work(lambda job, on_progress, known: triage(history_executor(history), "2.5.1"))
    return issue


def totals(browser, row):
    counts = zip(texts(browser, ".versions th")[1:], texts(browser, f".{row}-totals td"), strict=True)
    return {version: int(count) for version, count in counts if count != "0"}


def test_relapses_and_ranges_are_under_their_releases_on_every_page(browser, bot):
    relapse, _, ranges = (triaged_with(bot, *each) for each in HISTORIES.items())
    assert "fixed in 2.8.0, but failing again in 2.9.0" in relapse.verdict
    assert "after 2.4.1, by 2.5.1**, passing again by 2.8.0" in ranges.verdict
    browser.get(bot.address)
    assert texts(browser, "td.version") == [
        *("torch after 2.4.1, by 2.5.1", "by 2.8.0"),
        *("torch 2.5.1, failing again by 2.9.0", "2.6.0, but back"),
        *("torch 2.5.1, back in 2.9.0", "2.8.0, but back"),
    ]
    follow(browser, "Regressions")
    assert texts(browser, ".chart a title") == [
        "2 opened in 2.5.1, and 1 opened in 2.5.1 or earlier",
        "1 fixed in 2.6.0",
        "1 fixed in 2.8.0, and 1 fixed in 2.8.0 or earlier",
        "1 opened in 2.9.0, and 1 opened in 2.9.0 or earlier",
    ]
    leave(browser, find(browser, "a[href*='first_bad=2.9.0'] rect").click)
    assert texts(browser, ".title") == ["late relapse", "relapse"]
    follow(browser, "Heat map")
    assert totals(browser, "broke") == {"2.5.1": 2, "2.9.0": 1}
    assert totals(browser, "broke_by") == {"2.5.1": 1, "2.9.0": 1}
    leave(browser, find(browser, ".broke-totals a[href*='2.9.0']").click)
    assert texts(browser, ".heat bdi") == ["late relapse", "relapse"]


def test_a_relapse_seen_at_triage_stays_where_it_began_as_sweeps_go_on(bot):
    index = Index("2.4.1+ 2.5.1x 2.6.0+ 2.7.0x")
    [issue] = triaged(bot, index)

    def history():
        [listed] = bot.http.get("/api/issues?first_bad=2.7").json["issues"]
        return [(change["version"], change["passes"]) for change in listed["history"]]

    swept(bot, index, "2.8.0x")
    assert history() == [("2.5.1", False), ("2.6.0", True), ("2.7.0", False)]
    swept(bot, index, "2.9.0+")
    assert history()[2:] == [("2.7.0", False), ("2.9.0", True)]
    swept(bot, index, "2.9.1x")
    assert history()[2:] == [("2.7.0", False), ("2.9.0", True), ("2.9.1", False)]
    assert "failing again in 2.9.1" in issue.verdict


def test_an_older_nightlys_column_keeps_its_results(browser, bot):
    index = Index("2.4.1+ 2.5.1x")
    triaged(bot, index)
    nightlies = [f"2.6.0.dev202501{day:02}" for day in range(1, MOST_UNRELEASED + 4)]
    for nightly in nightlies:
        swept(bot, index, f"{nightly}x")
    browser.get(f"{bot.address}/heatmap")
    assert totals(browser, "failing") == dict.fromkeys(["2.5.1", *nightlies[-MOST_UNRELEASED:]], 1)
    [repro] = bot.http.get("/api/heatmap").json["packages"]["torch"]["repros"]
    assert nightlies[0] not in repro["results"]  # so findings don't grow with each night


def test_a_phone_shows_the_heat_maps_titles_beside_its_newest_releases(browser, bot):
    title = "torch.compile gives a wrong result from cumsum"
    for repository in (samples.REPOSITORY, "Acme/kernels"):
        triaged_with(bot, title, HISTORIES["ranges"], repository=repository)
    set_screen(browser, PHONE)
    browser.get(f"{bot.address}/heatmap")
    is_shown = browser.execute_script(
        """const title = document.querySelector('.heat bdi'), end = new Range();
        title.closest('.card').scrollIntoView();
        end.setStart(title.firstChild, title.textContent.length - 1);
        end.setEnd(title.firstChild, title.textContent.length);
        const newest = title.closest('tr').lastElementChild;
        return [[title, end], [newest, newest]].map(([element, part]) => {
            const box = part.getBoundingClientRect();
            return document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2) === element;
        })"""
    )
    assert is_shown == [True, True]
