"""Closes a fixed issue, where its repository asks for that, and reopens it if the bug comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from bot.github.events import EventComment, EventIssue
from bot.github.thread import IssueThread, marked
from bot.writing.closing import announcement, closing_comment, withdrawn_announcement
from bot.writing.comment_context import CommentContext
from bot.writing.releases import newest_passing
from bot.writing.transitions import is_back
from workers.schema.triage import Findings

ClosingState = Literal["announced", "closing", "closed", "kept"]
ANNOUNCED, CLOSED = "closing", "closed"  # how the keys of our two comments begin


@dataclass
class Closing:
    """One step for one issue, which its publisher holds. Each step is safe to repeat."""

    state: ClosingState | None
    closes_at: datetime | None
    now: datetime
    thread: IssueThread
    comments: Sequence[EventComment]
    post: Callable[[str], int]
    save: Callable[[ClosingState | None, datetime | None], None]  # takes the new `state` and `closes_at`

    def advance(self, standing: CommentContext, shown: EventIssue, days: int | None) -> None:
        verdict, state, is_open = standing.verdict, self.state, shown.state == "open"
        if state is None and not days:
            return
        if verdict and (verdict.findings.fails_again or is_back(verdict.findings)):
            is_our_doing = state in ("closing", "closed") and self.thread.is_ours(shown.closed_by)
            if is_our_doing and not (is_open or standing.command_state.muted):
                self.thread.reopen()
            self._call_off("the bug is back", None)
        elif not is_open:
            if state in ("announced", "closing"):
                self._note("closed" if state == "closing" else "kept")  # or else someone was quicker
        elif state in ("closed", "kept"):
            self._note("kept")
        elif state in ("announced", "closing") and self._has_objection():
            self._call_off("someone has answered", "kept")
        elif days and verdict and _stands(standing) and (release := newest_passing(verdict.findings)):
            self._proceed(verdict.findings, release, days)
        else:
            self._call_off("the verdict or the repository's configuration has changed", None)

    def _proceed(self, findings: Findings, release: str, days: int) -> None:
        fixes = len(findings.turns)  # a bug may be fixed more than once
        if self.state is None:
            self._say(f"{ANNOUNCED} {fixes}", announcement(findings, release, days))
            self._note("announced", self.now + timedelta(days=days))
        elif self.closes_at and self.closes_at <= self.now:
            self._note("closing")
            self._say(f"{CLOSED} {fixes}", closing_comment(findings, release))
            self.thread.close()
            self._note("closed")

    def _has_objection(self) -> bool:
        """Any person's comment since the announcement is one, and so is deleting that."""
        if announced := self._announcements():
            return any(each.id > announced[-1].id and not each.is_by_bot for each in self.comments)
        return bool(self.closes_at and self.closes_at <= self.now)  # until then the list may lag

    def _announcements(self) -> list[EventComment]:
        ours = self.thread.ours_among(self.comments)
        return sorted(
            (posts[0] for key, posts in ours.items() if key.startswith(f"{ANNOUNCED} ")),
            key=lambda each: each.id,
        )

    def _call_off(self, why: str, state: ClosingState | None) -> None:
        if self.state == "announced":
            for comment in self._announcements()[-1:]:
                self.thread.edit(comment.id, marked(withdrawn_announcement(why), f"kept {comment.id}"))
        if self.state != state:
            self._note(state)

    def _say(self, key: str, text: str) -> None:
        if key not in self.thread.ours_among(self.comments):
            self.post(marked(text, key))

    def _note(self, state: ClosingState | None, closes_at: datetime | None = None) -> None:
        self.save(state, closes_at or self.closes_at)


def _stands(standing: CommentContext) -> bool:
    """The verdict is on the issue as it is, and nobody has stopped the bot or asked it to look again."""
    is_current = standing.verdict is not None and standing.verdict.text_state == "current"
    return is_current and not (
        standing.is_running or standing.command_state.muted or standing.command_state.retracted
    )
