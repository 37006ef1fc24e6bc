"""Sums up the results of `scrub`: a backlog's issues by verdict, or a project's tests by cause."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC
from typing import Literal
from xml.etree import ElementTree

from bot.reading.report import Issue, Report
from bot.writing.follow_ups import follow_up_paragraphs
from bot.writing.markdown import counted, span
from bot.writing.project import other_failure
from bot.writing.reasons import reason_text
from bot.writing.transitions import is_fixed_in_a_release
from bot.writing.verdict import verdict
from workers.schema.follow_up import FollowUpResult
from workers.schema.suite import Standing, Suite, SuiteEntry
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
GROUPS: dict[str, Group] = {
    "known-failure": "failing",
    "not-reproduced": "no-bug",
    "not-a-compile-bug": "no-bug",
    "ignored": "ignored",
}
REPORT = Report(is_compile=True, is_script=True)  # stands in for the issue that a test doesn't have
TITLES: dict[Standing, str] = {
    "breaks": "Break",
    "fails": "Fail, and no earlier release passes them steadily",
    "no-answer": "No verdict",
    "fixed": "Fail on an earlier release only",
    "skipped": "Skipped",
    "passes": "Pass",
}
NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass
class BacklogEntry:
    """One issue of a scrubbed backlog. The fields are filled in as the scrub works on it."""

    line: int  # its position in the scrubbed file or list
    issue: Issue | None = None
    report: Report | None = None
    job: Job | None = None
    findings: Findings | None = None
    followed: FollowUpResult = field(default_factory=FollowUpResult)
    error: str | None = None  # why the triage failed, or why a follow-up did if there are findings
    failed_by: Literal["machine", "crash"] | None = None  # None if the issue itself was unusable

    @property
    def number(self) -> int | None:
        return self.issue.number if self.issue else None

    @property
    def name(self) -> str:
        return (self.issue and self.issue.name) or (f"#{self.number}" if self.number else f"line {self.line}")

    @property
    def age(self) -> tuple[float, int]:
        """Return a key that sorts the oldest issue first."""
        opened = self.issue and self.issue.created_at
        seconds = opened.replace(tzinfo=opened.tzinfo or UTC).timestamp() if opened else float("inf")
        return seconds, self.number or self.line

    @property
    def group(self) -> Group:
        if not self.findings:
            return "not-runnable"
        if self.findings.status != "reproduced":
            return GROUPS.get(self.findings.status, "not-runnable")
        if is_fixed_in_a_release(self.findings):
            return "fixed"
        return "duplicate" if self.followed.duplicates else "failing"

    @property
    def lines(self) -> list[str]:
        """Return the verdict's headline and the follow-ups' results, or else the error, as Markdown lines."""
        if not (self.report and self.findings):
            return [span(self.error or "", 300)]
        followed = self.followed.model_copy(update={"empty_steps": {}})
        return [
            verdict(self.report, self.findings)[0],
            *_follow_up_lines(followed, self.name),
            *([f"Its follow-ups failed: {span(self.error, 300)}"] if self.error else []),
        ]


def grouped(entries: Sequence[BacklogEntry]) -> dict[str, list[BacklogEntry]]:
    """Group the issues under titles such as 'Fixed' and 'Still failing', leaving out empty groups."""
    groups = {
        title: [each for each in entries if each.group == group] for group, title in GROUP_TITLES.items()
    }
    return {title: members for title, members in groups.items() if members}


@dataclass(frozen=True)
class Section:
    """A group of tests that have the same result for the same reason."""

    entries: list[SuiteEntry]
    followed: FollowUpResult

    @property
    def standing(self) -> Standing:
        return self.entries[0].standing

    @property
    def lines(self) -> list[str]:
        """Return the first test's verdict, its error and the follow-ups' results, as lines of Markdown."""
        findings = self.entries[0].findings
        headline, advice = verdict(REPORT, findings)
        if not findings.reproducer:
            return [headline]
        says = None if span(findings.torch_says or "", 300) in headline else findings.torch_says
        if findings.status == "not-a-compile-bug" and not findings.good_releases:
            advice = ""  # it points to a traceback, which is not printed here
        lines = [headline, f"The error: {span(says, 300)}" if says else "", other_failure(findings), advice]
        return [*filter(None, lines), *_follow_up_lines(self.followed, self.entries[0].id)]


def _follow_up_lines(followed: FollowUpResult, source: str) -> list[str]:
    return [line for paragraph in follow_up_paragraphs(followed, source) for line in paragraph.split("  \n")]


def sections_of(suite: Suite, followed: dict[str, FollowUpResult]) -> list[Section]:
    """Group the tests by result and cause, with the broken ones first. Leave out those that pass."""
    sections = []
    for standing in TITLES:
        if standing == "passes":
            continue
        by_cause = defaultdict(list)
        for entry in suite.with_standing(standing):
            by_cause[entry.cause or entry.findings.why].append(entry)
        for entries in sorted(by_cause.values(), key=len, reverse=True):
            results = (followed[entry.id] for entry in entries if entry.id in followed)
            sections.append(Section(entries, next(results, FollowUpResult())))
    return sections


def answer(suite: Suite) -> str:
    """Return the opening of a project's report, which says how many tests the new torch release breaks."""
    broken, total = suite.with_standing("breaks"), counted(len(suite.entries), "test")
    failing = len(suite.not_passing) - len(broken)
    if broken:
        reasons = counted(len({entry.cause or entry.id for entry in broken}), "reason")
        opening = f"**torch {suite.torch} breaks {len(broken)} of {total}**, for {reasons}."
        if failing:
            opening += f" It doesn't pass {failing} more, and nor did an earlier release."
    elif failing:
        opening = (
            f"**torch {suite.torch} doesn't pass {failing} of {total}**, "
            "but no earlier release was seen to do better."
        )
    elif passing := len(suite.entries) - len(suite.with_standing("skipped")):
        opening = f"**torch {suite.torch} breaks no test**: it passes {passing} of {total} that compile."
    else:
        opening = f"**No test compiled anything and passed** on torch {suite.torch}."
    others = ", ".join(f"{count} {outcome.replace('-', ' ')}" for outcome, count in suite.others.items())
    return f"{opening} Of the tests that compiled nothing, {others}." if others else opening


