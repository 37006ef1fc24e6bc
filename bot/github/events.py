"""GitHub's webhook: its signature, and the parts of its payloads that we use."""

import hmac

from pydantic import BaseModel, Field


def is_signed(secret: str, body: bytes, signature: str) -> bool:
    expected = "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()
    # As bytes: compare_digest raises on text that isn't ASCII.
    return hmac.compare_digest(expected.encode(), signature.encode(errors="replace"))


class Account(BaseModel):
    login: str
    type: str = "User"

    @property
    def is_bot(self) -> bool:
        return self.type == "Bot" or self.login.endswith("[bot]")


class EventIssue(BaseModel):
    number: int = Field(gt=0, lt=2**31)
    title: str
    body: str | None = None
    user: Account | None = None  # None for a deleted account
    pull_request: object = None


class Repository(BaseModel):
    # It becomes part of a URL.
    full_name: str = Field(pattern=r"^[A-Za-z0-9_-]+/\.*[A-Za-z0-9_-][A-Za-z0-9._-]*$", max_length=200)

    @property
    def owner(self) -> str:
        return self.full_name.partition("/")[0]


class Installation(BaseModel):
    id: int = Field(gt=0, lt=2**63)


class Event(BaseModel):
    action: str | None = None


class IssueEvent(Event):
    issue: EventIssue
    repository: Repository
    installation: Installation
