"""What a step gets from GitHub Actions, and what it hands back: the event, outputs and the summary."""

import os
import re
from pathlib import Path

from pydantic import AliasPath, BaseModel, Field, HttpUrl, PositiveInt

from bot.github.events import Account, EventComment, EventIssue, Label, Repository, Words, parse_event
from bot.settings import GitHubSettings, LabelSettings
from workers.errors import UnusableInputError

ISSUE_EVENTS = ("issues", "issue_comment")
CLOCK_EVENTS = ("schedule", "workflow_dispatch")


class ActionSettings(GitHubSettings, LabelSettings):
    self_hosted: bool = False  # where `run` will be; `read` can't see that for itself
    approval_label: str = Field("triage: run", max_length=50)
    author_quota: PositiveInt = 20
    recheck_issues: PositiveInt = 100  # each takes up to ten of the token's 1,000 requests an hour


class WorkflowEvent(BaseModel):
    """The event that started the workflow. The clock's has no issue."""

    name: str = ""
    action: str | None = None
    repository: Repository | None = None
    sender: Account | None = None
    issue: EventIssue | None = None
    comment: EventComment | None = None
    label: Label | None = None
    former_title: Words | None = Field(None, validation_alias=AliasPath("changes", "title", "from"))
    former_body: Words | None = Field(None, validation_alias=AliasPath("changes", "body", "from"))

    @property
    def is_clock(self) -> bool:
        return self.name in CLOCK_EVENTS

    @property
    def number(self) -> int | None:
        """The issue's number, unless the event is none of the bot's business."""
        if self.name not in ISSUE_EVENTS or not self.issue or self.issue.pull_request:
            return None
        is_gone = self.action in ("deleted", "transferred") and not self.comment
        return None if is_gone else self.issue.number

    @property
    def written(self) -> EventComment | None:
        """The comment, if a person has just written or changed it."""
        comment = self.comment
        if not (comment and comment.user and self.action in ("created", "edited")):
            return None
        return None if comment.is_by_bot or (self.sender and self.sender.is_bot) else comment

    @property
    def actor(self) -> str | None:
        """Who answers for the event. Whoever edits a comment answers for what the edit adds."""
        if self.comment and not (self.sender and self.action == "edited"):
            return self.comment.author
        return self.sender.login if self.sender else None


def load_event() -> WorkflowEvent:
    name, path = required_variable("GITHUB_EVENT_NAME"), variable("GITHUB_EVENT_PATH")
    if name not in (*ISSUE_EVENTS, *CLOCK_EVENTS) or (name in CLOCK_EVENTS and not path):
        return WorkflowEvent(name=name)
    try:
        event = parse_event(WorkflowEvent, Path(required_variable("GITHUB_EVENT_PATH")).read_bytes())
    except OSError as error:
        raise UnusableInputError(f"GITHUB_EVENT_PATH: can't read {path}: {error.strerror}") from None
    except ValueError:
        raise UnusableInputError(f"GITHUB_EVENT_PATH: {path} is not the JSON of a `{name}` event") from None
    if name in ISSUE_EVENTS and not event.issue:
        raise UnusableInputError(f"GITHUB_EVENT_PATH: {path} holds no issue, as a `{name}` event does")
    return event.model_copy(update={"name": name})


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def required_variable(name: str) -> str:
    value = variable(name)
    if not value:
        raise UnusableInputError(f"{name} is not set: this step of a workflow needs it (see docs/action.md)")
    return value


def job_token() -> str:
    token = required_variable("GITHUB_TOKEN")
    if not re.fullmatch(r"[!-~]+", token):  # the HTTP library's complaint would quote it
        raise UnusableInputError("GITHUB_TOKEN: it holds a space or a character that no token has")
    return token


def api_url(default: str) -> str:
    url = variable("GITHUB_API_URL") or default
    try:
        HttpUrl(url)
    except ValueError:
        raise UnusableInputError("GITHUB_API_URL: it is not an http or https address") from None
    return url


def is_on_self_hosted_runner() -> bool:
    return variable("RUNNER_ENVIRONMENT") == "self-hosted"


def set_outputs(**flags: bool) -> None:
    """Outputs are only ever true or false, so that no text of an issue can reach an expression."""
    _append("GITHUB_OUTPUT", "".join(f"{name}={str(flag).lower()}\n" for name, flag in flags.items()))


def add_to_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", f"{markdown}\n\n")


def _append(name: str, text: str) -> None:
    if not (path := variable(name)):
        return
    try:
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UnusableInputError(f"{name}: can't write to {path}: {error.strerror}") from None
