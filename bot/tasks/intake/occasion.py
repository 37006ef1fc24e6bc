"""An event, beside all that we knew of its issue."""

from dataclasses import dataclass
from functools import cached_property

from bot.github.events import EventComment, IssueEvent
from bot.reading.reader import read_issue
from bot.reading.report import Comment, Issue, Report
from bot.reading.text import LIMIT_BYTES
from bot.repository_config import RepositoryConfig
from bot.store.deliveries import BACKFILL
from bot.store.tables import CommandRow, DeliveryRow, IssueRow
from bot.tasks.configs import refresh_config
from bot.tasks.context import Context
from bot.tasks.visits import visit


@dataclass
class Occasion:
    """GitHub is asked only for what is used, as most events of a busy repository need nothing."""

    context: Context
    delivery: DeliveryRow
    event: IssueEvent
    issue: IssueRow
    earlier_commands: list[CommandRow]

    @property
    def is_backfill(self) -> bool:
        return self.delivery.event == BACKFILL

    @property
    def is_opening(self) -> bool:
        return self.is_backfill or (self.event.action == "opened" and not self.event.comment)

    @property
    def is_newest(self) -> bool:
        """Whether the event shows the issue as it is, for all we know. GitHub's times are in seconds."""
        shown, known = self.event.issue.updated_at, self.issue.updated_at
        if self.is_opening:
            return shown is not None and shown > known
        return shown is None or shown >= known

    @property
    def text(self) -> tuple[str, str]:
        shown = self.event.issue
        return (shown.title, shown.body or "") if self.is_newest else (self.issue.title, self.issue.body)

    @property
    def is_open(self) -> bool:
        return self.event.issue.state == "open" if self.is_newest else self.issue.is_open

    @property
    def written(self) -> EventComment | None:
        """The comment, if a person has just written or changed it."""
        comment = self.event.comment
        if comment is None or comment.user is None or self.event.action not in ("created", "edited"):
            return None
        return None if comment.user.is_bot else comment

    @cached_property
    def config(self) -> RepositoryConfig:
        with visit(self.context, self.issue.repository) as remote:
            return refresh_config(self.context, self.issue.repository, remote)

    @cached_property
    def report(self) -> Report:
        title, body = self.text
        room = LIMIT_BYTES - len(f"{title}{body}".encode())
        comments = []
        for comment in self._comments():
            size = len((comment.body or "").encode())
            if size <= room:  # or anyone could spoil an issue by posting enough
                room -= size
                comments.append(Comment(body=comment.body or "", author=comment.author))
        return read_issue(Issue(title=title, body=body, author=self.issue.author, comments=comments))

    def is_maintainer(self, login: str) -> bool:
        with visit(self.context, self.issue.repository) as remote:
            return remote.is_maintainer(login)

    def labels_removed_before_us(self) -> set[str]:
        with visit(self.context, self.issue.repository) as remote:
            return remote.thread(self.issue.number).labels_that_people_removed()

    def _comments(self) -> list[EventComment]:
        if not (self.issue.has_comments or self.event.issue.comments or self.event.comment):
            return []
        with visit(self.context, self.issue.repository) as remote:
            listed = {comment.id: comment for comment in remote.thread(self.issue.number).comments()}
        if self.written:  # the list may lag
            listed.setdefault(self.written.id, self.written)
        return [comment for comment in listed.values() if not (comment.user and comment.user.is_bot)]
