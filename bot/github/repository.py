"""A repository on GitHub, as the App's installation sees it."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from github import Github
from pydantic import AliasPath, BaseModel, Field, TypeAdapter

from bot.github.api import pages, unless_missing
from bot.github.events import EventIssue, Repository
from bot.github.thread import IssueThread, key_of

STEERING_ROLES = {"triage", "write", "maintain", "admin"}


class Access(BaseModel):
    permission: str  # `read` for the triage role too
    role_name: str = ""
    may_triage: bool = Field(False, validation_alias=AliasPath("user", "permissions", "triage"))


class RepositoryFile(BaseModel):
    content: str = ""
    size: int = 0


class CloneAddress(BaseModel):
    clone_url: str


class RemoteRepository:
    def __init__(self, client: Github, name: str, our_login: Callable[[], str]) -> None:
        self._requester = client.requester
        self._repository = client.get_repo(name)
        self._path = f"/repos/{name}"
        self._our_login = our_login

    def describe(self) -> Repository:
        return Repository.model_validate(self._get(""))

    def git_access(self) -> tuple[str, str]:
        """Return the address that git fetches from, and the `Authorization` header for it."""
        address = CloneAddress.model_validate(self._get("")).clone_url
        assert self._requester.auth
        credentials = f"x-access-token:{self._requester.auth.token}"
        return address, f"Basic {b64encode(credentials.encode()).decode()}"

    def is_maintainer(self, login: str) -> bool:
        """Whether they have the triage role or higher. PyGithub's own call drops `user`, for custom roles."""
        with unless_missing():
            access = Access.model_validate(self._get(f"/collaborators/{quote(login, safe='')}/permission"))
            return access.may_triage or not STEERING_ROLES.isdisjoint({access.permission, access.role_name})
        return False

    def read_file(self, path: str) -> bytes | None:
        """From the default branch. None if there is no such file."""
        with unless_missing():
            found = TypeAdapter[RepositoryFile | list[Any]](RepositoryFile | list[Any]).validate_python(
                self._get(f"/contents/{path}")
            )
            if isinstance(found, RepositoryFile):
                # GitHub leaves out the content of a file over 1 MB; the caller must still see its size.
                return b64decode(found.content) if found.content else b" " * min(found.size, 2**20)
        return None

    def issues(self, state: str, labels: Sequence[str]) -> Iterator[EventIssue]:
        """Newest first, without pull requests."""
        query = {"state": state} | ({"labels": ",".join(labels)} if labels else {})
        listed = map(EventIssue.model_validate, pages(self._requester, f"{self._path}/issues", query))
        return (issue for issue in listed if issue.pull_request is None)

    def file_issue(self, title: str, body: str) -> EventIssue:
        fields = {"title": title, "body": body}
        return EventIssue.model_validate(
            self._requester.requestJsonAndCheck("POST", f"{self._path}/issues", input=fields)[1]
        )

    def our_issues(self) -> Iterator[EventIssue]:
        """Return those that we filed, newest first."""
        query = {"state": "all", "creator": self._our_login()}
        listed = map(EventIssue.model_validate, pages(self._requester, f"{self._path}/issues", query))
        return (issue for issue in listed if issue.author == query["creator"] and issue.pull_request is None)

    def our_issue(self, key: str) -> EventIssue | None:
        """Return the one that we filed with this marker."""
        return next((issue for issue in self.our_issues() if key_of(issue) == key), None)

    def thread(self, number: int, before_write: Callable[[], None] = lambda: None) -> IssueThread:
        return IssueThread(self._repository.get_issue(number), self._our_login, before_write)

    def _get(self, path: str) -> Any:
        return self._requester.requestJsonAndCheck("GET", self._path + path)[1]
