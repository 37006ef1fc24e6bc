"""Tells whether our comments quote removed text, on an issue of which only digests are left."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from pydantic import BaseModel

from bot.commands.command import Command
from bot.commands.parser import parse_comment
from bot.commands.state import AcceptedCommand
from bot.github.events import EventComment, EventIssue
from bot.policy.commands import MISTAKE, commands_by_digest, mistake_key
from bot.policy.text import ISSUE, current_text, digests_of, issue_digest, read_thread

# Enough to notice that a line is gone, and too short to confirm a guess at a long password.
LINE_DIGEST_CHARACTERS = 8


class Quotes(BaseModel, frozen=True):
    """What the verdict comment may quote."""

    is_removed: bool = False  # some of it is known to be gone
    lines: frozenset[str] = frozenset()  # the digests of the lines that its jobs took from the issue
    texts: frozenset[tuple[str, str]] = frozenset()  # the digests of the issue and its comments, as last read
    command_comments: frozenset[int] = frozenset()  # the comments whose commands were accepted

    def merged(self, other: "Quotes") -> "Quotes":
        return Quotes(
            is_removed=self.is_removed or other.is_removed,
            lines=self.lines | other.lines,
            texts=self.texts | other.texts,
            command_comments=self.command_comments | other.command_comments,
        )

    def lost_text(self, shown: EventIssue, comments: Sequence[EventComment]) -> bool:
        if self.is_removed:
            return True
        digests = digests_of(comments) | {ISSUE: issue_digest(shown.title, shown.body)}
        if not self.lines or self.texts <= digests.items():
            return False
        text, by_people = (shown.title, shown.body or ""), [each for each in comments if not each.is_by_bot]
        commands = [
            AcceptedCommand(command, str(comment.author), by_maintainer=True)
            for comment in by_people
            if comment.id in self.command_comments
            for command in parse_comment(comment.body or "")
            if isinstance(command, Command)
        ]
        report = read_thread(text, shown.author, shown.created_at, by_people)
        current = current_text(text, shown.author, by_people, report, commands)
        return not self.lines <= line_digests(current.lines)


def line_digests(lines: Iterable[str]) -> frozenset[str]:
    return frozenset(
        hashlib.sha256(line.encode()).hexdigest()[:LINE_DIGEST_CHARACTERS] for line in lines if line
    )


def mistake_replies(ours: Mapping[str, list[EventComment]]) -> dict[str, EventComment]:
    """Return our replies to typos, which quote them, by key."""
    return {key: replies[0] for key, replies in ours.items() if key.startswith(f"{MISTAKE} ")}


def is_reply_stale(key: str, reply: EventComment, comments: Sequence[EventComment]) -> bool:
    """Return whether the comment with the typo has been deleted or edited since we read it."""
    answered = next((each for each in comments if key.startswith(mistake_key(each.id, ""))), None)
    if answered is None:
        return True
    if answered.updated_at and reply.created_at and answered.updated_at > reply.created_at:
        return True
    return key not in {mistake_key(answered.id, digest) for digest in commands_by_digest(answered.body or "")}
