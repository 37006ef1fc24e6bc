"""Checks what the pages say through their JSON. test_browser.py checks how they look and behave."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from bot.cli.main import app
from bot.store.maintenance import erase_issue
from bot.web.dashboard.rendering import markdown
from bot.web.dashboard.views import search
from bot.web.dashboard.views.issues import heat_map_row
from bot.writing.history import grids_so_far
from testkit import samples
from testkit.fake_executor import history_executor, triage
from tests.server.local_bot import on_sqlite
from tests.server.test_sweep import swept, triaged
from tests.sweep.releases import Index
from workers.errors import UnusableInputError

HISTORIES = {
    "Wrong sum in Größe_100%": "2.4.1+ 2.5.1x 2.6.0+ 2.10.0+",
    "cumsum breaks the graph": "2.4.1+ 2.5.1x 2.6.0x 2.10.0x",
    "topk never worked": "2.4.1x 2.5.1x 2.6.0x 2.10.0+",
}
FIXED, UNFIXED, OLD = HISTORIES
NO_SCRIPT = "torch.compile crashes, with no script"


def investigating(history):
    return lambda job, on_progress, known: triage(history_executor(history), "2.5.1")


@pytest.fixture
def tracker(bot, github):
    for title, history in HISTORIES.items():
        github.open_issue(title=title)
        bot.work(investigating(history))
    bot.triaged(samples.ERROR, NO_SCRIPT, "Ada", "Acme/kernels")
    return bot


def titles(bot, **query):
    return [each["title"] for each in bot.http.get("/api/issues", query_string=query).json["issues"]]


def test_issues_are_found_by_words_and_filters_as_people_type_them(tracker, github):
    github.change(github.issues[samples.REPOSITORY, 3], "closed", state="closed")
    tracker.listen()
    wanted = [
        ({"q": " ", "status": ""}, [NO_SCRIPT, OLD, UNFIXED, FIXED]),
        ({"q": "CUMS"}, [UNFIXED]),
        ({"q": "graph  `cumsum`"}, [UNFIXED]),
        ({"q": '"graph cumsum"'}, []),
        ({"q": "GRÖSSE"}, [FIXED]),
        ({"q": "%"}, []),
        ({"q": "größe_100% OR"}, []),
        ({"q": "torch._dynamo.exc.Unsupported: call_method add"}, [NO_SCRIPT, OLD, UNFIXED, FIXED]),
        ({"q": "#2 cumsum"}, [UNFIXED]),
        ({"q": "c_msum"}, []),
        ({"q": "'; DROP TABLE issues; --\0"}, []),
        ({"q": "unsupported ada"}, [NO_SCRIPT]),
        ({"q": "#1"}, [NO_SCRIPT, FIXED]),
        ({"q": "3"}, [OLD]),
        ({"q": "acme/MODELS#1"}, [FIXED]),
        ({"q": "https://github.com/Acme/models/issues/2#issuecomment-5"}, [UNFIXED]),
        ({"q": "acme/kernels"}, [NO_SCRIPT]),
        ({"repository": "Acme/Kernels"}, [NO_SCRIPT]),
        ({"repository": "no/such\0"}, []),
        ({"status": " Needs-Repro"}, [NO_SCRIPT]),
        ({"state": "closed"}, [OLD]),
        ({"regression": "any", "kind": "error", "layer": "dynamo"}, [UNFIXED, FIXED]),
        ({"regression": "unfixed"}, [UNFIXED]),
        ({"regression": "fixed"}, [FIXED]),
        ({"package": "torch", "first_bad": "2.5.1", "fixed_in": "2.6.0"}, [FIXED]),
    ]
    assert [(query, titles(tracker, **query)) for query, _ in wanted] == wanted
    for query in ("status=broken", "page=0", "page=x", f"page={10**30}", f"q={'x' * 2001}"):
        answer = tracker.http.get(f"/api/issues?{query}")
        assert (answer.status_code, answer.json["error"].split(":")[0]) == (400, query.split("=")[0])
        assert tracker.http.get(f"/?{query}").status_code == 400


def test_the_map_the_chart_and_the_record_follow_the_verdicts(tracker, github, monkeypatch):
    def get(path):
        return tracker.http.get(f"/api/{path}").json

    torch = get("heatmap")["packages"]["torch"]
    assert torch["versions"] == ["2.4.1", "2.5.1", "2.6.0", "2.10.0"]
    assert [each["title"] for each in torch["repros"]] == [OLD, UNFIXED, FIXED]
    assert torch["repros"][2]["results"] == {
        "2.4.1": "good",
        "2.5.1": "bad",
        "2.6.0": "good",
        "2.10.0": "good",
    }
    nothing = dict.fromkeys(("opened", "fixed", "opened_by", "fixed_by"), 0)
    opened, fixed = nothing | {"version": "2.5.1", "opened": 2}, nothing | {"version": "2.6.0", "fixed": 1}
    assert get("regressions") == {"packages": {"torch": [opened, fixed]}}

    github.say(github.issues[samples.REPOSITORY, 1], "/triage retract")
    tracker.listen()
    assert get("regressions") == {"packages": {"torch": [opened | {"opened": 1}]}}
    page = get("issues/acme/models/1")
    assert (page["status"], page["verdict"], page["trials"], page["findings"]) == ("retracted", [], [], None)
    record = get("record")
    assert record["statuses"] == {"reproduced": 2, "needs-repro": 1, "retracted": 1}
    assert (record["answered"], record["retracted"], record["time_to_comment"]["comments"]) == (4, 1, 4)

    monkeypatch.setattr(search, "PAGE", 3)
    pages = [get(f"issues?page={number}") for number in (1, 2, 3)]
    assert [(len(each["issues"]), each["has_next"], each["total"]) for each in pages] == [
        (3, True, 4),
        (1, False, 4),
        (0, False, None),
    ]


def test_a_title_is_followed_through_edits_until_the_issue_is_deleted_or_erased(bot, github):
    first, second = bot.triaged(), bot.triaged(title="the second")
    endless = "".join(chr(0x20000 + each * 7919 % 40000) for each in range(2000))  # which nothing compresses
    github.change(first, "edited", title=f"renamed {endless}")
    bot.listen()
    assert titles(bot, q="renamed") == [first.title]
    github.change(first, "deleted", deleted=True)
    bot.listen()
    assert (titles(bot), bot.http.get("/issues/Acme/models/1").status_code) == ([second.title], 404)
    erase_issue(bot.database, second.repository, second.number)
    assert bot.http.get("/api/record").json["issues"] == 0


@on_sqlite
def test_a_comment_links_to_its_page_once_there_is_a_public_address(make_bot):
    assert "/issues/Acme" not in make_bot().triaged().verdict
    bot = make_bot(PUBLIC_URL="Triage.example.com/")
    assert "(https://triage.example.com/issues/Acme/models/2)" in bot.triaged().verdict
    assert samples.VERDICT in bot.http.get("/issues/Acme/models/2").text
    with pytest.raises(UnusableInputError, match="PUBLIC_URL: it is not an http"):
        make_bot(PUBLIC_URL="ftp://example.com")


@on_sqlite
def test_the_pages_follow_what_sweeps_find(bot):
    index = Index("2.4.1+ 2.5.1x")
    triaged(bot, index)
    for news in ("2.5.2x", "2.6.0+", "2.7.0.dev20250101!", "2.7.0.dev20250102x"):
        swept(bot, index, news)
        if news == "2.5.2x":  # which changes nothing on GitHub
            assert "2.5.2" in bot.http.get("/api/heatmap").json["packages"]["torch"]["versions"]
    [repro] = bot.http.get("/api/heatmap").json["packages"]["torch"]["repros"]
    assert [*repro["results"].items()][2:] == [
        ("2.5.2", "bad"),
        ("2.6.0", "good"),
        ("2.7.0.dev20250102", "bad"),
    ]
    found = [
        [change["kind"] for change in each["changes"]] for each in bot.http.get("/api/sweeps").json["sweeps"]
    ]
    assert found == [["back"], ["broken"], ["fixed"], []]
    assert "<b>torch 2.7.0.dev20250101</b>: broken" in bot.http.get("/sweeps").text
    assert "2.6.0, but back" in bot.http.get("/").text
    assert (
        "<strong>back in 2.7.0.dev20250102 (nightly)</strong>" in bot.http.get("/issues/Acme/models/1").text
    )


def test_only_a_gap_between_two_failures_is_shaded():
    results = {"a": "bad", "c": "bad", "e": "good"}
    assert [result for _, result in heat_map_row(results, list("abcdef"))] == [
        *("bad", "between", "bad"),
        *(None, "good", None),
    ]


def test_the_grid_of_a_run_under_way_varies_one_package_at_a_time():
    def trial(torch, diffusers, outcome):
        packages = {"torch": torch, "diffusers": diffusers}
        return samples.trial(torch, outcome).model_copy(update={"packages": packages})

    trials = [
        trial("2.10.0", "0.30.0", "good"),
        trial("2.9.1", "0.30.0", "bad"),
        trial("2.9.1", "0.29.0", "good"),
    ]
    grids = {
        grid.package: list(zip(grid.versions, (each.word for each in grid.rows[0].squares), strict=True))
        for grid in grids_so_far(trials, trials)
    }
    assert grids == {
        "torch": [("2.9.1", "FAIL"), ("2.10.0", "pass")],
        "diffusers": [("0.29.0", "pass"), ("0.30.0", "FAIL")],
    }


def test_a_verdicts_markdown_makes_no_html_no_image_and_no_link_but_to_github():
    text = markdown("<b>x</b> [a](javascript:x) [b](https://github.com.example/) ![c](https://github.com/c)")
    assert ("<b>" in text, "<img" in text, text.count("href=")) == (False, False, 1)


@pytest.mark.parametrize(
    ("target", "complaint"),
    [(".", "folder"), ("nowhere/page.html", "can't write"), ("./issue.md", "overwrite")],
)
def test_a_page_that_could_not_be_written_is_refused_before_any_work(
    tmp_path, monkeypatch, target, complaint
):
    monkeypatch.chdir(tmp_path)
    Path("issue.md").write_text(samples.BODY)
    with pytest.raises(UnusableInputError, match=complaint):
        CliRunner().invoke(app, ["triage", "issue.md", "--html", target], catch_exceptions=False)


def test_a_page_is_written_beside_the_json(tmp_path):
    (tmp_path / "issue.md").write_text(f"{NO_SCRIPT}\n\n{samples.ERROR}")
    result = CliRunner().invoke(
        app, ["triage", f"{tmp_path}/issue.md", "--json", "--html", f"{tmp_path}/a.html"]
    )
    assert json.loads(result.stdout)["status"] == "needs-repro"
    assert "<strong>Needs a script that runs</strong>" in (tmp_path / "a.html").read_text()
