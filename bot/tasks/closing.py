"""Closing a fixed issue, where its repository asks for that, and reopening it if the bug comes back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sqlalchemy import select

from bot.github.events import EventComment, EventIssue
from bot.github.thread import IssueThread, marked
from bot.store.columns import DAY_SECONDS, after, now
from bot.store.issues import request_publishing
from bot.store.tables import ClosingState, IssueRow, RepositoryRow, SummaryRow
from bot.store.work import BATCH, update_if
from bot.tasks.context import Context
from bot.tasks.dispatch import PUBLISH, TaskCall
from bot.writing.closing import announcement, closing_comment, withdrawn_announcement
from bot.writing.comment_context import CommentContext
from bot.writing.releases import newest_passing
from bot.writing.transitions import is_back
from workers.schema.triage import Findings

ANNOUNCED, CLOSED = "closing", "closed"  # how the keys of our two comments begin


def find_closable(context: Context) -> None:
    """The chore. Publishing does the rest, with the issue and the configuration as they are by then."""
    asks_for_it = RepositoryRow.config["close_fixed_after_days"].as_integer().is_not(None)
    is_new = IssueRow.closing.is_(None) & SummaryRow.passes_on_newest & asks_for_it
    is_due = (IssueRow.closing == "announced") & (IssueRow.closes_at <= now())
    query = select(IssueRow.id).join(RepositoryRow).join(SummaryRow, SummaryRow.issue_id == IssueRow.id)
    query = query.where(IssueRow.is_open, IssueRow.state == "published", ~IssueRow.muted, is_new | is_due)
    with context.database.begin() as session:
        issue_ids = session.scalars(query.order_by(IssueRow.requests).limit(BATCH)).all()
        for issue_id in issue_ids:
            request_publishing(session, issue_id)
    for issue_id in issue_ids:
        context.send(TaskCall(PUBLISH, issue_id))


@dataclass
class Closing:
    """One step for one issue, which its publisher holds. Each step is safe to repeat."""

    context: Context
    issue: IssueRow
    thread: IssueThread
    comments: Sequence[EventComment]
    post: Callable[[str], int]

    def advance(self, standing: CommentContext, shown: EventIssue, days: int | None) -> None:
        verdict, state, is_open = standing.verdict, self.issue.closing, shown.state == "open"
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
        if self.issue.closing is None:
            self._say(f"{ANNOUNCED} {fixes}", announcement(findings, release, days))
            self._note("announced", closes_at=after(days * DAY_SECONDS))
        elif self.issue.closes_at and self.issue.closes_at <= now():
            self._note("closing")
            self._say(f"{CLOSED} {fixes}", closing_comment(findings, release))
            self.thread.close()
            self._note("closed")

    def _has_objection(self) -> bool:
        """Any person's comment since the announcement is one, and so is deleting that."""
        if announced := self._announcements():
            return any(each.id > announced[-1].id and not each.is_by_bot for each in self.comments)
        return bool(self.issue.closes_at and self.issue.closes_at <= now())  # until then the list may lag

    def _announcements(self) -> list[EventComment]:
        ours = self.thread.ours_among(self.comments)
        return sorted(
            (posts[0] for key, posts in ours.items() if key.startswith(f"{ANNOUNCED} ")),
            key=lambda each: each.id,
        )

    def _call_off(self, why: str, state: ClosingState | None) -> None:
        if self.issue.closing == "announced":
            for comment in self._announcements()[-1:]:
                self.thread.edit(comment.id, marked(withdrawn_announcement(why), f"kept {comment.id}"))
        if self.issue.closing != state:
            self._note(state)

    def _say(self, key: str, text: str) -> None:
        if key not in self.thread.ours_among(self.comments):
            self.post(marked(text, key))

    def _note(self, state: ClosingState | None, **more: object) -> None:
        with self.context.database.begin() as session:
            update_if(session, IssueRow, self.issue.id, closing=state, **more)


def _stands(standing: CommentContext) -> bool:
    """The verdict is on the issue as it is, and nobody has stopped the bot or asked it to look again."""
    is_current = standing.verdict is not None and standing.verdict.text_state == "current"
    return is_current and not (
        standing.is_running or standing.command_state.muted or standing.command_state.retracted
    )
