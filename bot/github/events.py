"""GitHub's webhook: its signature, and the parts of its payloads and replies that we use."""

import hmac
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, TypeVar

from pydantic import (
    AliasPath,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    computed_field,
)

from bot.masking import encodable, storable

E = TypeVar("E", bound=BaseModel)

INSTALLATION_EVENTS = ("installation", "installation_repositories")  # every App gets these
EVENTS = ("issues", "issue_comment", "repository", *INSTALLATION_EVENTS)
REPOSITORY_NAME = r"[A-Za-z0-9_-]+/\.*[A-Za-z0-9_-][A-Za-z0-9._-]*"  # it becomes part of a URL

Id = Annotated[int, Field(gt=0, lt=2**63)]
Words = Annotated[str, BeforeValidator(lambda text: storable(text) if isinstance(text, str) else text)]
Unmasked = Annotated[str, BeforeValidator(lambda text: encodable(text) if isinstance(text, str) else text)]
Name = Annotated[Words, Field(max_length=100)]


def parse_event(model: type[E], payload: bytes) -> E:
    """Raises ValueError. Pydantic's own parser refuses a lone surrogate, which GitHub may send."""
    return model.model_validate(json.loads(payload))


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
    # It may hold a credential, so it is only measured, searched and hashed. `body` is the text to use.
    unmasked: Unmasked | None = Field(None, alias="body", exclude=True, repr=False)
    user: Account | None = None  # None for a deleted account
    created_at: AwareDatetime | None = None
    updated_at: AwareDatetime | None = None

    @computed_field  # type: ignore[prop-decorator]
    @cached_property
    def body(self) -> str | None:
        """It is masked when first used, as that takes time and most comments of a thread are never read."""
        return self.unmasked and storable(self.unmasked)

    @property
    def author(self) -> str | None:
        return self.user.login if self.user else None

    @property
    def is_by_bot(self) -> bool:
        return self.user is not None and self.user.is_bot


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
    closed_by: Account | None = None  # given only where the one issue is asked for

    @property
    def repository_name(self) -> str | None:
        return self.repository_url and "/".join(self.repository_url.split("/")[-2:])


class Repository(BaseModel):
    id: Id | None = None
    full_name: str = Field(pattern=f"^{REPOSITORY_NAME}$", max_length=200)
    private: bool = True  # what isn't known to be public is not shown


class Installation(BaseModel):
    id: Id


class RepositoryEvent(BaseModel):
    action: str
    repository: Repository
    installation: Installation
    sender: Account | None = None


class InstallationEvent(BaseModel):
    action: str
    installation: Installation
    repositories_removed: list[Repository] = []

    @property
    def ends_access(self) -> bool:
        return self.action in ("deleted", "suspend")


class IssueEvent(RepositoryEvent):
    """An `issues` event, or with a comment an `issue_comment` event. Each shows the whole issue."""

    issue: EventIssue
    comment: EventComment | None = None
    label: Label | None = None
    former_body: str | None = Field(None, validation_alias=AliasPath("changes", "body", "from"))
    new_issue: EventIssue | None = Field(None, validation_alias=AliasPath("changes", "new_issue"))

    @property
    def ends_issue(self) -> bool:
        return self.action in ("deleted", "transferred") and not self.comment

    @property
    def is_from_bot(self) -> bool:
        return self.sender is not None and self.sender.is_bot

    @property
    def is_bots_talk(self) -> bool:
        """Above all, the echo of our own writes. A bot may also edit a password out of someone's comment."""
        if self.comment:
            return self.is_from_bot and (
                self.action == "created" or (self.action == "edited" and self.comment.is_by_bot)
            )
        return self.is_from_bot and self.action in ("labeled", "unlabeled")

    @property
    def source(self) -> str:
        return f"{self.repository.full_name}#{self.issue.number}"


@dataclass(frozen=True)
class VisibilityChange:
    """What an event says may be public no longer."""

    repositories: list[Repository] = field(default_factory=list)
    installation_id: int | None = None
    issue_id: int | None = None
    edited_issue_id: int | None = None


def visibility_change_in(name: str, payload: dict[str, Any]) -> VisibilityChange | None:
    try:
        if name in INSTALLATION_EVENTS:
            change = InstallationEvent.model_validate(payload)
            return VisibilityChange(
                change.repositories_removed, change.installation.id if change.ends_access else None
            )
        repository = Repository.model_validate(payload.get("repository"))
        action = payload.get("action")
        if repository.private or (
            name == "repository" and action in ("privatized", "deleted", "transferred")
        ):
            return VisibilityChange([repository])
        if name == "issues" and action in ("deleted", "transferred"):
            return VisibilityChange(issue_id=EventIssue.model_validate(payload.get("issue")).id)
        if name in ("issues", "issue_comment") and action in ("edited", "deleted"):
            event = IssueEvent.model_validate(payload)
            return (
                None
                if event.comment and event.comment.is_by_bot
                else VisibilityChange(edited_issue_id=event.issue.id)
            )
    except ValidationError:  # `ingest` records what is wrong with it
        return None
    return None
