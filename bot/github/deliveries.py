"""GitHub's own log of the webhooks that it sent in the last three days. PyGithub doesn't wrap it."""

from datetime import datetime
from itertools import takewhile
from typing import Any

from github.Requester import Requester
from pydantic import AliasPath, AwareDatetime, BaseModel, Field

from bot.github.errors import as_github_error
from bot.github.events import Name
from bot.github.paging import pages

PATH = "/app/hook/deliveries"


class Sent(BaseModel):
    id: int
    guid: Name
    event: Name
    delivered_at: AwareDatetime


class Details(BaseModel):
    payload: dict[str, Any] | None = Field(validation_alias=AliasPath("request", "payload"))


class DeliveryLog:
    def __init__(self, requester: Requester) -> None:
        self._requester = requester

    def since(self, moment: datetime) -> list[Sent]:
        """Oldest first."""
        with as_github_error():
            newest_first = map(Sent.model_validate, pages(self._requester, PATH))
            return list(takewhile(lambda sent: sent.delivered_at >= moment, newest_first))[::-1]

    def payload(self, sent: Sent) -> dict[str, Any]:
        with as_github_error():
            details = Details.model_validate(
                self._requester.requestJsonAndCheck("GET", f"{PATH}/{sent.id}")[1]
            )
        return details.payload or {}
