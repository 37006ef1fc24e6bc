"""Tracks an issue's text, so that the bot stops quoting whatever its author removes, such as a password.

It reads an issue with its comments, detects that quoted text has changed or gone, and strips a verdict down
to the fields that quote nothing.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from typing import Any, TypeVar

from pydantic import BaseModel

from bot.commands.command import Command, RunCommand, own_text, text_of_try
from bot.commands.parser import parse_comment
from bot.commands.state import AcceptedCommand, apply_commands
from bot.github.events import EventComment, EventIssue
from bot.policy.commands import MISTAKE, commands_by_digest, mistake_key
from bot.reading.reader import read_issue
from bot.reading.report import Comment, Issue, Report
from bot.writing.comment_context import TextState
from workers.schema.observation import Observation
from workers.schema.reasons import Reason
from workers.schema.triage import (
    Cell,
    Design,
    Diagnosis,
    Findings,
    History,
    Job,
    Measurement,
    ReportedEnvironment,
    Transition,
    Trial,
)

UNQUOTED_FIELDS = {"evidence", "known_failures"}  # the fields of a report that don't quote the issue
LONG_WORD = re.compile(r"\w{8,}")
# How many characters of comments are read: from the author, from any other person, and from all others.
# Reading is slow, and every other issue waits for it.
AUTHORS_SHARE, ONE_OTHERS_SHARE, ALL_OTHERS_SHARE = 200_000, 66_000, 132_000
ISSUE = "issue"  # in a dict of digests by comment id, the key for the issue's title and body
# Enough to notice that a line is gone, and too short to confirm a guess at a long password.
LINE_DIGEST_CHARACTERS = 8

M = TypeVar("M", bound=BaseModel)

AllowList = Mapping[type[BaseModel], str]  # the names of each model's fields, with spaces between
CELL = "python device packages companions"
HISTORY = "package releases unlisted cells last_good first_bad fixed_in next_good nightlies fails_again"
MEASUREMENT = "kind release amounts against other_amounts is_at_least counts"
# The fields of a verdict that quote nothing from the issue. `bare_findings` drops every other field.
KEPT: AllowList = {
    Findings: f"""{HISTORY} format status kind others known layer place baseline failure_rate form
        passes_as_written moved_to_cpu models turns earlier_nights trials measurement design""",
    Measurement: MEASUREMENT,
    Design: "kind",
    History: HISTORY,
    Cell: CELL,
    Diagnosis: "name title cause",
    Transition: "package version passes after sharp",
    Trial: f"{CELL} form outcome seconds seed fresh observation",
    Observation: "",
}


def issue_digest(title: str, body: str | None) -> str:
    return _digest(f"{title}\n{body or ''}")


def digests_of(comments: Iterable[EventComment]) -> dict[str, str]:
    """Return the digests of people's comments, by id."""
    return {str(comment.id): _digest(comment.unmasked or "") for comment in comments if not comment.is_by_bot}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(frozen=True)
class CurrentText:
    """All the text of an issue that the bot may still quote."""

    report: Report  # the report that a new job would get
    texts: Sequence[str]  # the issue, its author's comments, and the scripts of commands
    other_reports: Sequence[Report]

    def state_of(self, report: Report, job: Job | None) -> TextState:
        """Return whether the text behind an earlier report and job is current, changed or partly removed.

        Whole lines are compared, not words, because a password may be made of common words.
        """
        if any(line not in self._all_text for line in quoted_lines(report, job) - self.lines):
            return "removed"
        return "current" if _what_runs(report) == _what_runs(self.report) else "changed"

    def lacks_a_word_of(self, report: Report) -> bool:
        """Return whether the report's script has a long word that is no longer in the issue.

        Use it when no edit is known. Another release of compile-triage may extract different lines from the
        same text, but it never invents a name.
        """
        added_by_us = LONG_WORD.findall(" ".join(report.repairs))
        words = set(LONG_WORD.findall(report.snippet or "")).difference(added_by_us)
        return any(word not in self._all_text for word in words)

    @cached_property
    def lines(self) -> set[str]:
        return {line.strip() for line in self._all_text.splitlines()}

    @cached_property
    def _all_text(self) -> str:
        reports = [self.report, *self.other_reports]
        return "\n".join([*self.texts, *(line for report in reports for line in _strings_of_report(report))])


def quoted_lines(report: Report, job: Job | None) -> set[str]:
    """Return the lines of the report and the job that came from what people wrote."""
    quoted = [
        *_strings_of_report(report),
        *(text_of_try(attempt) or "" for attempt in (job.attempts if job else [])),
    ]
    return {line.strip() for text in quoted for line in text.splitlines()}


