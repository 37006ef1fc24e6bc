"""Parses GitHub's webhook payloads and API responses, and checks a webhook's signature."""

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
REPOSITORY_NAME = r"[A-Za-z0-9_-]+/\.*[A-Za-z0-9_-][A-Za-z0-9._-]*"  # strict, as it goes into URLs

Id = Annotated[int, Field(gt=0, lt=2**63)]
Words = Annotated[str, BeforeValidator(lambda text: storable(text) if isinstance(text, str) else text)]
Unmasked = Annotated[str, BeforeValidator(lambda text: encodable(text) if isinstance(text, str) else text)]
Name = Annotated[Words, Field(max_length=100)]


def parse_event(model: type[E], payload: bytes) -> E:
    """Parse a JSON payload into `model`, or raise ValueError.

    It uses `json.loads`, because pydantic's own parser refuses the lone surrogates that GitHub may send.
    """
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
    """The fields that an issue and a comment have in common."""

    # The raw text may hold a credential, so only measure, search or hash it. Use `body` for anything else.
    unmasked: Unmasked | None = Field(None, alias="body", exclude=True, repr=False)
    user: Account | None = None  # None for a deleted account
    created_at: AwareDatetime | None = None
    updated_at: AwareDatetime | None = None

    @computed_field  # type: ignore[prop-decorator]
    @cached_property
    def body(self) -> str | None:
        """The text with credentials masked. It is lazy, as masking is slow and most comments go unread."""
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
    id: Id | None = None  # stays the same when the repository is renamed, but changes on a transfer
    number: int = Field(gt=0, lt=2**31)
    title: Words
    state: str = "open"
    locked: bool = False
    comments: int = 0
    labels: list[Label] = []
    repository_url: str | None = None
    pull_request: object = None
    closed_by: Account | None = None  # GitHub sends it for a single issue, but not in listings

    @property
    def repository_name(self) -> str | None:
        return self.repository_url and "/".join(self.repository_url.split("/")[-2:])


class Repository(BaseModel):
    id: Id | None = None
    full_name: str = Field(pattern=f"^{REPOSITORY_NAME}$", max_length=200)
    private: bool = True  # assume private unless GitHub says otherwise, so that nothing leaks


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
    """An `issues` event, or an `issue_comment` event if `comment` is set. Both carry the whole issue."""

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
    def writer(self) -> str | None:
        """The login that the comment's new commands count for: its editor after an edit, else its author."""
        if self.sender and self.action == "edited":
            return self.sender.login
        return self.comment.author if self.comment else None

    @property
    def is_bot_activity(self) -> bool:
        """Whether this is a bot's own comment or label change, such as the echo of one of our writes.

        A bot's edit of a person's comment doesn't count, because it may have removed a password.
        """
        if not self.is_from_bot:
            return False
        if self.comment:
            return self.action == "created" or (self.action == "edited" and self.comment.is_by_bot)
        return self.action in ("labeled", "unlabeled")

    @property
    def source(self) -> str:
        return f"{self.repository.full_name}#{self.issue.number}"


@dataclass(frozen=True)
class VisibilityChange:
    """The repositories, installation or issue whose stored text may no longer be public after an event."""

    repositories: list[Repository] = field(default_factory=list)
    installation_id: int | None = None
    issue_id: int | None = None
    edited_issue_id: int | None = None


def visibility_change_in(name: str, payload: dict[str, Any]) -> VisibilityChange | None:
    """Return what a webhook event may have made private, deleted or edited, or None."""
    try:
        if name in INSTALLATION_EVENTS:
            change = InstallationEvent.model_validate(payload)
            ended_installation = change.installation.id if change.ends_access else None
            return VisibilityChange(change.repositories_removed, ended_installation)
        repository = Repository.model_validate(payload.get("repository"))
        action = payload.get("action")
        is_withdrawn = name == "repository" and action in ("privatized", "deleted", "transferred")
        if repository.private or is_withdrawn:
            return VisibilityChange([repository])
        if name == "issues" and action in ("deleted", "transferred"):
            return VisibilityChange(issue_id=EventIssue.model_validate(payload.get("issue")).id)
        if name in ("issues", "issue_comment") and action in ("edited", "deleted"):
            event = IssueEvent.model_validate(payload)
            if not (event.comment and event.comment.is_by_bot):
                return VisibilityChange(edited_issue_id=event.issue.id)
    except ValidationError:  # the task `ingest` records what is wrong with the payload
        return None
    return None
