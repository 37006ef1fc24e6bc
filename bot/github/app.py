"""Writing to an issue as the GitHub App."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus

from github import Auth, Github, GithubException, GithubIntegration
from github.Issue import Issue
from github.IssueComment import IssueComment
from requests import RequestException

from bot.settings import ServerSettings

MARKER = "<!-- compile-triage: verdict -->"
TOKEN_PERMISSIONS = {"issues": "write", "metadata": "read"}
# Any other refusal can pass: a limit, a lock, an outage, a permission or a key that gets mended.
FINAL_STATUSES = {HTTPStatus.GONE}


class GitHubError(Exception):
    def __init__(self, message: str, *, final: bool = False, wait_seconds: float = 0) -> None:
        super().__init__(message)
        self.final = final
        self.wait_seconds = wait_seconds  # what GitHub asked for


class GitHubApp:
    def __init__(self, settings: ServerSettings) -> None:
        self._integration = GithubIntegration(
            auth=Auth.AppAuth(settings.app_id, settings.private_key),
            base_url=settings.github_url,
            retry=None,  # PyGithub's retry repeats a POST that GitHub may have carried out
            lazy=True,
            per_page=100,
        )
        self._installations: dict[int, Github] = {}  # each keeps its token for the hour

    @contextmanager
    def issue(self, installation_id: int, repository: str, number: int) -> Iterator["IssueThread"]:
        """Whatever goes wrong with GitHub inside the block is raised as a GitHubError."""
        if installation_id not in self._installations:
            client = self._integration.get_github_for_installation(installation_id, TOKEN_PERMISSIONS)
            self._installations[installation_id] = client
        issue = self._installations[installation_id].get_repo(repository).get_issue(number)
        try:
            yield IssueThread(issue, lambda: self._login)
        except GithubException as error:
            del self._installations[installation_id]  # its token may be what was refused
            raise GitHubError(
                f"GitHub answered {error}",
                final=error.status in FINAL_STATUSES,
                wait_seconds=_asked_wait(error.headers or {}),
            ) from None
        except RequestException as error:
            raise GitHubError(f"GitHub gave no answer: {error}") from None

    @cached_property
    def _login(self) -> str:
        return f"{self._integration.get_app().slug}[bot]"


class IssueThread:
    def __init__(self, issue: Issue, our_login: Callable[[], str]) -> None:
        self._issue = issue
        self._our_login = our_login

    def edit_verdict(self, text: str) -> int | None:
        """Bring our comment up to date and give its id, or None if we have none here."""
        comment = next(filter(self._is_verdict, self._issue.get_comments()), None)
        if comment is None:
            return None
        if comment.body != _marked(text):
            comment.edit(_marked(text))
        return comment.id

    def post_verdict(self, text: str) -> int:
        return self._issue.create_comment(_marked(text)).id

    def add_labels(self, labels: Sequence[str]) -> None:
        if labels:
            self._issue.add_to_labels(*labels)

    def _is_verdict(self, comment: IssueComment) -> bool:
        # Anyone can copy the marker, but nobody else can have the App's login.
        marked = MARKER in (comment.body or "")
        return marked and comment.user is not None and comment.user.login == self._our_login()


def _marked(text: str) -> str:
    return f"{text.rstrip()}\n\n{MARKER}"


def _asked_wait(headers: dict[str, str]) -> float:
    if (seconds := headers.get("retry-after", "")).isdecimal():
        return int(seconds)
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return int(reset) - time.time()
    return 0
