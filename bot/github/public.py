"""Fetches issues with their comments, as anyone or with a user's own token. It needs no App."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from urllib.parse import urlsplit

import requests
from github import Auth, Github, GithubException
from github.Requester import Requester

from bot.github.api import pages
from bot.github.events import EventIssue, Post, Repository
from bot.reading.report import Comment, Issue
from bot.reading.text import LIMIT_BYTES, TOO_LARGE
from bot.settings import GitHubSettings, repository_named
from workers.errors import UnusableInputError

REPOSITORY = r"([A-Za-z0-9][\w-]*/(?!\.\.?[/#])[\w.-]+)"
SHORT_REFERENCE = re.compile(rf"{REPOSITORY}#(\d{{1,10}})", re.ASCII)
ISSUE_PATH = re.compile(rf"(?:/api/v3)?(?:/repos)?/{REPOSITORY}/(?:issues|pull)/(\d{{1,10}})/?", re.ASCII)
TIMEOUT_SECONDS = 20
REFUSED_TO_ALL = (401, 403, 429)  # the token, or the rate limit: the next issue would be refused too
TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN")  # in the order of GitHub's own command line
Remember = Callable[[object, type[Issue], Callable[[], Issue]], Issue]


class TooLargeError(UnusableInputError):
    """One issue is over the reader's limit."""


def fetch_issue(reference: str) -> Issue:
    """`reference` is `owner/repo#123` or an issue's URL. Only the configured GitHub is ever asked."""
    repository, number = parse_reference(reference, GitHubSettings.load().github_url)
    with _asking(reference, "issue") as requester:
        fields = requester.requestJsonAndCheck("GET", f"/repos/{repository}/issues/{number}")[1]
        shown = EventIssue.model_validate({"comments": 1, **fields, "number": number})
        return _with_comments(requester, repository, shown, is_private=_is_private(requester, repository))


def fetch_backlog(
    source: str, labels: Sequence[str], state: str, remember: Remember
) -> Iterator[Issue | UnusableInputError]:
    """The newest first, without pull requests. `remember` spares the requests for an unchanged issue."""
    base_url, repository = GitHubSettings.load().github_url, repository_named(source) or ""
    if host := re.sub(r"^https?://", "", source.strip().partition(repository)[0]).strip("/"):
        _check_host(host, source, base_url)
    with _asking(source, "repository") as requester:
        is_private = _is_private(requester, repository)
        query = {"state": state} | ({"labels": ",".join(label.strip() for label in labels)} if labels else {})
        for shown in map(EventIssue.model_validate, pages(requester, f"/repos/{repository}/issues", query)):
            if shown.pull_request is None:
                download = partial(_with_comments, requester, repository, shown, is_private=is_private)
                try:
                    yield remember((base_url, repository, is_private, shown), Issue, download)
                except TooLargeError as error:
                    yield UnusableInputError(f"{repository}#{shown.number}: {error}")
                except GithubException as error:
                    if error.status in REFUSED_TO_ALL:
                        raise
                    yield UnusableInputError(
                        f"{repository}#{shown.number}: GitHub answered {error.status} for its comments"
                    )


def parse_reference(reference: str, base_url: str) -> tuple[str, int]:
    found = SHORT_REFERENCE.fullmatch(reference)
    if not found and (url := re.fullmatch(r"(?:https?://)?([^/]+)(/[^?#]*).*", reference, re.IGNORECASE)):
        _check_host(url[1], reference, base_url)
        found = ISSUE_PATH.fullmatch(url[2])
    if not found:
        raise UnusableInputError(f"{reference}: neither an issue's URL nor owner/repo#123")
    return found[1], int(found[2])


def _check_host(host: str, reference: str, base_url: str) -> None:
    api_host = urlsplit(base_url).netloc.lower()
    site = api_host.removeprefix("api.")
    if host.lower() not in (api_host, site, f"www.{site}"):
        raise UnusableInputError(
            f"{reference}: not on {site}; COMPILE_TRIAGE_GITHUB_URL names the GitHub to read from"
        )


def _token_variable() -> str | None:
    return next((name for name in TOKEN_VARIABLES if os.environ.get(name, "").strip()), None)


@contextmanager
def _asking(source: str, noun: str) -> Iterator[Requester]:
    base_url, variable = GitHubSettings.load().github_url, _token_variable()
    try:
        with Github(
            auth=Auth.Token(os.environ[variable].strip()) if variable else None,
            base_url=base_url,
            timeout=TIMEOUT_SECONDS,
            retry=None,  # the default sleeps through a rate limit, for up to an hour
            seconds_between_requests=None,
        ) as client:
            yield client.requester
    except GithubException as error:
        raise UnusableInputError(f"{source}: {_cause(error.status, noun, variable)}") from None
    except requests.RequestException as error:
        raise UnusableInputError(f"{source}: can't reach {base_url} ({type(error).__name__})") from None
    except (ValueError, TypeError, RuntimeError):
        raise UnusableInputError(f"{source}: {base_url} doesn't answer as GitHub's API does") from None


def _is_private(requester: Requester, repository: str) -> bool:
    if not _token_variable():
        return False
    return Repository.model_validate(requester.requestJsonAndCheck("GET", f"/repos/{repository}")[1]).private


def _with_comments(requester: Requester, repository: str, shown: EventIssue, *, is_private: bool) -> Issue:
    comments, length = [], len(shown.body or "")
    listed = pages(requester, f"/repos/{repository}/issues/{shown.number}/comments") if shown.comments else ()
    for post in map(Post.model_validate, listed):
        comments.append(Comment(body=post.body or "", author=post.author))
        length += len(comments[-1].body)
        if length > LIMIT_BYTES:
            raise TooLargeError(TOO_LARGE)
    return Issue(
        title=shown.title,
        body=shown.body or "",
        author=shown.author,
        comments=comments,
        created_at=shown.created_at,
        name=f"{repository}#{shown.number}",
        number=shown.number,
        is_private=is_private,
    )


def _cause(status: int, noun: str, token_variable: str | None) -> str:
    if status == 401 and token_variable:
        return f"GitHub refuses the token in {token_variable}"
    if status in (404, 410):
        return f"no such {noun}, or " + (
            f"{token_variable} can't read it" if token_variable else "it is private: set GITHUB_TOKEN"
        )
    if status in (403, 429):
        remedy = "try later" if token_variable else "try later, or set GITHUB_TOKEN"
        return f"GitHub refuses ({status}), probably for its rate limit; {remedy}"
    return f"GitHub answered {status}"
