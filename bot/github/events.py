"""GitHub's webhook: its signature, and the parts of its payloads and replies that we use."""

import hmac
from typing import Annotated

from pydantic import AfterValidator, AliasPath, AwareDatetime, BaseModel, Field

EVENTS = ("issues", "issue_comment", "repository")
REPOSITORY_NAME = r"[A-Za-z0-9_-]+/\.*[A-Za-z0-9_-][A-Za-z0-9._-]*"  # it becomes part of a URL

Id = Annotated[int, Field(gt=0, lt=2**63)]
Words = Annotated[str, AfterValidator(lambda text: text.replace("\0", "\ufffd"))]  # PostgreSQL refuses NUL
Name = Annotated[Words, Field(max_length=100)]


def is_signed(secret: str, body: bytes, signature: str) -> bool:
    expected = "sha256=" + hmac.new(secret.encode(), body, "sha256").hexdigest()
    # As bytes: compare_digest raises on text that isn't ASCII.
    return hmac.compare_digest(expected.encode(), signature.encode(errors="replace"))


class Account(BaseModel):
    login: Name
    type: str = "User"

    @property
    def is_bot(self) -> bool:
        return self.type == "Bot" or self.login.endswith("[bot]")


class Label(BaseModel):
    name: Name


class Post(BaseModel):
    body: Words | None = None
    user: Account | None = None  # None for a deleted account
    created_at: AwareDatetime | None = None
    updated_at: AwareDatetime | None = None

    @property
    def author(self) -> str | None:
        return self.user.login if self.user else None


class EventComment(Post):
    id: Id


class EventIssue(Post):
    id: Id | None = None  # it outlasts a renaming of the repository, but not a transfer
    number: int = Field(gt=0, lt=2**31)
    title: Words
    state: str = "open"
    locked: bool = False
    comments: int = 0
    labels: list[Label] = []
    repository_url: str | None = None
    pull_request: object = None


class Repository(BaseModel):
    full_name: str = Field(pattern=f"^{REPOSITORY_NAME}$", max_length=200)
    private: bool = True  # what isn't known to be public is not shown


class Installation(BaseModel):
    id: Id


class RepositoryEvent(BaseModel):
    action: str
    repository: Repository
    installation: Installation
    sender: Account | None = None
    former_name: Name | None = Field(
        None, validation_alias=AliasPath("changes", "repository", "name", "from")
    )

    @property
    def is_repositorys_end(self) -> bool:
        return self.action == "deleted" and not isinstance(self, IssueEvent)


class IssueEvent(RepositoryEvent):
    """An `issues` event, or with a comment an `issue_comment` event. Each shows the whole issue."""

    issue: EventIssue
    comment: EventComment | None = None
    label: Label | None = None
    former_body: str | None = Field(None, validation_alias=AliasPath("changes", "body", "from"))

    @property
    def is_bots_talk(self) -> bool:
        """Above all, the echo of our own writes."""
        talk = ("created", "edited") if self.comment else ("labeled", "unlabeled")
        return self.sender is not None and self.sender.is_bot and self.action in talk

    @property
    def source(self) -> str:
        return f"{self.repository.full_name}#{self.issue.number}"
