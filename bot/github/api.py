"""What all calls to GitHub share: one exception for whatever goes wrong, and paging."""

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

# Refusals that asking again won't change. A 401 or a 404 may come of a stale token or a replica that lags.
PERMANENT = {
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.METHOD_NOT_ALLOWED,
    HTTPStatus.GONE,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
    HTTPStatus.UNAVAILABLE_FOR_LEGAL_REASONS,
}
# How GitHub words a limit that comes as a 403 or a 422, without a header.
LIMIT_WORDS = ("rate limit", "abuse detection", "submitted too quickly")
PAGE_SIZE = 100


class GitHubError(Exception):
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
        self.asked_wait = asked_wait  # for a rate limit alone: seconds, or 0 if GitHub names none
        self.is_permanent = is_permanent

    @property
    def is_gone(self) -> bool:
        return self.status == HTTPStatus.GONE and "disabled" not in str(self)  # issues can be switched off

    @property
    def is_locked(self) -> bool:
        return self.status == HTTPStatus.FORBIDDEN and " locked" in str(self)


@contextmanager
def as_github_error() -> Iterator[None]:
    try:
        yield
    except GithubException as error:
        said = error.data.get("message") if isinstance(error.data, dict) else None
        message = f"GitHub answered {error.status}" + (f": {said}" if said else "")
        wait = _asked_wait(error)
        # An answer that isn't JSON is a proxy's.
        is_githubs = "json" in (error.headers or {}).get("content-type", "")
        is_permanent = error.status in PERMANENT and wait is None and is_githubs
        raise GitHubError(message, error.status, wait, is_permanent=is_permanent) from None
    except RequestException as error:
        raise GitHubError(f"GitHub gave no answer: {error}") from None
    except (JSONDecodeError, ValidationError) as error:
        raise GitHubError(f"GitHub's answer can't be read ({type(error).__name__})") from None


@contextmanager
def unless_missing() -> Iterator[None]:
    """Ends the block quietly on a 404."""
    try:
        yield
    except GithubException as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise


def _asked_wait(error: GithubException) -> float | None:
    says_so = error.status in PERMANENT and any(words in str(error.data).lower() for words in LIMIT_WORDS)
    if not says_so and error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS):
        return None
    headers = error.headers or {}
    if (seconds := headers.get("retry-after", "")).isdecimal():
        return int(seconds)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(int(reset) - time.time(), 1)
    return 0 if error.status == HTTPStatus.TOO_MANY_REQUESTS or says_so else None


def pages(
    requester: Requester, url: str, query: dict[str, str] | None = None, within: str | None = None
) -> Iterator[Any]:
    """`within` is the key of the list, where each page is an object."""
    headers, page = requester.requestJsonAndCheck("GET", url, {"per_page": PAGE_SIZE, **(query or {})})
    while True:
        yield from page[within] if within else page
        following = [link for link in parse_header_links(headers.get("link", "")) if link["rel"] == "next"]
        if not following:
            return
        headers, page = requester.requestJsonAndCheck("GET", following[0]["url"])
