"""One issue as GitHub shows it now, with its comments and the record that ours holds."""

import logging
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus

from bot.action.record import IssueRecord, digest_of, record_in
from bot.action.tracker import Tracker
from bot.action.workflow import WorkflowEvent
from bot.github.api import GitHubError, as_github_error
from bot.github.events import EventComment, EventIssue, Post
from bot.github.thread import VERDICT, IssueThread
from bot.policy.quotes import is_reply_stale, mistake_replies
from bot.policy.text import read_thread
from bot.reading.report import Report

log = logging.getLogger(__name__)


@dataclass
class Discussion:
    source: str  # owner/repo#123
    thread: IssueThread
    issue: EventIssue
    all_comments: list[EventComment]
    ours: dict[str, list[EventComment]]  # by their markers' keys
    stored: IssueRecord | None
    is_private: bool

    @property
    def text(self) -> tuple[str, str]:
        return self.issue.title, self.issue.body or ""

    @property
    def comments(self) -> list[EventComment]:
        """People's comments."""
        return [comment for comment in self.all_comments if not comment.is_by_bot]

    @property
    def verdict_comment(self) -> EventComment | None:
        return self.ours[VERDICT][0] if VERDICT in self.ours else None

    @property
    def stale_replies(self) -> list[str]:
        """The keys of our replies to typos that have been edited or deleted since."""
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
        """Return the comment's text, or nothing if it has been deleted."""
        return next((comment.body or "" for comment in self.comments if comment.id == comment_id), "")

    def digest_up_to(self, comment_id: int) -> str:
        return digest_of(self.text, [comment.body for comment in self.comments if comment.id <= comment_id])


def load_discussion(tracker: Tracker, number: int, event: WorkflowEvent) -> Discussion | None:
    """Return None if the issue has been deleted or transferred."""
    thread = tracker.remote.thread(number)
    try:
        with as_github_error():
            issue = thread.look()
    except GitHubError as error:
        if not (error.is_gone or (error.status == HTTPStatus.NOT_FOUND and event.action != "opened")):
            raise  # a new issue may be unknown to GitHub's replicas for a moment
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
    found = {comment.id: comment for comment in thread.comments()}
    if told := event.comment:
        current = None if event.action == "deleted" else found.get(told.id) or thread.comment(told.id)
        if current is None:
            found.pop(told.id, None)
        else:
            found[told.id] = told if _is_newer(told, current) else current
    return list(found.values())


def _is_newer(one: Post, other: Post) -> bool:
    return bool(one.updated_at and other.updated_at and one.updated_at > other.updated_at)
