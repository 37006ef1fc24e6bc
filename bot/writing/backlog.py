"""A scrubbed backlog, sorted by what a maintainer would do with each issue.

A project's scrub in words: whether it can move to a release, and the tests that fail, by cause.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC
from typing import Literal, get_args
from xml.etree import ElementTree

from bot.reading.report import Issue, Report
from bot.writing.follow_ups import follow_up_paragraphs
from bot.writing.markdown import span
from bot.writing.project import other_failure
from bot.writing.reasons import reason_text
from bot.writing.releases import is_fixed_in_a_release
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


REPORT = Report(is_compile=True, is_script=True)  # a test comes with no words
TITLES: dict[Standing, str] = {
    "breaks": "Break",
    "fails": "Fail, and no earlier release passes them steadily",
    "no-answer": "No verdict",
    "fixed": "Fail on an earlier release only",
    "skipped": "Skipped",
    "passes": "Pass",
}
NOT_IN_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


@dataclass(frozen=True)
class Section:
    """Tests that stand alike, for one reason."""

    entries: list[SuiteEntry]
    followed: FollowUpResult

    @property
    def standing(self) -> Standing:
        return self.entries[0].standing

    @property
    def lines(self) -> list[str]:
        """In Markdown: the first test's verdict, and what explains it."""
        findings = self.entries[0].findings
        if not findings.reproducer:
            return [verdict(REPORT, findings)[0]]
        headline, advice = verdict(REPORT, findings)
        says = None if span(findings.torch_says or "", 300) in headline else findings.torch_says
        if findings.status == "not-a-compile-bug" and not findings.good_releases:
            advice = ""  # it points to a traceback, which is not printed here
        told = follow_up_paragraphs(self.followed, self.entries[0].id)
        lines = [headline, f"The error: {span(says, 300)}" if says else "", other_failure(findings), advice]
        return [*filter(None, lines), *(line for each in told for line in each.split("  \n"))]


def sections_of(suite: Suite, followed: dict[str, FollowUpResult]) -> list[Section]:
    """The tests that break come first. Those that pass have no section."""
    alike: dict[object, list[SuiteEntry]] = {}
    for standing in (each for each in TITLES if each != "passes"):
        for entry in suite.with_standing(standing):
            alike.setdefault((standing, entry.cause or entry.findings.why), []).append(entry)
    sections = [
        Section(
            entries, next((followed[each.id] for each in entries if each.id in followed), FollowUpResult())
        )
        for entries in alike.values()
    ]
    return sorted(sections, key=lambda each: ([*TITLES].index(each.standing), -len(each.entries)))


def answer(suite: Suite) -> str:
    """Return the one sentence that says whether the project can move, and the counts behind it."""
    broken, total = suite.with_standing("breaks"), _counted(len(suite.entries), "test")
    failing = len(suite.not_passing) - len(broken)
    if broken:
        reasons = _counted(len({entry.cause or entry.id for entry in broken}), "reason")
        opening = f"**torch {suite.torch} breaks {len(broken)} of {total}**, for {reasons}."
        opening += f" It doesn't pass {failing} more, and nor did an earlier release." if failing else ""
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


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}" if count == 1 else f"{count} {thing}s"


def as_markdown(suite: Suite, sections: list[Section]) -> str:
    parts = [answer(suite)]
    for section in sections:
        parts += [f"### {heading(section)}", "  \n".join(section.lines)]
        parts.append("\n".join(f"- {span(entry.id, 300)}" for entry in section.entries))
    return "\n\n".join(parts) + "\n"


def heading(section: Section) -> str:
    return f"{TITLES[section.standing]}: {_counted(len(section.entries), 'test')}"


def as_junit(suite: Suite) -> bytes:
    """A test that fails on the newest release is a failure, and one with no verdict an error."""
    tags = {"breaks": "failure", "fails": "failure", "no-answer": "error", "skipped": "skipped"}
    root = ElementTree.Element("testsuites")
    cases = ElementTree.SubElement(root, "testsuite", name=f"torch {suite.torch}")
    for entry in suite.entries:
        findings = entry.findings
        seconds = next((trial.seconds for trial in findings.trials), 0)
        case = ElementTree.SubElement(cases, "testcase", {**_names(entry.id), "time": f"{seconds:.3f}"})
        if tag := tags.get(entry.standing):
            lines = [_plain(line) for line in verdict(REPORT, findings)]
            message = _plain(reason_text(findings.why)) or lines[0]
            element = ElementTree.SubElement(case, tag, message=message, type=entry.standing)
            element.text = NOT_IN_XML.sub("?", "\n".join([*lines, "", findings.evidence or ""]).strip())
    counted = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
    cases.attrib |= {name: str(len(cases.findall(path))) for name, path in counted.items()}
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _names(test: str) -> dict[str, str]:
    """Name a test as pytest's own report does."""
    address, bracket, parameters = NOT_IN_XML.sub("?", test).partition("[")
    file, *names = address.split("::")
    *owners, name = [file.removesuffix(".py").replace("/", "."), *names] if names else [file]
    return {"classname": ".".join(owners), "name": name + bracket + parameters, "file": file}


def _plain(markdown: str) -> str:
    return NOT_IN_XML.sub("?", re.sub(r" \(\[compare\]\(\S+\)\)|\*\*", "", markdown))
