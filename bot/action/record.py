"""Builds the Action's verdict comment safely: packs the issue's record into it, and vets its text.

The record is all that the Action remembers about an issue. Comments outlast releases of compile-triage, so a
new field needs a default, and no field may be renamed.

Every field of a result from `run` could be forged by a stranger's script. The comment shows a script's output
as code, but prints other fields as prose. So `vet` parses the finished Markdown, and refuses it if anything
outside code could notify someone, link elsewhere or hide text.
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

# Match only at the comment's very end, because a quoted script could contain a forged record.
PACKED = re.compile(
    r"<!-- compile-triage-record: ([A-Za-z0-9+/=]+) -->\s+<!-- compile-triage: verdict -->\s*\Z"
)
MOST_BYTES = 16 * 2**20  # the largest size of a record before compression

MARKDOWN = MarkdownIt("commonmark").enable("table")
DEEPEST = 10  # limit nesting, because our parser skips very deep text that GitHub still renders
FOLDS = re.compile(r"</?details( open)?>|</?summary>")
# What GitHub turns into a mention, a reference to an issue, or a link.
ACTIVE = re.compile(r"@|#\d|\bGH-\d|://|\bwww\.", re.IGNORECASE)
GITHUB_PAGE = re.compile(
    r"https://github\.com/(?P<repository>[\w.-]+/[\w.-]+)/"
    r"(commit/[0-9a-f]+|pull/\d+|compare/\w[\w.+-]*|issues/new\?template=[\w.-]+)",
    re.ASCII,
)


def digest_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


class RecordedCommand(BaseModel):
    """A command that was allowed. Its script is not stored, but read from its comment when needed."""

    comment_id: int
    digest: str
    author: str
    by_maintainer: bool
    written_at: datetime
    command: dict[str, JsonValue]
    has_text: bool = False


class RecordedJob(BaseModel):
    """The state of an issue's latest job."""

    state: Literal["waiting", "queued", "done", "failed", "cancelled"]
    key: str  # `IssueCase.key` when the job was planned
    ticket: str = ""  # identifies the workflow run that is running the job
    objection: str | None = None
    has_script: bool = False
    has_version: bool = False

    def for_comment(self, approval_label: str) -> LatestJob:
        label = approval_label if self.state == "waiting" else None
        return LatestJob(self.state, 1, self.objection, self.has_script, self.has_version, label)


class RecordedVerdict(BaseModel):
    """An issue's current verdict, with all that is needed to rewrite its comment or recheck it."""

    key: str  # the key of the job that gave this verdict
    report: Report
    job: Job | None
    findings: Findings
    followed: FollowUpResult = FollowUpResult()
    heard: int = 0  # the follow-ups of the issue's first `heard` commands have been answered
    given_up: FollowUpRequest = FollowUpRequest()  # the follow-ups that could not be run
    moved_to_cpu: bool = False
    is_approved: bool = False
    text_state: TextState = "current"
    is_abridged: bool = False
    author_digests: dict[str, str] = {}  # digests of the issue and its author's comments at the verdict
    last_comment_id: int = 0
    text_digest: str = ""  # covers the issue and its comments up to `last_comment_id`, as last checked

    @property
    def shown(self) -> Verdict:
        return Verdict(self.report, self.findings, self.moved_to_cpu, self.text_state, self.is_abridged)

    @property
    def is_whole(self) -> bool:
        """Whether the script and findings are still stored, which a follow-up or a recheck needs."""
        return self.text_state != "removed" and not self.is_abridged

    @property
    def findings_key(self) -> str:
        return digest_of(self.findings.model_dump_json(exclude_defaults=True))

    def bare(self, **changes: Any) -> "RecordedVerdict":
        """Return a copy with `changes`, and without the job, the follow-ups or any of the issue's text."""
        kept = {"report": bare_report(self.report), "findings": bare_findings(self.findings)}
        dropped = {"job": None, "followed": FollowUpResult(), "given_up": FollowUpRequest()}
        return self.model_copy(update=kept | dropped | changes)


class FiledFor(BaseModel):
    """The failing watched tests for which the bot filed this issue."""

    failures: dict[str, ReportedFailure]  # by test
    commit: CommitBoundary | None = None


class IssueRecord(BaseModel):
    """All that the Action remembers about an issue. It is stored, compressed, in the verdict comment."""

    format: Literal[1] = 1
    commands: list[RecordedCommand] = []  # in the order they were recorded
    job: RecordedJob | None = None
    verdict: RecordedVerdict | None = None
    approved: str | None = None  # the digest of the scripts that a maintainer last allowed to run
    labels: dict[str, Literal["ours", "refused"]] = {}  # by lower-case name; "refused": a person removed it
    closing: ClosingState | None = None
    closes_at: datetime | None = None
    announcement_id: int | None = None
    filed_for: FiledFor | None = None


def with_record(text: str, record: IssueRecord, spare: int = 0) -> str:
    """Return a comment body made of `text` and the hidden record.

    Raise OverflowError unless it fits in GitHub's limit with `spare` characters left over.
    """
    stored = record.model_dump_json(exclude_defaults=True).encode()
    if len(stored) > MOST_BYTES:
        raise OverflowError
    packed = base64.b64encode(lzma.compress(stored)).decode()
    whole = f"{text.rstrip()}\n\n<!-- compile-triage-record: {packed} -->"
    if len(whole) + len(marked("", VERDICT)) + spare > MOST_CHARACTERS:
        raise OverflowError
    return marked(whole, VERDICT)


def record_in(body: str) -> IssueRecord | None:
    """Unpack the record from a verdict comment, or return None if it is damaged.

    The caller must have checked that the workflow's own account wrote the comment.
    """
    match = PACKED.search(body)
    try:
        stored = lzma.LZMADecompressor().decompress(base64.b64decode(match[1] if match else ""), MOST_BYTES)
        return IssueRecord.model_validate_json(stored)
    except (ValueError, lzma.LZMAError) as error:
        log.warning(
            "The comment's record can't be read (%s), so the bot starts afresh.", type(error).__name__
        )
        return None


class UnsafeTextError(Exception):
    """Some text is unsafe to post. The message names the kind of problem, and never quotes the text."""


def vet(markdown: str, repository: str) -> None:
    """Raise UnsafeTextError if the Markdown has a mention, a reference, an image, HTML or a foreign link.

    Code is exempt. Links may lead to `repository`, or to the repository of torch or of a known library.
    """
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
