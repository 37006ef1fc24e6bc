import io
import json

import pytest

from bot.reading.reader import read_issue
from bot.reading.report import Comment, Issue
from bot.reading.text import LIMIT_BYTES
from bot.sources import load_issue, load_issue_lines
from workers.errors import UnusableInputError

REST = {"title": "T", "body": "B", "user": {"login": "ann"}, "comments": 3}
REPLY = Comment(body="C", author="bob")
SCRIPT = "# torch 2.4.1\nimport torch\n\ntorch.compile(torch.sin)(torch.ones(1))\n"


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


@pytest.mark.parametrize(
    ("document", "issue"),
    [
        (REST, Issue(title="T", body="B", author="ann")),
        ({"title": "T", "body": None, "user": None}, Issue(title="T")),
        (
            {
                "title": "T",
                "author": {"login": "ann"},
                "comments": [{"body": "C", "author": {"login": "bob"}}],
            },
            Issue(title="T", author="ann", comments=[REPLY]),
        ),
        (
            {"action": "created", "issue": REST, "comment": {"body": "C", "user": {"login": "bob"}}},
            Issue(title="T", body="B", author="ann", comments=[REPLY]),
        ),
    ],
    ids=["rest", "nulls", "gh", "webhook"],
)
@pytest.mark.parametrize("name", ["issue.json", "issue"])
def test_json(document, issue, name, tmp_path):
    assert load_issue(saved(tmp_path, name, json.dumps(document, indent=1))) == issue


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"# T\n\nB\n")))
    assert load_issue("-") == Issue(title="T", body="B")


def test_a_title_in_brackets_is_no_author(tmp_path):
    issue = load_issue(saved(tmp_path, "a.md", "T\n\nMy config:\n\n[default]\n\nx = 1"))
    assert issue.comments == []
    assert issue.body.endswith("x = 1")


def test_a_script_is_its_own_snippet(tmp_path):
    report = read_issue(load_issue(saved(tmp_path, "bug.py", SCRIPT)))
    assert (report.is_compile, report.snippet, report.environment.torch) == (True, SCRIPT, "2.4.1")
    assert report.failure is None


def test_a_script_that_does_not_parse_says_where(tmp_path):
    report = read_issue(load_issue(saved(tmp_path, "bug.py", SCRIPT + "def\n")))
    assert report.syntax_error == "line 5: invalid syntax"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.md", "", "it is empty"),
        ("a.md", "\ufeff \r\n", "it is empty"),
        ("a.json", '{"title": ', "broken JSON"),
        ("a.json", "[" * 100_000, "broken JSON"),
        ("a.json", "[1, 2]", "not one issue"),
        ("a.json", '{"message": "Not Found"}', "neither a title nor a body"),
        ("a.json", '{"title": 4}', "title"),
        ("a.jsonl", '{"title": "T"}', "many issues"),
        ("a.md", "caf\u00e9".encode("cp1252"), "not UTF-8"),
        ("a.md", "title".encode("utf-16"), "not UTF-8"),
        ("a.md", "title".encode("utf-16-le"), "UTF-16"),
        ("a.py", SCRIPT.encode("utf-16-le"), "UTF-16"),
        ("a.md", "\u00e9" * (LIMIT_BYTES // 2 + 1), "limit of 2 MB"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_unusable_file(name, content, cause, tmp_path):
    path = saved(tmp_path, name, content)
    with pytest.raises(UnusableInputError, match=cause) as raised:
        load_issue(path)
    assert str(raised.value).startswith(path)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(("name", "cause"), [("gone.md", "no such file"), ("", "a folder")])
def test_no_file(name, cause, tmp_path):
    with pytest.raises(UnusableInputError, match=cause):
        load_issue(str(tmp_path / name))


def test_the_limit_counts_the_comments_too():
    half = "x" * (LIMIT_BYTES // 2)
    with pytest.raises(UnusableInputError, match="2 MB"):
        read_issue(Issue(title="T", body=half, comments=[Comment(body=half)]))


def test_lines_go_on_after_a_bad_one(tmp_path):
    endless = "x" * (9 * LIMIT_BYTES)
    path = saved(tmp_path, "a.jsonl", f'\ufeff{{"title": "a"}}\r\n\r\n{{\n{endless}\n{{"title": "b\u2028"}}')
    lines = dict(load_issue_lines(path))
    assert list(lines) == [1, 3, 4, 5]
    assert (lines[1].title, lines[5].title) == ("a", "b\u2028")
    assert "broken JSON" in str(lines[3])
    assert "2 MB" in str(lines[4])


@pytest.mark.parametrize(
    ("line", "day"),
    [
        ("- Opened: 2025-01-13T18:54:30Z", "2025-01-13"),
        ("someone opened this issue on Jan 13, 2025", "2025-01-13"),
        ("- Opened: 2025-13-45", None),
        ("I opened the file on 2025-01-13", None),
    ],
)
def test_a_text_gives_the_day_on_which_it_was_opened(tmp_path, line, day):
    (tmp_path / "issue.md").write_text(f"# It fails\n\n{line}\n\nWords.\n")
    opened = load_issue(str(tmp_path / "issue.md")).created_at
    assert (opened and str(opened.date())) == day
