"""An issue as JSON: the REST API's, `gh issue view --json`'s, or a webhook's payload."""

import json
import re
from datetime import datetime
from typing import Annotated, Any

from pydantic import (
    AliasChoices,
    AliasPath,
    BaseModel,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from bot.reading.report import Comment, Issue
from bot.reading.text import MAX_COMMENTS
from bot.sources.saved_report import issue_from_report
from workers.errors import UnusableInputError

SURROGATE = re.compile("[\ud800-\udfff]")
PULL_REQUEST_URL = re.compile(r"/pulls?/\d+/?$")


def _or_none(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


OR_NONE = WrapValidator(_or_none)


class _Post(BaseModel):
    body: str | None = None
    login: str | None = Field(
        None, validation_alias=AliasChoices(AliasPath("user", "login"), AliasPath("author", "login"))
    )


class _Label(BaseModel):
    name: str


class _Issue(_Post):
    title: str | None = None
    created_at: datetime | None = Field(None, validation_alias=AliasChoices("created_at", "createdAt"))
    comments: list[_Post] = []
    # These only name and select issues, so another form of them is no reason to refuse one.
    number: Annotated[int | None, OR_NONE] = None
    state: Annotated[str | None, OR_NONE] = None
    labels: Annotated[list[str | _Label] | None, OR_NONE] = None

    @field_validator("comments", mode="before")
    @classmethod
    def _without_count(cls, comments: Any) -> Any:
        # The REST API gives their number here, and `gh` the comments themselves.
        return comments[:MAX_COMMENTS] if isinstance(comments, list) else []


def issue_from_json(text: str) -> Issue:
    try:
        # JSON can spell half of a surrogate pair, which can't be printed or stored.
        document = json.loads(SURROGATE.sub("\ufffd", json.dumps(json.loads(text), ensure_ascii=False)))
    except (ValueError, RecursionError) as error:
        raise UnusableInputError(f"broken JSON: {error}") from None
    if isinstance(document, list) and len(document) == 1:
        document = document[0]
    if not isinstance(document, dict):
        raise UnusableInputError("this JSON is not one issue: an object with a title and a body is wanted")
    if document.keys() == {"report"}:
        return issue_from_report(document["report"])
    is_payload = isinstance(document.get("issue"), dict)
    fields = document["issue"] if is_payload else document
    try:
        issue = _Issue.model_validate(fields)
        if is_payload and document.get("comment"):
            issue.comments.append(_Post.model_validate(document["comment"]))
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, first["loc"])) or "comment"
        raise UnusableInputError(f"this JSON is not an issue: {field}: {first['msg']}") from None
    if not issue.title and not issue.body:
        raise UnusableInputError("this JSON is not an issue: it has neither a title nor a body")
    return Issue(
        title=issue.title or "",
        body=issue.body or "",
        author=issue.login,
        created_at=issue.created_at,
        number=issue.number,
        state=issue.state and issue.state.lower(),
        labels=[label if isinstance(label, str) else label.name for label in issue.labels or []],
        is_pull_request=_is_pull_request(fields),
        comments=[Comment(body=post.body or "", author=post.login) for post in issue.comments],
    )


def _is_pull_request(fields: dict[str, Any]) -> bool:
    """The REST API lists pull requests among the issues, and `gh search issues` can."""
    is_marked = fields.get("pull_request") is not None or fields.get("isPullRequest") is True
    return is_marked or any(PULL_REQUEST_URL.search(str(fields.get(key))) for key in ("html_url", "url"))
