"""Loads the repository's configuration, and an issue with its comments, from GitHub for the Action."""

import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from http import HTTPStatus
from typing import TypeVar

from bot.action.record import IssueRecord, digest_of, record_in
from bot.action.workflow import (
    ActionSettings,
    WorkflowEvent,
    api_url,
    is_on_self_hosted_runner,
    job_token,
    required_variable,
    variable,
)
from bot.github.api import GitHubError, as_github_error
from bot.github.app import workflow_repository
from bot.github.events import REPOSITORY_NAME, EventComment, EventIssue, Post
from bot.github.thread import VERDICT, IssueThread
from bot.jobs import default_matrix
from bot.policy.text import is_reply_stale, mistake_replies, read_thread
from bot.reading.report import Report
from bot.repository_config import PATH, ConfigError, RepositoryConfig, parse_config
from workers.errors import InfrastructureError, UnusableInputError
from workers.schema.triage import Matrix

log = logging.getLogger(__name__)

T = TypeVar("T")

# Always wait before a retry: GitHub may save a comment yet answer 502, and list it only later.
RETRY_SECONDS = (2, 10, 60)
LONGEST_WAIT_SECONDS = 120


class Tracker:
    """The repository that the workflow runs in: its configuration, its maintainers and its GitHub client."""

    def __init__(self, event: WorkflowEvent) -> None:
        self.settings = ActionSettings.load()
        in_event = event.repository.full_name if event.repository else None
        self.name = variable("GITHUB_REPOSITORY") or in_event or required_variable("GITHUB_REPOSITORY")
        if not re.fullmatch(REPOSITORY_NAME, self.name):
            raise UnusableInputError("GITHUB_REPOSITORY: it is not owner/repo")
        self._in_event = event.repository
        self.remote = workflow_repository(api_url(self.settings.github_url), job_token(), self.name)
        self.is_maintainer = cache(self.remote.is_maintainer)

    @cached_property
    def is_public(self) -> bool:
        """Whether the repository is public. A scheduled event may not say, and then GitHub is asked."""
        return not (self._in_event or self.remote.describe()).private

    @cached_property
    def _configuration(self) -> tuple[RepositoryConfig, str | None]:
        try:
            return parse_config(self.remote.read_file(PATH) or b""), None
        except ConfigError as error:
            return RepositoryConfig(), str(error)

    @property
    def config(self) -> RepositoryConfig:
        return self._configuration[0]

    @property
    def config_mistake(self) -> str | None:
        return self._configuration[1]

    @property
    def matrix(self) -> Matrix:
        return self.config.matrix(default_matrix())

    @property
    def label_names(self) -> dict[str, str]:
        return self.config.label_names(self.settings.labels)

    @property
    def is_self_hosted(self) -> bool:
        return self.settings.self_hosted or is_on_self_hosted_runner()

    @property
    def trusts_everyone(self) -> bool:
        """Whether the configuration explicitly sets `unasked: everyone`. The default value doesn't count."""
        return "unasked" in self.config.model_fields_set and self.config.unasked == "everyone"


def with_retries(call: Callable[[], T]) -> T:
    """Run `call`, which must be safe to repeat, and retry on GitHub's transient errors.

    Raise InfrastructureError if GitHub refuses it or keeps failing.
    """
    waits = list(RETRY_SECONDS)
    while True:
        try:
            with as_github_error():
                return call()
        except GitHubError as error:
            is_refusal = error.is_permanent or error.status == 401
            if is_refusal or not waits or (error.asked_wait or 0) > LONGEST_WAIT_SECONDS:
                hint = ". Check the job's token and `permissions`" if is_refusal else ""
                raise InfrastructureError(f"{error}{hint}") from None
            wait = max(waits.pop(0), error.asked_wait or 0)
            log.warning("Trying again in %.0f s: %s", wait, error)
            time.sleep(wait)


@dataclass
class Discussion:
    """An issue as GitHub shows it now, with its comments and the bot's stored record."""

    source: str  # owner/repo#123
    thread: IssueThread
    issue: EventIssue
    all_comments: list[EventComment]
    ours: dict[str, list[EventComment]]  # the bot's own comments, by the key in their hidden marker
    stored: IssueRecord | None  # the record in the verdict comment
    is_private: bool

    @property
    def text(self) -> tuple[str, str]:
        return self.issue.title, self.issue.body or ""

    @property
    def comments(self) -> list[EventComment]:
        """The comments that people wrote, without those of bots."""
        return [comment for comment in self.all_comments if not comment.is_by_bot]

    @property
    def verdict_comment(self) -> EventComment | None:
        return self.ours[VERDICT][0] if VERDICT in self.ours else None

    @property
    def stale_replies(self) -> list[str]:
        """The keys of our replies to mistyped commands whose comment has since been edited or deleted."""
        replies = mistake_replies(self.ours)
        return [key for key, reply in replies.items() if is_reply_stale(key, reply, self.comments)]

    @cached_property
    def report(self) -> Report:
        return self.read(self.text, self.comments)

    def read(self, text: tuple[str, str], comments: list[EventComment]) -> Report:
        return read_thread(
            text, self.issue.author, self.issue.created_at, comments, is_private=self.is_private
        )

    def body_of(self, comment_id: int) -> str:
        """Return the comment's text, or "" if it has been deleted."""
        return next((comment.body or "" for comment in self.comments if comment.id == comment_id), "")

    def digest_up_to(self, comment_id: int) -> str:
        return digest_of(self.text, [comment.body for comment in self.comments if comment.id <= comment_id])


def load_discussion(tracker: Tracker, number: int, event: WorkflowEvent) -> Discussion | None:
    """Fetch an issue and its comments. Return None if it was deleted or transferred, or is a pull request."""
    thread = tracker.remote.thread(number)
    try:
        with as_github_error():
            issue = thread.look()
    except GitHubError as error:
        if not (error.is_gone or (error.status == HTTPStatus.NOT_FOUND and event.action != "opened")):
            raise  # retry even a 404 for a new issue, which GitHub's replicas may not have yet
        log.warning("#%d is gone: %s", number, error)
        return None
    is_moved = (issue.repository_name or tracker.name).lower() != tracker.name.lower()
    if is_moved or issue.number != number or issue.pull_request:
        log.warning("#%d is no longer an issue of this repository.", number)
        return None
    if event.issue and _is_newer(event.issue, issue):  # GitHub's answers may lag behind its events
        issue = event.issue
    comments = _comments(thread, event)
    ours = thread.ours_among(comments)
    # If someone has just deleted our comment, the event still holds its record.
    deleted = thread.ours_among([event.comment] if event.comment and event.action == "deleted" else [])
    holders = ours.get(VERDICT) or deleted.get(VERDICT)
    stored = record_in(holders[0].body or "") if holders else None
    return Discussion(
        f"{tracker.name}#{number}", thread, issue, comments, ours, stored, not tracker.is_public
    )


def _comments(thread: IssueThread, event: WorkflowEvent) -> list[EventComment]:
    """Fetch the issue's comments. The list may lag, so correct it with the event's own comment."""
    found = {comment.id: comment for comment in thread.comments()}
    if in_event := event.comment:
        current = None if event.action == "deleted" else found.get(in_event.id) or thread.comment(in_event.id)
        if current is None:
            found.pop(in_event.id, None)
        else:
            found[in_event.id] = in_event if _is_newer(in_event, current) else current
    return list(found.values())


def _is_newer(one: Post, other: Post) -> bool:
    return bool(one.updated_at and other.updated_at and one.updated_at > other.updated_at)
