"""Fetches a public issue with its comments. It needs no App."""

import re
from urllib.parse import urlsplit

import requests
from github import Github, GithubException

from bot.reading.report import Comment, Issue
from bot.reading.text import LIMIT_BYTES, TOO_LARGE
from bot.settings import GitHubSettings
from workers.errors import UnusableInputError

REPOSITORY = r"([A-Za-z0-9][\w-]*/(?!\.\.?[/#])[\w.-]+)"
SHORT_REFERENCE = re.compile(rf"{REPOSITORY}#(\d{{1,10}})", re.ASCII)
ISSUE_PATH = re.compile(rf"(?:/api/v3)?(?:/repos)?/{REPOSITORY}/(?:issues|pull)/(\d{{1,10}})/?", re.ASCII)
TIMEOUT_SECONDS = 20


def fetch_issue(reference: str) -> Issue:
    """`reference` is `owner/repo#123` or an issue's URL. Only the configured GitHub is ever asked."""
    base_url = GitHubSettings.load().github_url.rstrip("/")
    if not base_url.startswith(("http://", "https://")):
        raise UnusableInputError(f"COMPILE_TRIAGE_GITHUB_URL: {base_url} is not an http(s) URL")
    repository, number = parse_reference(reference, base_url)
    try:
        with Github(
            base_url=base_url,
            timeout=TIMEOUT_SECONDS,
            per_page=100,
            retry=None,  # the default sleeps through a rate limit, for up to an hour
            seconds_between_requests=None,
            lazy=True,
        ) as client:
            return _download(client, repository, number)
    except GithubException as error:
        raise UnusableInputError(f"{reference}: {_cause(error.status)}") from None
    except requests.RequestException as error:
        raise UnusableInputError(f"{reference}: can't reach {base_url} ({type(error).__name__})") from None
    except (ValueError, TypeError, RuntimeError):
        raise UnusableInputError(f"{reference}: {base_url} doesn't answer as GitHub's API does") from None


def parse_reference(reference: str, base_url: str) -> tuple[str, int]:
    found = SHORT_REFERENCE.fullmatch(reference)
    if not found and (url := re.fullmatch(r"(?:https?://)?([^/]+)(/[^?#]*).*", reference, re.IGNORECASE)):
        api_host = urlsplit(base_url).netloc.lower()
        site = api_host.removeprefix("api.")
        if url[1].lower() not in (api_host, site, f"www.{site}"):
            raise UnusableInputError(
                f"{reference}: not on {site}; COMPILE_TRIAGE_GITHUB_URL names the GitHub to read from"
            )
        found = ISSUE_PATH.fullmatch(url[2])
    if not found:
        raise UnusableInputError(f"{reference}: neither an issue's URL nor owner/repo#123")
    return found[1], int(found[2])


def _download(client: Github, repository: str, number: int) -> Issue:
    issue = client.get_repo(repository).get_issue(number)
    title, body = issue.title, issue.body or ""
    comments = []
    length = len(body)
    for comment in issue.get_comments():
        comments.append(Comment(body=comment.body or "", author=comment.user.login if comment.user else None))
        length += len(comments[-1].body)
        if length > LIMIT_BYTES:
            raise UnusableInputError(TOO_LARGE)
    author = issue.user.login if issue.user else None
    return Issue(
        title=title,
        body=body,
        author=author,
        comments=comments,
        created_at=issue.created_at,
        name=f"{repository}#{number}",
    )


def _cause(status: int) -> str:
    if status in (404, 410):
        return "no such issue, or it isn't public"
    if status in (403, 429):
        return (
            f"GitHub refuses ({status}), probably for its rate limit; try later, or save the issue to a file"
        )
    return f"GitHub answered {status}"
