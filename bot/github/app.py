"""Signing in as the GitHub App."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from http import HTTPStatus
from typing import Any

import jwt
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from github import Auth, Github, GithubIntegration

from bot.github.deliveries import DeliveryLog
from bot.github.errors import GitHubError, as_github_error
from bot.github.events import Repository
from bot.github.paging import pages
from bot.github.repository import RemoteRepository
from bot.settings import ServerSettings

TOKEN_PERMISSIONS = {"issues": "write", "contents": "read", "metadata": "read"}


class GitHubApp:
    """Its methods, and the blocks that they open, raise GitHubError."""

    def __init__(self, settings: ServerSettings) -> None:
        self._pem = settings.private_key
        self._integration = GithubIntegration(
            auth=Auth.AppAuth(settings.app_id, sign_func=self._sign),
            base_url=settings.github_url,
            retry=None,  # PyGithub's retry repeats a POST that GitHub may have carried out
            lazy=True,
            per_page=100,
            # PyGithub paces by sleeping, and one process only. We keep the pace in the database.
            seconds_between_requests=None,
            seconds_between_writes=None,
        )
        self._installations: dict[int, Github] = {}  # each keeps its token for the hour
        self.deliveries = DeliveryLog(self._integration.requester)

    @contextmanager
    def repository(self, installation_id: int, name: str) -> Iterator[RemoteRepository]:
        with self._client(installation_id) as client:
            yield RemoteRepository(client, name, lambda: self._login)

    def repository_by_id(self, installation_id: int, github_id: int) -> Repository | None:
        """GitHub documents no address by id, so this goes through all that the installation has."""
        with self._client(installation_id) as client:
            listed = pages(client.requester, "/installation/repositories", within="repositories")
            return next(
                (each for each in map(Repository.model_validate, listed) if each.id == github_id), None
            )

    @contextmanager
    def _client(self, installation_id: int) -> Iterator[Github]:
        client = self._installations.get(installation_id)
        if client is None:
            client = self._integration.get_github_for_installation(installation_id, TOKEN_PERMISSIONS)
            self._installations[installation_id] = client
        try:
            with as_github_error():
                yield client
        except GitHubError as error:
            if error.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                self._installations.pop(installation_id, None)  # its token may be what was refused
            raise

    def installation_of(self, repository: str) -> int:
        with as_github_error():
            return self._integration.get_repo_installation(*repository.split("/")).id

    def _sign(self, claims: dict[str, Any]) -> str:
        return jwt.encode(claims, self._key, "RS256")

    @cached_property
    def _key(self) -> Any:
        """PyGithub would load it for each request, which takes far longer than signing."""
        return load_pem_private_key(self._pem.encode(), password=None)

    @cached_property
    def _login(self) -> str:
        return f"{self._integration.get_app().slug}[bot]"
