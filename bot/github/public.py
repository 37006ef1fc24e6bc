"""Fetches issues and their comments for the command line, anonymously or with the user's own token."""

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
from bot.github.repository import list_issues
from bot.reading.report import Comment, Issue
from bot.reading.text import LIMIT_BYTES, TOO_LARGE
from bot.settings import GitHubSettings, repository_named
from workers.errors import UnusableInputError

REPOSITORY = r"([A-Za-z0-9][\w-]*/(?!\.\.?[/#])[\w.-]+)"
SHORT_REFERENCE = re.compile(rf"{REPOSITORY}#(\d{{1,10}})", re.ASCII)
ISSUE_PATH = re.compile(rf"(?:/api/v3)?(?:/repos)?/{REPOSITORY}/(?:issues|pull)/(\d{{1,10}})/?", re.ASCII)
TIMEOUT_SECONDS = 20
REFUSED_TO_ALL = (401, 403, 429)  # a bad token or a rate limit, so the next issue would fail too
TOKEN_VARIABLES = ("GH_TOKEN", "GITHUB_TOKEN")  # in the same order of precedence as in `gh`
Remember = Callable[[object, type[Issue], Callable[[], Issue]], Issue]


class TooLargeError(UnusableInputError):
    """An issue with its comments is over the size limit for reading."""


def fetch_issue(reference: str) -> Issue:
    """Fetch the issue that `owner/repo#123` or a URL names. Only the configured GitHub host is contacted."""
    repository, number = parse_reference(reference, GitHubSettings.load().github_url)
    with _connect(reference, "issue") as requester:
        fields = requester.requestJsonAndCheck("GET", f"/repos/{repository}/issues/{number}")[1]
        issue = EventIssue.model_validate({"comments": 1, **fields, "number": number})
        return _with_comments(requester, repository, issue, is_private=_is_private(requester, repository))


def fetch_backlog(
    source: str, labels: Sequence[str], state: str, remember: Remember
) -> Iterator[Issue | UnusableInputError]:
    """Yield a repository's issues, newest first, or an error in place of each that can't be fetched.

    `remember` is a cache, which saves downloading the comments of an unchanged issue again.
    """
    base_url, repository = GitHubSettings.load().github_url, repository_named(source) or ""
    if host := re.sub(r"^https?://", "", source.strip().partition(repository)[0]).strip("/"):
        _check_host(host, source, base_url)
    with _connect(source, "repository") as requester:
        is_private = _is_private(requester, repository)
        for issue in list_issues(requester, repository, state, [label.strip() for label in labels]):
            download = partial(_with_comments, requester, repository, issue, is_private=is_private)
            try:
                yield remember((base_url, repository, is_private, issue), Issue, download)
            except TooLargeError as error:
                yield UnusableInputError(f"{repository}#{issue.number}: {error}")
            except GithubException as error:
                if error.status in REFUSED_TO_ALL:
                    raise
                yield UnusableInputError(
                    f"{repository}#{issue.number}: GitHub answered {error.status} for its comments"
                )


def parse_reference(reference: str, base_url: str) -> tuple[str, int]:
    """Return the repository and the number in `owner/repo#123` or in an issue's URL."""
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
def _connect(source: str, noun: str) -> Iterator[Requester]:
    """Open a GitHub client, and turn its errors into an UnusableInputError that says what to do."""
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
        raise UnusableInputError(f"{source}: {_explain_status(error.status, noun, variable)}") from None
    except requests.RequestException as error:
        raise UnusableInputError(f"{source}: can't reach {base_url} ({type(error).__name__})") from None
    except (ValueError, TypeError, RuntimeError):
        raise UnusableInputError(f"{source}: {base_url} doesn't answer as GitHub's API does") from None


def _is_private(requester: Requester, repository: str) -> bool:
    if not _token_variable():
        return False
    return Repository.model_validate(requester.requestJsonAndCheck("GET", f"/repos/{repository}")[1]).private


def _with_comments(requester: Requester, repository: str, issue: EventIssue, *, is_private: bool) -> Issue:
    comments, length = [], len(issue.body or "")
    listed = pages(requester, f"/repos/{repository}/issues/{issue.number}/comments") if issue.comments else ()
    for post in map(Post.model_validate, listed):
        comments.append(Comment(body=post.body or "", author=post.author))
        length += len(comments[-1].body)
        if length > LIMIT_BYTES:
            raise TooLargeError(TOO_LARGE)
    return Issue(
        title=issue.title,
        body=issue.body or "",
        author=issue.author,
        comments=comments,
        created_at=issue.created_at,
        name=f"{repository}#{issue.number}",
        number=issue.number,
        is_private=is_private,
    )


def _explain_status(status: int, noun: str, token_variable: str | None) -> str:
    if status == 401 and token_variable:
        return f"GitHub refuses the token in {token_variable}"
    if status in (404, 410):
        hint = f"{token_variable} can't read it" if token_variable else "it is private: set GITHUB_TOKEN"
        return f"no such {noun}, or {hint}"
    if status in (403, 429):
        remedy = "try later" if token_variable else "try later, or set GITHUB_TOKEN"
        return f"GitHub refuses ({status}), probably for its rate limit; {remedy}"
    return f"GitHub answered {status}"
