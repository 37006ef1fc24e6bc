"""Reads and writes the comments, labels and state of one GitHub issue."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from urllib.parse import quote

from github.Issue import Issue
from pydantic import BaseModel

from bot.github.api import pages, unless_missing
from bot.github.events import Account, EventComment, EventIssue, Label, Post
from bot.writing.markdown import shortened

VERDICT = "verdict"  # the key of the verdict comment
MOST_CHARACTERS = 65_536  # GitHub refuses a longer body
# Each of our comments ends in a hidden marker, whose key says which comment it is.
# Match only at the very end, because a quoted script could contain a forged marker.
MARKER = re.compile(r"<!-- compile-triage: ([\w .-]{1,200}) -->\s*\Z")


class HistoryEntry(BaseModel):
    """An event in an issue's timeline, such as `closed` or `labeled`."""

    event: str
    actor: Account | None = None
    label: Label | None = None


def marked(text: str, key: str) -> str:
    """Return a comment's body: the text, cut to GitHub's limit, and then a hidden marker that holds `key`."""
    marker = f"\n\n<!-- compile-triage: {key} -->"
    return shortened(text.rstrip(), MOST_CHARACTERS - len(marker)) + marker


def key_of(post: Post) -> str | None:
    """Return the key in the hidden marker at the end of an issue or comment, or None."""
    match = MARKER.search((post.unmasked or "")[-300:])
    return match[1] if match else None


class IssueThread:
    """A client for one issue. It calls `before_write` before each write, which may raise to prevent it."""

    def __init__(self, issue: Issue, our_login: Callable[[], str], before_write: Callable[[], None]) -> None:
        self._issue = issue
        self._our_login = our_login
        self._before_write = before_write

    def look(self) -> EventIssue:
        """Fetch the issue. PyGithub follows redirects, so a transferred issue is found in its new place."""
        return EventIssue.model_validate(self._issue.requester.requestJsonAndCheck("GET", self._issue.url)[1])

    def comments(self) -> Iterator[EventComment]:
        return map(EventComment.model_validate, pages(self._issue.requester, f"{self._issue.url}/comments"))

    def comment(self, comment_id: int) -> EventComment | None:
        """Fetch one comment, or return None if it was deleted. Absence from `comments()` may only be lag."""
        with unless_missing():
            url = self._issue.get_comment(comment_id).url
            return EventComment.model_validate(self._issue.requester.requestJsonAndCheck("GET", url)[1])
        return None

    def ours_among(self, comments: Iterable[EventComment]) -> dict[str, list[EventComment]]:
        """Group the bot's own comments by their marker's key. Markers in other people's are ignored."""
        ours: dict[str, list[EventComment]] = {}
        for comment in comments:
            if (key := key_of(comment)) and comment.author == self._our_login():
                ours.setdefault(key, []).append(comment)
        return ours

    def is_ours(self, account: Account | None) -> bool:
        return account is not None and account.login == self._our_login()

    def close(self) -> None:
        self._before_write()
        self._issue.edit(state="closed", state_reason="completed")

    def reopen(self) -> None:
        self._before_write()
        self._issue.edit(state="open", state_reason="reopened")

    @cached_property
    def history(self) -> list[HistoryEntry]:
        """The issue's timeline, oldest first: who closed, reopened or labelled it. It is fetched once."""
        events = pages(self._issue.requester, f"{self._issue.url}/events")
        return [HistoryEntry.model_validate(event) for event in events]

    def labels_that_people_removed(self) -> set[str]:
        with unless_missing():
            removals = (entry for entry in self.history if entry.event == "unlabeled")
            return {
                removal.label.name
                for removal in removals
                if removal.label and not (removal.actor and removal.actor.is_bot)
            }
        return set()

    def labels_that_we_added(self) -> set[str]:
        """Return, in lower case, the labels whose latest change was that the bot added them."""
        changes = (entry for entry in self.history if entry.event in ("labeled", "unlabeled"))
        last = {change.label.name.lower(): change for change in changes if change.label}
        return {
            key for key, change in last.items() if change.event == "labeled" and self.is_ours(change.actor)
        }

    def post(self, body: str) -> int:
        self._before_write()
        return self._issue.create_comment(body).id

    def edit(self, comment_id: int, body: str) -> bool:
        """Replace a comment's body. Return False if the comment has been deleted."""
        self._before_write()
        with unless_missing():
            self._issue.get_comment(comment_id).edit(body)
            return True
        return False

    def delete(self, comment_id: int) -> None:
        self._before_write()
        with unless_missing():
            self._issue.get_comment(comment_id).delete()

    def react(self, comment_id: int, reaction: str) -> None:
        """Add a reaction to a comment. This is safe to repeat, because GitHub ignores a duplicate."""
        self._before_write()
        with unless_missing():
            self._issue.get_comment(comment_id).create_reaction(reaction)

    def add_labels(self, names: Sequence[str]) -> None:
        self._before_write()
        # PyGithub's own call sends a bare list, but GitHub's schema only documents an object.
        self._issue.requester.requestJsonAndCheck(
            "POST", f"{self._issue.url}/labels", input={"labels": names}
        )

    def remove_label(self, name: str) -> None:
        self._before_write()
        with unless_missing():
            # PyGithub's own call leaves a slash in the name unescaped.
            self._issue.requester.requestJsonAndCheck(
                "DELETE", f"{self._issue.url}/labels/{quote(name, safe='')}"
            )
