"""A script behind a link to a gist or an attachment, on a local GitHub."""

import io
import json
import zipfile

import pytest
from pydantic import ValidationError

from bot.jobs import plan
from bot.reading.mentions import links_to_fetch
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.writing.comment import write_comment
from testkit.fake_executor import SCRIPT, history_executor
from testkit.text_server import serving
from workers.schema.triage import Job, Matrix
from workers.script.links import MOST_BYTES, LinkedScriptSettings, linked_scripts
from workers.search.investigate import investigate
from workers.search.resume import resume
from workers.search.trials import TrialPool

GIST, FILES = "gist.github.com/0123abcd", "github.com/user-attachments/files/7"


@pytest.fixture
def github(monkeypatch, tmp_path):
    """The answers by path. `asked` has each request's path and credential."""
    answers = {"asked": []}

    def answer(request):
        answers["asked"].append((request.path, request.headers.get("Authorization")))
        return answers.get(request.path, ("", 404))

    (tmp_path / "netrc").write_text("default login operator password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with serving(answer) as url:
        monkeypatch.setenv("COMPILE_TRIAGE_GITHUB_URL", url)
        yield answers


def gist(**files):
    return json.dumps({"files": {f"{name}.py": {"content": text} for name, text in files.items()}})


def zipped(files):
    with zipfile.ZipFile(data := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return data.getvalue()


def triaged(history):
    body = "On torch 2.6.0: https://gist.github.com/someone/0123abcd\n`Unsupported: cannot trace this`"
    report = read_issue(Issue(title="torch.compile(fullgraph=True) fails", body=body))
    job, executor = plan(report, Matrix()), history_executor(history)
    return report, job, executor, investigate(job, executor, lambda progress: None)


@pytest.mark.parametrize(
    ("text", "links"),
    [
        ("See https://gist.github.com/someone/0123abcd#file-a-py.", [GIST]),
        ("https://gist.githubusercontent.com/someone/0123abcd/raw/a.py", [GIST]),
        (f"https://gist.github.com/someone/0123abcd/{'e' * 40}", [f"{GIST}/{'e' * 40}"]),
        (f"[repro.py.txt](https://{FILES}/repro.py.txt)", [f"{FILES}/repro.py.txt"]),
        ("https://github.com/acme/models/files/7/a.zip", ["github.com/acme/models/files/7/a.zip"]),
        ("https://github.com.example.org/user-attachments/files/7/a.py", []),
        ("https://github.com/acme/../files/7/a.py", []),
        (f"https://{FILES}/weights.zip.001", []),
    ],
)
def test_which_links_are_followed(text, links):
    assert links_to_fetch(text) == links


def test_a_job_can_name_no_other_address():
    with pytest.raises(ValidationError):
        Job(snippet=None, links=["example.org/user-attachments/files/7/a.py"])


def test_a_gist_reproduces_and_is_not_fetched_again(github):
    github["/gists/0123abcd"] = gist(repro=SCRIPT)
    report, job, executor, found = triaged("2.5.0+ 2.6.0x")
    assert (found.status, found.first_bad) == ("reproduced", "2.6.0")
    assert f"fetched the script from https://{GIST}" in write_comment(report, found, "issue.md")
    with TrialPool(executor, lambda progress: None, found.trials) as pool:
        assert resume(job, found, pool, executor).trials.variant.script == SCRIPT
    assert github["asked"] == [("/gists/0123abcd", None)]


def test_a_gist_that_passes_clears_nothing(github):
    github["/gists/0123abcd"] = gist(repro=SCRIPT)
    assert triaged("2.6.0+")[-1].status == "inconclusive"


@pytest.mark.parametrize(
    "answer",
    [("", 404), "<html>", gist(log="Traceback (most recent call last):"), gist(a=SCRIPT, b="#" * MOST_BYTES)],
    ids=["gone", "no gist", "only a log", "too large"],
)
def test_a_link_without_a_script_asks_for_one(github, answer):
    github["/gists/0123abcd"] = answer
    assert triaged("2.6.0x")[-1].status == "needs-repro"


def test_the_operator_can_turn_links_off(github, monkeypatch):
    monkeypatch.setenv("COMPILE_TRIAGE_FOLLOW_LINKS", "false")
    assert (triaged("2.6.0x")[-1].status, github["asked"]) == ("needs-repro", [])


def test_an_archive_becomes_one_script_that_runs(github, tmp_path, monkeypatch, capsys):
    files = {
        "bug/zipped_part.py": "import json\nWIDTH = json.load(open('net.json'))",
        "bug/main.py": "from __future__ import annotations\r\nimport zipped_part\r\nprint(zipped_part.WIDTH)",
        "../net.json": "4",
        "bug/huge.py": "import os\n" + " " * 10**7,
    }
    github["/user-attachments/files/7/bug.zip"] = ("", 302, {"Location": "/store/1"})
    github["/store/1"] = zipped(files)
    scripts = linked_scripts(f"{FILES}/bug.zip", LinkedScriptSettings.load())
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that the script's own change of the path is undone
    exec(scripts[0], {})
    assert capsys.readouterr().out == "4\n"
    assert [credential for _, credential in github["asked"]] == [None, None]
