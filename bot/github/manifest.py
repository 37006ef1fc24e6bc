"""GitHub's manifest flow, which creates an App from `app.yml`."""

from importlib.resources import files
from typing import Any
from urllib.parse import quote

import yaml
from github import Github
from pydantic import BaseModel, Field

from bot.github.api import as_github_error


class Owner(BaseModel):
    login: str = ""  # an enterprise has none


class NewApp(BaseModel):
    """All that GitHub may leave out is optional: an answer that we refused would take the key with it."""

    id: int
    html_url: str
    owner: Owner | None = None
    webhook_secret: str | None = Field(default=None, repr=False)
    pem: str = Field(repr=False)


def build_manifest(public_url: str, redirect_url: str, name: str | None) -> dict[str, Any]:
    manifest: dict[str, Any] = yaml.safe_load(files("bot").joinpath("app.yml").read_text())
    addresses = {"url": public_url, "hook_attributes": {"url": f"{public_url}/webhook"}}
    return manifest | addresses | {"redirect_url": redirect_url, "name": name or manifest["name"]}


def form_address(site: str, organisation: str | None, state: str) -> str:
    account = f"/organizations/{quote(organisation, safe='')}" if organisation else ""
    return f"{site}{account}/settings/apps/new?state={state}"


def exchange_code(api_url: str, code: str) -> NewApp:
    """Raises GitHubError. A code is good once, and for an hour."""
    with as_github_error(), Github(base_url=api_url, retry=None) as client:
        path = f"/app-manifests/{quote(code, safe='')}/conversions"
        return NewApp.model_validate(client.requester.requestJsonAndCheck("POST", path)[1])
