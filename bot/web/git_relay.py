"""Relays git's two fetch requests to GitHub, so that a runner gets a repository and never a GitHub token."""

import logging

import requests
from flask import Blueprint, Response, abort, g, request
from flask.typing import ResponseReturnValue

from bot.github.api import GitHubError
from bot.github.app import GitHubApp
from bot.settings import ServerSettings
from bot.store.database import Database
from bot.store.lending import lent_repository
from bot.web.request import read_body

MOST_REQUEST_BYTES = 2**20
CHUNK_BYTES = 2**16
TIMEOUT_SECONDS = 120
PASSED_ON = ("Content-Type", "Content-Encoding", "Git-Protocol")

log = logging.getLogger(__name__)


def git_routes(settings: ServerSettings, database: Database) -> Blueprint:
    """The runner's token must be checked before these. There is no route for a push."""
    routes = Blueprint("git", __name__, url_prefix="/git/<owner>/<name>")
    github = GitHubApp(settings)

    @routes.get("/info/refs")
    def list_refs(owner: str, name: str) -> ResponseReturnValue:
        return relay(f"{owner}/{name}", "info/refs?service=git-upload-pack")

    @routes.post("/git-upload-pack")
    def upload_pack(owner: str, name: str) -> ResponseReturnValue:
        return relay(f"{owner}/{name}", "git-upload-pack")

    def relay(name: str, path: str) -> ResponseReturnValue:
        with database() as session:
            repository = lent_repository(session, name, g.token, settings) if name.isprintable() else None
        if repository is None:
            abort(403, "this runner holds no work that needs this repository")
        headers = {key: request.headers[key] for key in PASSED_ON if key in request.headers}
        try:
            with github.repository(repository.installation_id, repository.name) as remote:
                address, authorization = remote.git_access()
            answer = requests.request(
                request.method,
                f"{address}/{path}",
                data=read_body(MOST_REQUEST_BYTES),
                headers=headers | {"Authorization": authorization},
                stream=True,
                timeout=TIMEOUT_SECONDS,
            )
            answer.raise_for_status()
        except (GitHubError, requests.RequestException) as error:
            log.warning("%s: GitHub did not give it to a runner: %s", repository.name, error)
            abort(502, "GitHub did not give the repository")
        relayed = Response(answer.iter_content(CHUNK_BYTES), content_type=answer.headers.get("Content-Type"))
        relayed.call_on_close(answer.close)
        return relayed

    return routes
