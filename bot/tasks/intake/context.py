"""An event, beside all that we knew of its issue."""

from dataclasses import dataclass, field
from functools import cached_property

from bot.github.events import EventComment, IssueEvent
from bot.policy.text import read_thread
from bot.reading.report import Report
from bot.repository_config import RepositoryConfig
from bot.store.deliveries import BACKFILL
from bot.store.tables import CommandRow, DeliveryRow, IssueRow
from bot.tasks.context import Context
from bot.tasks.github_calls import refresh_config, visit
from bot.tasks.issue_lookup import fetch_current_issue


@dataclass
class EventContext:
    """GitHub is asked only for what is used, as most events of a busy repository need nothing."""

    context: Context
    delivery: DeliveryRow | None  # None where the issue is read again, with no event from GitHub
    event: IssueEvent
    issue: IssueRow
    earlier_commands: list[CommandRow]
    _maintainers: dict[str, bool] = field(default_factory=dict, init=False)

    @property
    def is_backfill(self) -> bool:
        return self.delivery is not None and self.delivery.event == BACKFILL

    @property
    def is_rereading(self) -> bool:
        return self.delivery is None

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
    def is_ambiguous(self) -> bool:
        """Whether it shows another text than the record, in the same second."""
        return self.event.issue.updated_at == self.issue.updated_at and self.has_new_text

    @property
    def has_new_text(self) -> bool:
        return self.text != (self.issue.title, self.issue.body)

    @property
    def edited_comment(self) -> EventComment | None:
        """A person's, which has just been edited or deleted."""
        comment = self.event.comment
        return comment if comment and not comment.is_by_bot and self.event.action != "created" else None

    @property
    def is_edit(self) -> bool:
        return self.has_new_text or self.edited_comment is not None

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
        return None if comment.is_by_bot or self.event.is_from_bot else comment

    @cached_property
    def config(self) -> RepositoryConfig:
        with visit(self.context, self.issue.repository) as remote:
            return refresh_config(self.context, self.issue.repository, remote)

    @cached_property
    def report(self) -> Report:
        return read_thread(
            self.text,
            self.issue.author,
            self.issue.opened_at,
            self.comments,
            is_private=self.issue.repository.private,
        )

    def is_maintainer(self, login: str) -> bool:
        if login not in self._maintainers:
            with visit(self.context, self.issue.repository) as remote:
                self._maintainers[login] = remote.is_maintainer(login)
        return self._maintainers[login]

    def labels_removed_before_us(self) -> set[str]:
        with visit(self.context, self.issue.repository) as remote:
            return remote.thread(self.issue.number).labels_that_people_removed()

    @property
    def has_read_comments(self) -> bool:
        return "comments" in vars(self)

    @cached_property
    def comments(self) -> list[EventComment]:
        """People's, as they are now."""
        issue, told = self.issue, self.event.comment
        expected = {*map(int, issue.comment_digests or {}), *([self.written.id] if self.written else [])}
        if not (issue.has_comments or self.event.issue.comments or told or expected):
            return []
        if not self.is_rereading:
            fetch_current_issue(
                self.context, issue
            )  # or they might be those of another issue, which has its address now
        with visit(self.context, issue.repository) as remote:
            thread = remote.thread(issue.number)
            found = {comment.id: comment for comment in thread.comments()}
            deleted = {told.id} if told and self.event.action == "deleted" else set()
            unlisted = map(thread.comment, sorted(expected - found.keys() - deleted))
            found |= {comment.id: comment for comment in unlisted if comment}
        if told and told.id in found and _is_newer(told, found[told.id]):  # GitHub's answers may lag
            found[told.id] = told
        return [comment for comment in found.values() if not (comment.is_by_bot or comment.id in deleted)]


def _is_newer(one: EventComment, other: EventComment) -> bool:
    return bool(one.updated_at and other.updated_at and one.updated_at > other.updated_at)
