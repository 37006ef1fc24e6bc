"""One exception for all that can go wrong with GitHub."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from json import JSONDecodeError

from github import GithubException
from pydantic import ValidationError
from requests import RequestException


class GitHubError(Exception):
    def __init__(self, message: str, status: int | None = None, asked_wait: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.asked_wait = asked_wait  # for a rate limit alone: seconds, or 0 if GitHub names none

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
        raise GitHubError(message, error.status, _asked_wait(error, message)) from None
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


def _asked_wait(error: GithubException, message: str) -> float | None:
    if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.TOO_MANY_REQUESTS):
        return None
    headers = error.headers or {}
    if (seconds := headers.get("retry-after", "")).isdecimal():
        return int(seconds)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(int(reset) - time.time(), 1)
    return 0 if error.status == HTTPStatus.TOO_MANY_REQUESTS or "rate limit" in message.lower() else None
