"""Reads an issue with its comments, and tells whether a job's text is still among what they say."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from bot.commands.command import RunCommand, own_text, text_of_try
from bot.commands.state import AcceptedCommand, apply_commands
from bot.github.events import EventComment
from bot.reading.reader import read_issue
from bot.reading.report import Comment, Issue, Report
from bot.writing.comment_context import TextState
from workers.schema.triage import Job

OUR_WORDS = {"evidence", "known_failures"}  # of a report: they come from our own lists
LONG_WORD = re.compile(r"\w{8,}")
# How many characters of comments are read. Reading is slow, and every other issue waits for it.
AUTHORS_SHARE, ONE_OTHERS_SHARE, ALL_OTHERS_SHARE = 200_000, 66_000, 132_000
ISSUE = "issue"  # the key of the title and the body, among the digests of comments


def issue_digest(title: str, body: str | None) -> str:
    return _digest(f"{title}\n{body or ''}")


def digests_of(comments: Iterable[EventComment]) -> dict[str, str]:
    """Return the digests of people's comments, by id."""
    return {str(comment.id): _digest(comment.unmasked or "") for comment in comments if not comment.is_by_bot}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class CurrentText:
    report: Report  # as a job would get it now
    texts: Sequence[str]  # the author's own, and the scripts of commands
    other_reports: Sequence[Report]

    def state_of(self, report: Report, job: Job | None) -> TextState:
        """By lines, as a password may be made of common words."""
        if any(line not in self._all for line in quoted_lines(report, job) - self.lines):
            return "removed"
        return "current" if _what_runs(report) == _what_runs(self.report) else "changed"

    def lacks_a_word_of(self, report: Report) -> bool:
        """For when no edit is known of. Another release's reader may differ, but coins no names."""
        words = set(LONG_WORD.findall(report.snippet or "")) - set(
            LONG_WORD.findall(" ".join(report.repairs))
        )
        return any(word not in self._all for word in words)

    @cached_property
    def lines(self) -> set[str]:
        return {line.strip() for line in self._all.splitlines()}

    @cached_property
    def _all(self) -> str:
        reports = [self.report, *self.other_reports]
        return "\n".join([*self.texts, *(line for report in reports for line in _lines(report))])


def quoted_lines(report: Report, job: Job | None) -> set[str]:
    """Return the lines that a job holds of people's text."""
    quoted = [*_lines(report), *(text_of_try(attempt) or "" for attempt in (job.attempts if job else []))]
    return {line.strip() for text in quoted for line in text.splitlines()}


def _what_runs(report: Report) -> tuple[object, ...]:
    return report.snippet, report.test, report.variables, report.failure, report.environment


def _lines(report: Report) -> Iterator[str]:
    return _strings(report.model_dump(mode="json", exclude=OUR_WORDS, exclude_defaults=True))


def _strings(value: object, *, with_keys: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from [key] if with_keys else []
            yield from _strings(
                item, with_keys=key in ("variables", "packages")
            )  # those keys are the author's


def read_thread(
    text: tuple[str, str],
    author: str | None,
    opened_at: datetime | None,
    comments: Sequence[EventComment],
    *,
    is_private: bool = False,
) -> Report:
    """Read the title and the body, with the comments that fit into their writers' shares."""
    title, body = text
    fitting = [Comment(body=each.body or "", author=each.author) for each in _within_shares(comments, author)]
    issue = Issue(
        title=title, body=body, author=author, comments=fitting, created_at=opened_at, is_private=is_private
    )
    return read_issue(issue)


def _within_shares(comments: Sequence[EventComment], author: str | None) -> Iterator[EventComment]:
    """Each person has a share, so that nobody can crowd out the author, or one stranger all the others."""
    used: Counter[str | None] = Counter()
    used_by_others = 0
    for comment in comments:
        size, is_own = len(comment.unmasked or ""), comment.author == author
        if used[comment.author] + size > (AUTHORS_SHARE if is_own else ONE_OTHERS_SHARE):
            continue
        if not is_own:
            if used_by_others + size > ALL_OTHERS_SHARE:
                continue
            used_by_others += size
        used[comment.author] += size
        yield comment


def current_text(
    text: tuple[str, str],
    author: str | None,
    comments: Sequence[EventComment],
    report: Report,
    accepted_commands: Sequence[AcceptedCommand],
) -> CurrentText:
    commands = [accepted.command for accepted in accepted_commands]
    # Not other people's comments: that someone has quoted a password is no reason to keep it.
    read = {comment.id for comment in _within_shares(comments, author)}
    own = [
        (comment.body if comment.id in read else comment.unmasked) or ""
        for comment in comments
        if comment.author == author
    ]
    return CurrentText(
        report=apply_commands(accepted_commands).report(report),
        texts=[*text, *own, *filter(None, map(own_text, commands))],
        other_reports=[
            report,
            *(command.own for command in commands if isinstance(command, RunCommand) and command.own),
        ],
    )
