"""All that the Action remembers of an issue. It is kept, compressed, in the verdict comment.

Comments outlast releases, so a new field needs a default, and no field may be renamed.

Checks Markdown that was written from a result of `run`, whose every field may be a stranger's.

The comment sets a script's output as code, but takes other fields for the runner's own words. So the
finished text is parsed, and refused if anything outside code could notify someone, lead away or hide.
"""

import base64
import hashlib
import logging
import lzma
import re
from datetime import datetime
from typing import Any, Literal

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pydantic import BaseModel, JsonValue

from bot.github.thread import MOST_CHARACTERS, VERDICT, marked
from bot.policy.text import bare_findings, bare_report
from bot.reading.report import Report
from bot.writing.comment_context import ClosingState, LatestJob, TextState, Verdict
from workers.environments.packages import HOMES
from workers.schema.follow_up import FollowUpRequest, FollowUpResult
from workers.schema.sweep import CommitBoundary
from workers.schema.triage import Findings, Job, ReportedFailure

log = logging.getLogger(__name__)

# Directly before the closing marker, as the comment may quote a script that holds a copy.
PACKED = re.compile(
    r"<!-- compile-triage-record: ([A-Za-z0-9+/=]+) -->\s+<!-- compile-triage: verdict -->\s*\Z"
)
MOST_BYTES = 16 * 2**20  # unpacked


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class RecordedCommand(BaseModel):
    """A command that was allowed. Its script isn't kept here, but read from its comment."""

    comment_id: int
    digest: str
    author: str
    by_maintainer: bool
    written_at: datetime
    command: dict[str, JsonValue]
    has_text: bool = False


class RecordedJob(BaseModel):
    """The latest job."""

    state: Literal["waiting", "queued", "done", "failed", "cancelled"]
    key: str  # of what it runs
    ticket: str = ""  # of the workflow run that has it
    objection: str | None = None
    has_script: bool = False
    has_version: bool = False

    def as_told(self, approval_label: str) -> LatestJob:
        label = approval_label if self.state == "waiting" else None
        return LatestJob(self.state, 1, self.objection, self.has_script, self.has_version, label)


class RecordedVerdict(BaseModel):
    key: str  # its job's
    report: Report
    job: Job | None
    findings: Findings
    followed: FollowUpResult = FollowUpResult()
    heard: int = 0  # how many commands have had their follow-ups
    given_up: FollowUpRequest = FollowUpRequest()
    moved_to_cpu: bool = False
    is_approved: bool = False
    text_state: TextState = "current"
    is_abridged: bool = False
    author_digests: dict[str, str] = {}  # of the issue and its author's comments, at the verdict
    last_comment_id: int = 0
    text_digest: str = ""  # of the issue and its comments up to that one, when they were last compared

    @property
    def shown(self) -> Verdict:
        return Verdict(self.report, self.findings, self.moved_to_cpu, self.text_state, self.is_abridged)

    @property
    def is_whole(self) -> bool:
        """Whether enough is kept to follow it up or recheck it."""
        return self.text_state != "removed" and not self.is_abridged

    @property
    def findings_key(self) -> str:
        return digest_of(self.findings.model_dump_json(exclude_defaults=True))

    def bare(self, **changes: Any) -> "RecordedVerdict":
        """Return it without anything that came from the issue's text."""
        kept = {"report": bare_report(self.report), "findings": bare_findings(self.findings)}
        dropped = {"job": None, "followed": FollowUpResult(), "given_up": FollowUpRequest()}
        return self.model_copy(update=kept | dropped | changes)


class FiledFor(BaseModel):
    """The watched tests whose regression the issue stands for."""

    failures: dict[str, ReportedFailure]  # by test
    commit: CommitBoundary | None = None


class IssueRecord(BaseModel):
    format: Literal[1] = 1
    commands: list[RecordedCommand] = []  # in the order heard
    job: RecordedJob | None = None
    verdict: RecordedVerdict | None = None
    approved: str | None = None  # the digest of the scripts that a maintainer last allowed to run
    labels: dict[str, Literal["ours", "refused"]] = {}  # by name in lower case
    closing: ClosingState | None = None
    closes_at: datetime | None = None
    announcement_id: int | None = None
    filed_for: FiledFor | None = None


def with_record(text: str, record: IssueRecord, spare: int = 0) -> str:
    """Return the body of the verdict comment. Raises OverflowError unless `spare` characters stay free."""
    stored = record.model_dump_json(exclude_defaults=True).encode()
    if len(stored) > MOST_BYTES:
        raise OverflowError
    packed = base64.b64encode(lzma.compress(stored)).decode()
    whole = f"{text.rstrip()}\n\n<!-- compile-triage-record: {packed} -->"
    if len(whole) + len(marked("", VERDICT)) + spare > MOST_CHARACTERS:
        raise OverflowError
    return marked(whole, VERDICT)


def record_in(body: str) -> IssueRecord | None:
    """Return the record of a comment that the workflow's own account wrote, unless it is damaged."""
    match = PACKED.search(body)
    try:
        stored = lzma.LZMADecompressor().decompress(base64.b64decode(match[1] if match else ""), MOST_BYTES)
        return IssueRecord.model_validate_json(stored)
    except (ValueError, lzma.LZMAError) as error:
        log.warning(
            "The comment's record can't be read (%s), so the bot starts afresh.", type(error).__name__
        )
        return None


MARKDOWN = MarkdownIt("commonmark").enable("table")
DEEPEST = 10  # the parser drops what is nested much deeper, and GitHub doesn't
FOLDS = re.compile(r"</?details( open)?>|</?summary>")
# What GitHub turns into a mention, a reference to an issue, or a link.
ACTIVE = re.compile(r"@|#\d|\bGH-\d|://|\bwww\.", re.IGNORECASE)
GITHUB_PAGE = re.compile(
    r"https://github\.com/(?P<repository>[\w.-]+/[\w.-]+)/"
    r"(commit/[0-9a-f]+|pull/\d+|compare/\w[\w.+-]*|issues/new\?template=[\w.-]+)",
    re.ASCII,
)


class UnsafeTextError(Exception):
    """The message names the kind of thing that was found, and never quotes it."""


def vet(markdown: str, repository: str) -> None:
    """Raises UnsafeTextError. A link may lead into this repository, torch's or a library's."""
    linkable = {name.lower() for name in (repository, *HOMES.values())}
    for block in MARKDOWN.parse(markdown):
        for token in (block, *(block.children or [])):
            _vet_token(token, linkable)


def _vet_token(token: Token, linkable: set[str]) -> None:
    if token.level > DEEPEST:
        raise UnsafeTextError("deeply nested text")
    if token.type == "image":
        raise UnsafeTextError("an image")
    if token.type == "link_open":
        page = GITHUB_PAGE.fullmatch(str(token.attrGet("href")))
        if not (page and page["repository"].lower() in linkable):
            raise UnsafeTextError("a link that leads elsewhere")
    is_html = token.type in ("html_block", "html_inline")
    if is_html and re.search("[<&]", FOLDS.sub("", token.content)):
        raise UnsafeTextError("HTML")
    if (is_html or token.type == "text") and ACTIVE.search(token.content):
        raise UnsafeTextError("a mention, a reference or an address")
