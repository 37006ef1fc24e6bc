"""Error handling and pagination for calls to GitHub's API."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from json import JSONDecodeError
from typing import Any

from github import GithubException
from github.Requester import Requester
from pydantic import ValidationError
from requests import RequestException
from requests.utils import parse_header_links

# Statuses that a retry won't change. 401 and 404 may be due to a stale token or a lagging replica.
PERMANENT = {
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.GONE,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
    HTTPStatus.UNAVAILABLE_FOR_LEGAL_REASONS,
}
# Some rate limits come as a 403 or a 422 with no header, and only these words in the message identify them.
LIMIT_WORDS = ("rate limit", "abuse detection", "submitted too quickly")
PAGE_SIZE = 100


class GitHubError(Exception):
    """A call to GitHub failed. `status` is None if no readable response came."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        asked_wait: float | None = None,
        *,
        is_permanent: bool = False,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.asked_wait = asked_wait  # seconds; 0 for a rate limit with no stated wait; else None
        self.is_permanent = is_permanent

    @property
    def is_gone(self) -> bool:
        # GitHub also answers 410 when a repository has turned its issues off, which can be undone.
        return self.status == HTTPStatus.GONE and "disabled" not in str(self)

    @property
    def is_locked(self) -> bool:
        return self.status == HTTPStatus.FORBIDDEN and " locked" in str(self)


@contextmanager
def as_github_error() -> Iterator[None]:
    """Turn any HTTP, network or parsing error inside the block into a GitHubError."""
    try:
        yield
    except GithubException as error:
        detail = error.data.get("message") if isinstance(error.data, dict) else None
        message = f"GitHub answered {error.status}" + (f": {detail}" if detail else "")
        wait = _asked_wait(error)
        # A response that isn't JSON came from a proxy, so it is worth a retry.
        is_from_github = "json" in (error.headers or {}).get("content-type", "")
        is_permanent = error.status in PERMANENT and wait is None and is_from_github
        raise GitHubError(message, error.status, wait, is_permanent=is_permanent) from None
    except RequestException as error:
        raise GitHubError(f"GitHub gave no answer: {error}") from None
    except (JSONDecodeError, ValidationError) as error:
        raise GitHubError(f"GitHub's answer can't be read ({type(error).__name__})") from None


@contextmanager
def unless_missing() -> Iterator[None]:
    """Suppress a 404 from GitHub inside the block."""
    try:
        yield
    except GithubException as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


def _asked_wait(error: GithubException) -> float | None:
    """Return the seconds to wait for a rate limit (0 if unstated), or None for any other error."""
    mentions_limit = error.status in PERMANENT and any(
        words in str(error.data).lower() for words in LIMIT_WORDS
    )
    if not mentions_limit and error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS):
        return None
    headers = error.headers or {}
    if (seconds := headers.get("retry-after", "")).isdecimal():
        return int(seconds)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(int(reset) - time.time(), 1)
    return 0 if error.status == HTTPStatus.TOO_MANY_REQUESTS or mentions_limit else None


def pages(
    requester: Requester, url: str, query: dict[str, str] | None = None, within: str | None = None
) -> Iterator[Any]:
    """Yield all the items of a listing. If each page is an object, `within` is the key of its list."""
    headers, page = requester.requestJsonAndCheck("GET", url, {"per_page": PAGE_SIZE, **(query or {})})
    while True:
        yield from page[within] if within else page
        following = [link for link in parse_header_links(headers.get("link", "")) if link["rel"] == "next"]
        if not following:
            return
        headers, page = requester.requestJsonAndCheck("GET", following[0]["url"])
