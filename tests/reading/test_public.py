import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest

from bot.github.public import parse_reference
from bot.reading.report import Comment, Issue
from bot.sources import load_issue
from workers.errors import UnusableInputError

ISSUES = "/repos/acme/painter/issues"
PAGES = [[{"body": "first", "user": {"login": "bob"}}], [{"body": None, "user": None}]]


class Api(BaseHTTPRequestHandler):
    """Issue 7 has two pages of comments, issue 200 is a web page, and any other number is its own status."""

    def do_GET(self):
        self.server.requests.append(self.headers)
        url = urlsplit(self.path)
        own = f"{self.server.url}{ISSUES}/7"
        if url.path == f"{ISSUES}/7":
            self.answer(200, json.dumps({"url": own, "title": "T", "body": None, "user": {"login": "ann"}}))
        elif url.path == f"{ISSUES}/7/comments":
            page = int(parse_qs(url.query).get("page", ["1"])[0])
            link = f'<{own}/comments?page=2>; rel="next"' if page == 1 else None
            self.answer(200, json.dumps(PAGES[page - 1]), link)
        else:
            status = int(url.path.removeprefix(f"{ISSUES}/").partition("/")[0])
            self.answer(status, "<html></html>" if status == 200 else '{"message": "no"}')

    def answer(self, status, body, link=None):
        self.send_response(status)
        if link:
            self.send_header("Link", link)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def api(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Api) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        monkeypatch.setenv("COMPILE_TRIAGE_GITHUB_URL", server.url)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("source", ["acme/painter#7", "{url}/acme/painter/issues/7#issuecomment-1"])
def test_an_issue_comes_with_all_its_comments(api, source):
    comments = [Comment(body="first", author="bob"), Comment(body="")]
    assert load_issue(source.format(url=api.url)) == Issue(
        title="T", author="ann", comments=comments, name="acme/painter#7", number=7
    )
    assert not any("Authorization" in headers for headers in api.requests)


@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (404, "no such issue"),
        (410, "no such issue"),
        (429, "rate limit"),
        (502, "502"),
    ],
)
def test_a_refusal_is_reported_and_not_retried(api, number, cause):
    with pytest.raises(UnusableInputError, match=cause):
        load_issue(f"acme/painter#{number}")
    assert len(api.requests) == 1


def test_a_server_that_is_not_the_api(api):
    with pytest.raises(UnusableInputError, match="doesn't answer as GitHub's API"):
        load_issue("acme/painter#200")


def test_a_url_on_another_host_is_never_fetched(api):
    with pytest.raises(UnusableInputError, match=r"not on 127\.0\.0\.1"):
        load_issue(f"http://localhost:{api.server_port}/acme/painter/issues/7")
    assert api.requests == []


@pytest.mark.parametrize(
    ("reference", "base_url"),
    [
        ("https://github.com/a/b.c/issues/12?x=1", "https://api.github.com"),
        ("www.github.com/a/b.c/pull/12/", "https://api.github.com"),
        ("https://api.github.com/repos/a/b.c/issues/12", "https://api.github.com"),
        ("https://git.example.com/a/b.c/issues/12", "https://git.example.com/api/v3"),
    ],
)
def test_spellings_of_a_reference(reference, base_url):
    assert parse_reference(reference, base_url) == ("a/b.c", 12)


@pytest.mark.parametrize(
    "reference", ["https://github.com/a/b", "a/..#1", "https://github.com@a.test/a/b/issues/1"]
)
def test_text_that_is_not_a_reference(reference):
    with pytest.raises(UnusableInputError):
        parse_reference(reference, "https://api.github.com")