def _what_runs(report: Report) -> tuple[object, ...]:
    return report.snippet, report.test, report.variables, report.failure, report.environment


def _strings_of_report(report: Report) -> Iterator[str]:
    return _strings(report.model_dump(mode="json", exclude=UNQUOTED_FIELDS, exclude_defaults=True))


def _strings(value: object, *, with_keys: bool = False) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            if with_keys:
                yield key
            # The names of variables and packages are the author's text too.
            yield from _strings(item, with_keys=key in ("variables", "packages"))


def read_thread(
    text: tuple[str, str],
    author: str | None,
    opened_at: datetime | None,
    comments: Sequence[EventComment],
    *,
    is_private: bool = False,
) -> Report:
    """Parse an issue's title and body (`text`) and its comments into a report, within the size limits."""
    title, body = text
    fitting = [Comment(body=each.body or "", author=each.author) for each in _within_shares(comments, author)]
    issue = Issue(
        title=title, body=body, author=author, comments=fitting, created_at=opened_at, is_private=is_private
    )
    return read_issue(issue)


def _within_shares(comments: Sequence[EventComment], author: str | None) -> Iterator[EventComment]:
    """Yield the comments that fit in the size limits. Each person has one, so nobody crowds others out."""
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
    """Collect the text that the bot may still quote: the author's own, and the commands' scripts."""
    commands = [accepted.command for accepted in accepted_commands]
    # Other people's comments don't count: if the author removed a password, a quote of it must not keep it.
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


class Quotes(BaseModel, frozen=True):
    """Digests of the text that a verdict comment may quote. They can be kept after the text is erased."""

    is_removed: bool = False  # some quoted text is already known to be removed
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
        """Return whether a line that the verdict comment may quote has been removed from the issue."""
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
    """Return our replies to mistyped commands, by key. These replies quote the typo."""
    return {key: replies[0] for key, replies in ours.items() if key.startswith(f"{MISTAKE} ")}


def is_reply_stale(key: str, reply: EventComment, comments: Sequence[EventComment]) -> bool:
    """Return whether the comment with the typo has been deleted or edited since we read it."""
    answered = next((each for each in comments if key.startswith(mistake_key(each.id, ""))), None)
    if answered is None:
        return True
    if answered.updated_at and reply.created_at and answered.updated_at > reply.created_at:
        return True
    return key not in {mistake_key(answered.id, digest) for digest in commands_by_digest(answered.body or "")}


def keep_allowed(model: M, allowed: AllowList) -> M:
    """Return a copy with only the allowed fields, at every depth. The others get their default, or None."""
    names, blank = _allowed_and_blank_fields(type(model), allowed.get(type(model), ""))
    kept: dict[str, Any] = {
        name: _keep_allowed_in(value, allowed) for name, value in vars(model).items() if name in names
    }
    return model.model_construct(**blank | kept)


@cache
def _allowed_and_blank_fields(model: type[BaseModel], allowed: str) -> tuple[frozenset[str], dict[str, None]]:
    required = [name for name, field in model.model_fields.items() if field.is_required()]
    return frozenset(allowed.split()), dict.fromkeys(required)


def _keep_allowed_in(value: object, allowed: AllowList) -> object:
    if value is None or isinstance(value, str | int):  # a fast path, as the BaseModel check is slow
        return value
    if isinstance(value, BaseModel):
        return keep_allowed(value, allowed)
    if isinstance(value, list | tuple):
        return type(value)(_keep_allowed_in(item, allowed) for item in value)
    if isinstance(value, dict):
        return {key: _keep_allowed_in(item, allowed) for key, item in value.items()}
    return value


def bare_findings(findings: Findings) -> Findings:
    """Return the findings without anything that quotes the issue, leaving the verdict and the releases.

    Trials with an override are dropped whole, because an override may name the script's functions.
    """
    trials = [trial for trial in findings.trials if not trial.override]
    kept = keep_allowed(findings.model_copy(update={"trials": trials}), KEPT)
    # Keep a placeholder for the op's name, or the verdict would read as an ordinary error in eager.
    custom_op = findings.custom_op and "(removed)"
    return kept.model_copy(update={"why": findings.why and Reason("text-removed"), "custom_op": custom_op})


def bare_report(report: Report) -> Report:
    """Return a report that keeps only the torch release and whether the issue is about torch.compile."""
    release = report.environment.torch and report.environment.torch.partition("+")[0]
    return Report(is_compile=report.is_compile, environment=ReportedEnvironment(torch=release))
