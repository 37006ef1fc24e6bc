"""Reads and writes one GitHub repository, as the App or as a workflow."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

from github import Github
from github.Requester import Requester
from pydantic import AliasPath, BaseModel, Field, TypeAdapter

from bot.github.api import pages, unless_missing
from bot.github.events import EventIssue, Repository
from bot.github.thread import IssueThread, key_of

MAINTAINER_ROLES = {"triage", "write", "maintain", "admin"}


class Access(BaseModel):
    permission: str  # GitHub reports the triage role as `read` here
    role_name: str = ""
    may_triage: bool = Field(False, validation_alias=AliasPath("user", "permissions", "triage"))


class RepositoryFile(BaseModel):
    content: str = ""
    size: int = 0


class CloneAddress(BaseModel):
    clone_url: str


def list_issues(
    requester: Requester, repository: str, state: str, labels: Sequence[str], **filters: str
) -> Iterator[EventIssue]:
    """Yield the repository's issues that have all the labels, newest first, without pull requests."""
    query = {"state": state, **filters}
    if labels:
        query["labels"] = ",".join(labels)
    listed = map(EventIssue.model_validate, pages(requester, f"/repos/{repository}/issues", query))
    return (issue for issue in listed if issue.pull_request is None)


class RemoteRepository:
    def __init__(self, client: Github, name: str, our_login: Callable[[], str]) -> None:
        self._requester = client.requester
        self._repository = client.get_repo(name)
        self._name = name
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
        """Return whether the user has the triage role or higher.

        It calls the API directly, because PyGithub drops the `user` field that custom roles need.
        """
        with unless_missing():
            access = Access.model_validate(self._get(f"/collaborators/{quote(login, safe='')}/permission"))
            return access.may_triage or not MAINTAINER_ROLES.isdisjoint({access.permission, access.role_name})
        return False

    def read_file(self, path: str) -> bytes | None:
        """Return a file of the default branch, or None if there is none. One over 1 MB comes as spaces."""
        with unless_missing():
            found = TypeAdapter[RepositoryFile | list[Any]](RepositoryFile | list[Any]).validate_python(
                self._get(f"/contents/{path}")
            )
            if isinstance(found, RepositoryFile):
                # GitHub leaves out the content of a file over 1 MB; the caller must still see its size.
                return b64decode(found.content) if found.content else b" " * min(found.size, 2**20)
        return None

    def issues(self, state: str, labels: Sequence[str]) -> Iterator[EventIssue]:
        return list_issues(self._requester, self._name, state, labels)

    def file_issue(self, title: str, body: str) -> EventIssue:
        fields = {"title": title, "body": body}
        return EventIssue.model_validate(
            self._requester.requestJsonAndCheck("POST", f"{self._path}/issues", input=fields)[1]
        )

    def our_issues(self) -> Iterator[EventIssue]:
        """Yield the issues that the bot filed, newest first."""
        login = self._our_login()
        listed = list_issues(self._requester, self._name, "all", [], creator=login)
        return (issue for issue in listed if issue.author == login)

    def our_issue(self, key: str) -> EventIssue | None:
        """Return the issue that the bot filed with this key in its hidden marker, or None."""
        return next((issue for issue in self.our_issues() if key_of(issue) == key), None)

    def thread(self, number: int, before_write: Callable[[], None] = lambda: None) -> IssueThread:
        return IssueThread(self._repository.get_issue(number), self._our_login, before_write)

    def _get(self, path: str) -> Any:
        return self._requester.requestJsonAndCheck("GET", self._path + path)[1]
