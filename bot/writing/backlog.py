"""A scrubbed backlog, sorted by what a maintainer would do with each issue."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC
from typing import Literal, get_args

from bot.reading.report import Issue, Report
from bot.writing.follow_ups import follow_up_paragraphs
from bot.writing.markdown import span
from bot.writing.releases import is_fixed_in_a_release
from bot.writing.verdict import verdict
from workers.schema.follow_up import FollowUpResult
from workers.schema.triage import Findings, Job

Group = Literal["fixed", "failing", "duplicate", "no-bug", "not-runnable", "ignored"]
GROUP_TITLES: dict[Group, str] = {
    "fixed": "Fixed",
    "failing": "Still failing",
    "duplicate": "Likely duplicates",
    "no-bug": "Not reproduced, or not the compiler's",
    "not-runnable": "Not runnable, or no verdict",
    "ignored": "Not about torch.compile",
}


@dataclass
class BacklogEntry:
    """One issue of a backlog, as far as it has got."""

    line: int  # its place in the source
    issue: Issue | None = None
    report: Report | None = None
    job: Job | None = None
    findings: Findings | None = None
    followed: FollowUpResult = field(default_factory=FollowUpResult)
    error: str | None = None  # beside findings, it is a follow-up's
    failed_by: Literal["machine", "crash"] | None = None  # None if the error is the issue's own

    @property
    def number(self) -> int | None:
        return self.issue.number if self.issue else None

    @property
    def name(self) -> str:
        return (self.issue and self.issue.name) or (f"#{self.number}" if self.number else f"line {self.line}")

    @property
    def age(self) -> tuple[float, int]:
        """A sort key, the oldest first."""
        opened = self.issue and self.issue.created_at
        seconds = opened.replace(tzinfo=opened.tzinfo or UTC).timestamp() if opened else float("inf")
        return seconds, self.number or self.line

    @property
    def group(self) -> Group:
        findings = self.findings
        if findings and findings.status == "reproduced":
            if is_fixed_in_a_release(findings):
                return "fixed"
            return "duplicate" if self.followed.duplicates else "failing"
        return GROUPS.get(findings.status, "not-runnable") if findings else "not-runnable"

    @property
    def lines(self) -> list[str]:
        """In Markdown: the verdict, and what explains it."""
        if not (self.report and self.findings):
            return [span(self.error or "", 300)]
        told = self.followed.model_copy(update={"empty_steps": {}})
        paragraphs = follow_up_paragraphs(told, self.name)
        return [
            verdict(self.report, self.findings)[0],
            *(line for each in paragraphs for line in each.split("  \n")),
            *([f"Its follow-ups failed: {span(self.error, 300)}"] if self.error else []),
        ]


GROUPS: dict[str, Group] = {
    "known-failure": "failing",
    "not-reproduced": "no-bug",
    "not-a-compile-bug": "no-bug",
    "ignored": "ignored",
}


def grouped(entries: Sequence[BacklogEntry]) -> dict[str, list[BacklogEntry]]:
    """By title, without the empty ones."""
    groups = {
        GROUP_TITLES[group]: [each for each in entries if each.group == group] for group in get_args(Group)
    }
    return {title: members for title, members in groups.items() if members}
