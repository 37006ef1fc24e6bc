"""Closes a fixed issue if the repository opts in, and reopens it if the bug comes back.

The bot first announces that it will close the issue, waits some days, and gives up for good if anyone
objects. Who closed, reopened or objected is read from GitHub, because our own record may have missed an event
or come from a backup. The record only holds the deadline, and objections that left no trace on GitHub.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property

from packaging.version import Version

from bot.github.events import EventComment, EventIssue
from bot.github.thread import HistoryEntry, IssueThread, key_of, marked
from bot.policy.text import ISSUE, digests_of, issue_digest
from bot.writing.app_comment import announcement, closing_comment, withdrawn_announcement
from bot.writing.comment_context import ClosingState, CommentContext, Verdict
from bot.writing.history import releases_tried
from bot.writing.transitions import is_back, newest_passing
from workers.schema.triage import Findings

# How the keys of our comments begin. A withdrawn announcement is OBJECTED or CALLED_OFF.
ANNOUNCED, CLOSED, OBJECTED, CALLED_OFF = "closing", "closed", "objected", "kept"


@dataclass(frozen=True)
class ClosingPost:
    """One of our comments about closing. Its marker's key is `KIND ROUND DETAILS` or `KIND NUMBER`."""

    comment: EventComment
    kind: str
    round: int  # how often we had closed the issue before
    details: Sequence[str]  # the digest of the issue's text, or the package and release that passed


def is_announcement(comment: EventComment) -> bool:
    return comment.is_by_bot and (key_of(comment) or "").startswith(f"{ANNOUNCED} ")


