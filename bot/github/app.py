"""Signs in to GitHub, as the App or with a workflow's token, and creates the App from `app.yml`."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from http import HTTPStatus
from importlib.resources import files
from itertools import takewhile
from typing import Any
from urllib.parse import quote

import jwt
import yaml
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from github import Auth, Github, GithubIntegration
from github.Requester import Requester
from pydantic import AliasPath, AwareDatetime, BaseModel, Field

from bot.github.api import GitHubError, as_github_error, pages
from bot.github.events import Installation, Name, Repository
from bot.github.repository import RemoteRepository
from bot.settings import ServerSettings

DELIVERIES_PATH = "/app/hook/deliveries"
TOKEN_PERMISSIONS = {"issues": "write", "contents": "read", "metadata": "read"}
WORKFLOW_LOGIN = "github-actions[bot]"


class LoggedDelivery(BaseModel):
    id: int
    guid: Name
    event: Name
    delivered_at: AwareDatetime


class DeliveryDetails(BaseModel):
    payload: dict[str, Any] | None = Field(validation_alias=AliasPath("request", "payload"))


class DeliveryLog:
    """GitHub's log of the App's webhooks in the last three days. PyGithub doesn't wrap it."""

    def __init__(self, requester: Requester) -> None:
        self._requester = requester

    def since(self, moment: datetime) -> list[LoggedDelivery]:
        """Return the webhooks that were delivered at or after `moment`, oldest first."""
        with as_github_error():
            newest_first = map(LoggedDelivery.model_validate, pages(self._requester, DELIVERIES_PATH))
            return list(takewhile(lambda sent: sent.delivered_at >= moment, newest_first))[::-1]

    def payload(self, sent: LoggedDelivery) -> dict[str, Any]:
        with as_github_error():
            details = DeliveryDetails.model_validate(
                self._requester.requestJsonAndCheck("GET", f"{DELIVERIES_PATH}/{sent.id}")[1]
            )
        return details.payload or {}


class GitHubApp:
    """A client signed in as the App. Its methods, and the `with` blocks that they open, raise GitHubError."""

    def __init__(self, settings: ServerSettings) -> None:
        self._pem = settings.private_key
        self._integration = GithubIntegration(
            auth=Auth.AppAuth(settings.app_id, sign_func=self._sign),
            base_url=settings.github_url,
            retry=None,  # PyGithub's retry repeats a POST that GitHub may have carried out
            lazy=True,
            per_page=100,
            # PyGithub throttles only within one process, so we throttle through the database instead.
            seconds_between_requests=None,
            seconds_between_writes=None,
        )
        self._installations: dict[tuple[int, bool], Github] = {}  # a client reuses its token for an hour
        self.deliveries = DeliveryLog(self._integration.requester)

    @contextmanager
    def repository(
        self, installation_id: int, name: str, *, pull_requests: bool = False
    ) -> Iterator[RemoteRepository]:
        """Open a repository through one of the App's installations.

        With `pull_requests` a separate token is used, because an installation may lack that permission.
        """
        with self._client(installation_id, pull_requests=pull_requests) as client:
            yield RemoteRepository(client, name, lambda: self._login)

    def installations(self) -> list[int]:
        with as_github_error():
            listed = pages(self._integration.requester, "/app/installations")
            return [Installation.model_validate(each).id for each in listed]

    def repositories(self, installation_id: int) -> list[Repository]:
        with self._client(installation_id) as client:
            listed = pages(client.requester, "/installation/repositories", within="repositories")
            return [Repository.model_validate(each) for each in listed]

    def repository_by_id(self, installation_id: int, github_id: int) -> Repository | None:
        """Find a repository by listing all of the installation's, as GitHub documents no lookup by id."""
        return next((each for each in self.repositories(installation_id) if each.id == github_id), None)

    @contextmanager
    def _client(self, installation_id: int, *, pull_requests: bool = False) -> Iterator[Github]:
        key = installation_id, pull_requests
        client = self._installations.get(key)
        if client is None:
            permissions = TOKEN_PERMISSIONS | ({"pull_requests": "write"} if pull_requests else {})
            client = self._integration.get_github_for_installation(installation_id, permissions)
            self._installations[key] = client
        try:
            with as_github_error():
                yield client
        except GitHubError as error:
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                self._installations.pop(key, None)  # the token may be stale, so get a new one next time
            raise

    def installation_of(self, repository: str) -> int:
        with as_github_error():
            return self._integration.get_repo_installation(*repository.split("/")).id

    def _sign(self, claims: dict[str, Any]) -> str:
        return jwt.encode(claims, self._key, "RS256")

    @cached_property
    def _key(self) -> Any:
        """The parsed private key. PyGithub would parse it for each request, which is slow."""
        return load_pem_private_key(self._pem.encode(), password=None)

    @cached_property
    def _login(self) -> str:
        return f"{self._integration.get_app().slug}[bot]"


class Owner(BaseModel):
    login: str = ""  # an enterprise account has no login


class NewApp(BaseModel):
    """The credentials of a newly created App.

    GitHub sends the key only once, so every field that it might omit is optional: a validation error would
    lose the key.
    """

    id: int
    html_url: str
    owner: Owner | None = None
    webhook_secret: str | None = Field(default=None, repr=False)
    pem: str = Field(repr=False)


def build_manifest(public_url: str, redirect_url: str, name: str | None) -> dict[str, Any]:
    """Return the manifest from which GitHub creates the App: `app.yml`, with this bot's addresses."""
    manifest: dict[str, Any] = yaml.safe_load(files("bot").joinpath("app.yml").read_text())
    addresses = {"url": public_url, "hook_attributes": {"url": f"{public_url}/webhook"}}
    return manifest | addresses | {"redirect_url": redirect_url, "name": name or manifest["name"]}


def form_address(site: str, organisation: str | None, state: str) -> str:
    """Return the URL on GitHub to which the browser posts the manifest."""
    account = f"/organizations/{quote(organisation, safe='')}" if organisation else ""
    return f"{site}{account}/settings/apps/new?state={state}"


def exchange_code(api_url: str, code: str) -> NewApp:
    """Exchange the code from GitHub's redirect for the new App's credentials, or raise GitHubError.

    A code works only once, and expires after an hour.
    """
    with as_github_error(), Github(base_url=api_url, retry=None) as client:
        path = f"/app-manifests/{quote(code, safe='')}/conversions"
        return NewApp.model_validate(client.requester.requestJsonAndCheck("POST", path)[1])


def workflow_repository(api_url: str, token: str, name: str) -> RemoteRepository:
    """Open a repository with the token that GitHub Actions gives to a workflow."""
    client = Github(
        auth=Auth.Token(token),
        base_url=api_url.rstrip("/"),
        retry=None,  # PyGithub's retry repeats a POST that GitHub may have carried out
        lazy=True,
        seconds_between_requests=None,
        seconds_between_writes=None,
    )
    return RemoteRepository(client, name, lambda: WORKFLOW_LOGIN)