def as_markdown(suite: Suite, sections: list[Section]) -> str:
    parts = [answer(suite)]
    for section in sections:
        parts += [f"### {heading(section)}", "  \n".join(section.lines)]
        parts.append("\n".join(f"- {span(entry.id, 300)}" for entry in section.entries))
    return "\n\n".join(parts) + "\n"


def heading(section: Section) -> str:
    return f"{TITLES[section.standing]}: {counted(len(section.entries), 'test')}"


def as_junit(suite: Suite) -> bytes:
    """Return JUnit XML, in which a test that fails is a failure, and one with no verdict is an error."""
    tags = {"breaks": "failure", "fails": "failure", "no-answer": "error", "skipped": "skipped"}
    root = ElementTree.Element("testsuites")
    cases = ElementTree.SubElement(root, "testsuite", name=f"torch {suite.torch}")
    for entry in suite.entries:
        findings = entry.findings
        seconds = next((trial.seconds for trial in findings.trials), 0)
        case = ElementTree.SubElement(cases, "testcase", {**_junit_names(entry.id), "time": f"{seconds:.3f}"})
        if tag := tags.get(entry.standing):
            lines = [_plain_text(line) for line in verdict(REPORT, findings)]
            message = _plain_text(reason_text(findings.why)) or lines[0]
            element = ElementTree.SubElement(case, tag, message=message, type=entry.standing)
            element.text = NOT_IN_XML.sub("?", "\n".join([*lines, "", findings.evidence or ""]).strip())
    totals = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    cases.attrib |= {name: str(len(cases.findall(path))) for name, path in totals.items()}
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _junit_names(test: str) -> dict[str, str]:
    """Return the `classname`, `name` and `file` that pytest's own JUnit report gives this test id."""
    address, bracket, parameters = NOT_IN_XML.sub("?", test).partition("[")
    file, *names = address.split("::")
    *owners, name = [file.removesuffix(".py").replace("/", "."), *names] if names else [file]
    return {"classname": ".".join(owners), "name": name + bracket + parameters, "file": file}


def _plain_text(markdown: str) -> str:
    return NOT_IN_XML.sub("?", re.sub(r" \(\[compare\]\(\S+\)\)|\*\*", "", markdown))