@dataclass
class Closing:
    """The state machine that closes or reopens one issue. Each step is safe to repeat."""

    state: ClosingState | None
    closes_at: datetime | None
    now: datetime
    thread: IssueThread
    comments: Sequence[EventComment]
    post: Callable[[str], int]
    save: Callable[[ClosingState | None, datetime | None], None]  # stores a new `state` and `closes_at`
    announcement_id: int | None = None  # the comment that `closes_at` is for; it is set before `save`
    verdict_digests: Mapping[str, str] | None = None  # the digests of the author's text at the verdict

    def advance(self, context: CommentContext, issue: EventIssue, days: int | None) -> None:
        """Take the next step, if one is due. `days` is the wait before closing, or None if closing is off."""
        if issue.state == "open":
            self._advance_open(context, issue, days)
        elif self.thread.is_ours(issue.closed_by):
            self._reopen_if_relapsed(context)
        elif self.state is not None:
            self._set_state("kept")

    def _reopen_if_relapsed(self, context: CommentContext) -> None:
        verdict = None if context.command_state.muted else context.verdict
        if verdict and self._fails_since_closure(verdict.findings) and self._was_last_closed_by_us():
            self.thread.reopen()
            self._set_state(None)
        else:
            self._set_state("closed")

    def _advance_open(self, context: CommentContext, issue: EventIssue, days: int | None) -> None:
        verdict = context.verdict
        release = self._fixed_release(context, issue) if days and self.state != "kept" else None
        if not (release or self._posts(ANNOUNCED) or self.state not in (None, "kept")):
            return
        if self._state_changes and self._state_changes[-1].event == "closed":
            return  # the timeline lags, so it doesn't say yet who reopened the issue
        if objection := self._objection(issue):
            self._call_off(objection, OBJECTED)
            self._set_state("kept")
        elif verdict and release and days:
            self._announce_or_close(verdict.findings, release, issue, days)
        else:
            is_relapse = verdict and _has_relapsed(verdict.findings)
            changed = "the verdict or the repository's configuration has changed"
            self._call_off("the bug is back" if is_relapse else changed, CALLED_OFF)
            self._set_state(None)

    def _announce_or_close(self, findings: Findings, release: str, issue: EventIssue, days: int) -> None:
        announced = self._post_in_this_round(ANNOUNCED)
        if announced is None:
            if not self._awaits_listing():
                key = f"{ANNOUNCED} {self._round} {issue_digest(issue.title, issue.body)}"
                self._start_countdown(self.post(marked(announcement(findings, release, days), key)), days)
        elif not self._is_timed(announced):
            self._start_countdown(announced.comment.id, days)
        elif self.closes_at and self.closes_at <= self.now:
            self._set_state("closing")
            if self._post_in_this_round(CLOSED) is None:
                key = f"{CLOSED} {self._round} {findings.package} {Version(release).public}"
                self.post(marked(closing_comment(findings, release), key))
            self.thread.close()
            self._set_state("closed")

    def _fixed_release(self, context: CommentContext, issue: EventIssue) -> str | None:
        """Return the newest release that passes, or None if the verdict doesn't justify closing the issue."""
        verdict, commands = context.verdict, context.command_state
        if verdict is None or context.is_running or commands.muted or commands.retracted:
            return None
        if verdict.text_state != "current" or self._was_edited_since_verdict(issue):
            return None
        return None if _lacked_the_gpu(verdict) else newest_passing(verdict.findings)

    def _was_edited_since_verdict(self, issue: EventIssue) -> bool:
        own = digests_of(comment for comment in self.comments if comment.author == issue.author)
        current = own | {ISSUE: issue_digest(issue.title, issue.body)}
        return any(current.get(key, digest) != digest for key, digest in (self.verdict_digests or {}).items())

    def _objection(self, issue: EventIssue) -> str | None:
        """Return how a person has objected to closing the issue, or None if nobody has."""
        if any(
            each.event == "reopened" and not self.thread.is_ours(each.actor) for each in self._state_changes
        ):
            return "someone has reopened it"
        announcements = self._posts(ANNOUNCED, OBJECTED, CALLED_OFF)
        if announcements and any(_is_reply_to(each, announcements[0].comment) for each in self.comments):
            return "someone has answered"
        announced = self._post_in_this_round(ANNOUNCED)
        if announced and announced.details and announced.details[0] != issue_digest(issue.title, issue.body):
            return "the issue has been edited"
        if self.state == "kept" or self._posts(OBJECTED) or self._was_announcement_deleted():
            return "someone has objected"
        return None

    def _was_announcement_deleted(self) -> bool:
        if self.state not in ("announced", "closing") or self._post_in_this_round(ANNOUNCED):
            return False
        if self.announcement_id:
            return self.thread.comment(self.announcement_id) is None
        is_due = self.closes_at is not None and self.closes_at <= self.now  # until then the list may lag
        return is_due and not self._posts(ANNOUNCED, CALLED_OFF)

    def _awaits_listing(self) -> bool:
        """Return whether we have posted an announcement that GitHub doesn't list yet."""
        listed = {post.comment.id for post in self._posts(ANNOUNCED, CALLED_OFF)}
        if self.announcement_id:
            return self.state == "announced" and self.announcement_id not in listed
        return self.state == "announced" and not listed

    def _is_timed(self, announced: ClosingPost) -> bool:
        """Return whether `closes_at` was set for this announcement, and not restored from an older one."""
        return self.state in ("announced", "closing") and self.announcement_id in (None, announced.comment.id)

    def _fails_since_closure(self, findings: Findings) -> bool:
        """Return whether the bug has come back since we closed the issue.

        Failures are compared with the release named in our closing comment, because a verdict restored from a
        backup may hold a relapse that was fixed before we closed, or may lack the fix itself.
        """
        closures = self._posts(CLOSED)
        details = closures[-1].details if closures else ()
        others_fail = any(not each.passes and each.package != findings.package for each in findings.turns)
        if others_fail or len(details) != 2 or details[0] != findings.package:
            return _has_relapsed(findings)
        failing = [entry.version for entry in releases_tried(findings, findings) if entry.fails]
        failing += [each.version for each in findings.turns if not each.passes]
        is_unfixed = _has_relapsed(findings) or not findings.next_good
        return is_unfixed and any(Version(version) >= Version(details[1]) for version in failing)

    def _was_last_closed_by_us(self) -> bool:
        return bool(self._state_changes) and self.thread.is_ours(self._state_changes[-1].actor)

    def _call_off(self, why: str, kind: str) -> None:
        """Edit the current announcement to say why the issue stays open, and delete any "closed" comment."""
        if premature := self._post_in_this_round(CLOSED):  # we posted the comment, but closing then failed
            self.thread.delete(premature.comment.id)
        if announced := self._post_in_this_round(ANNOUNCED):
            comment_id = announced.comment.id
            self.thread.edit(comment_id, marked(withdrawn_announcement(why), f"{kind} {comment_id}"))

    def _start_countdown(self, comment_id: int, days: int) -> None:
        self.announcement_id = comment_id
        self.save("announced", self.now + timedelta(days=days))

    def _set_state(self, state: ClosingState | None) -> None:
        """Save the new state, unless the issue is `kept`: an objection is permanent."""
        if self.state not in (state, "kept"):
            self.save(state, self.closes_at)

    def _post_in_this_round(self, kind: str) -> ClosingPost | None:
        return next((post for post in self._posts(kind) if post.round == self._round), None)

    def _posts(self, *kinds: str) -> list[ClosingPost]:
        """Return our comments of these kinds, oldest first."""
        posts = []
        for key, comments in self.thread.ours_among(self.comments).items():
            kind, *words = key.split(" ")
            if kind in kinds:
                details = words[1:]
                posts.append(ClosingPost(comments[0], kind, int(words[0]) if details else 0, details))
        return sorted(posts, key=lambda post: post.comment.id)

    @cached_property
    def _state_changes(self) -> list[HistoryEntry]:
        return [entry for entry in self.thread.history if entry.event in ("closed", "reopened")]

    @cached_property
    def _round(self) -> int:
        """How many times the bot has closed this issue so far."""
        return sum(each.event == "closed" and self.thread.is_ours(each.actor) for each in self._state_changes)


def _has_relapsed(findings: Findings) -> bool:
    return findings.fails_again or is_back(findings)


def _is_reply_to(comment: EventComment, announced: EventComment) -> bool:
    """Return whether a person wrote or edited this comment after the announcement."""
    if comment.is_by_bot:
        return False
    is_edited = comment.updated_at and announced.created_at and comment.updated_at > announced.created_at
    return comment.id > announced.id or bool(is_edited)


def _lacked_the_gpu(verdict: Verdict) -> bool:
    """Return whether we ran on a CPU a script that may need a GPU to fail, so that a pass proves nothing."""
    findings = verdict.findings
    if verdict.moved_to_cpu or findings.moved_to_cpu:
        return True
    runs = (trial.observation.eager for trial in findings.trials if trial.device == "cpu")
    chose_its_device = any(run and "gpu" in run.asked for run in runs)
    return chose_its_device and verdict.report.environment.has_gpu is not False
