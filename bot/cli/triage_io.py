"""Validates the flags of `triage`, shows its progress, and prints and writes its results."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field
from rich.console import Console
from rich.progress import Progress as Display
from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from bot.cli.admin import open_for_reading
from bot.commands.arguments import parse_pull_request
from bot.reading.report import Issue, Report
from bot.store.migrations.codes import with_codes
from bot.writing.comment import write_comment
from bot.writing.issue_page import issue_page_of
from bot.writing.json_output import to_json
from bot.writing.labels import labels_for
from bot.writing.terminal import TrialLines, follow_up_summary, summary
from bot.writing.trace import trace_archive, why_no_trace
from bot.writing.upstream import upstream_draft
from workers.environments.mirror import parse_repositories
from workers.errors import UnusableInputError
from workers.follow_ups.duplicates import duplicates_among
from workers.schema.follow_up import MOST_PULL_REQUESTS, DuplicateCandidate, FollowUpResult, PullRequest
from workers.schema.triage import Findings, Progress


class EarlierResult(Findings):
    """A saved output of `triage --json`."""

    issue: str | None = None
    test: None = Field(default=None, validation_alias="-")  # ignored, as the JSON has only the test's id


def repositories_in(flags: Sequence[str]) -> dict[str, str]:
    """Parse the values of `--repository` into each package's git URL or folder."""
    repositories = parse_repositories(flags, "--repository")
    for package, address in repositories.items():
        if ":" not in address and not Path(address).exists():
            raise UnusableInputError(f"--repository {package}: it is not a URL, and there is no such folder")
    return repositories


def pull_requests_in(flags: Sequence[str], issue: str | None) -> list[PullRequest]:
    """Parse the values of `--try`. A bare number refers to the repository of `issue`."""
    if len(flags) > MOST_PULL_REQUESTS:
        raise UnusableInputError(f"--try may be given at most {MOST_PULL_REQUESTS} times")
    found = []
    for flag in flags:
        if not (pull_request := parse_pull_request(flag)):
            raise UnusableInputError(f"--try {flag}: name a pull request, as 123, diffusers#123 or its URL")
        found.append(pull_request.of(issue.partition("#")[0]) if issue else pull_request)
    return list(dict.fromkeys(found))


class EarlierVerdicts:
    """The verdicts to search for duplicates: those saved in a folder, and those in the App's database."""

    def __init__(self, folder: Path | None, *, use_database: bool) -> None:
        self._results = list(_results_in(folder.expanduser())) if folder else []
        self._use_database = use_database
        if use_database:
            with open_for_reading():  # fail now if there is no database, not after the investigation
                pass

    def relatives(self, findings: Findings, issue: str | None) -> list[DuplicateCandidate]:
        earlier = list(self._results)
        if self._use_database:
            from bot.store.follow_ups import candidates, mentionable_on  # slow to import

            with open_for_reading() as database, database() as session:
                earlier += candidates(session, findings, mentionable_on(None, None))
        others = {name: findings for name, findings in earlier if name.lower() != (issue or "").lower()}
        return duplicates_among(findings, others.items())


def _results_in(folder: Path) -> Iterator[tuple[str, Findings]]:
    if not folder.is_dir():
        raise UnusableInputError(f"--duplicates-in {folder}: no such folder")
    for path in sorted(folder.glob("*.json")):
        try:
            # Skip an empty file: the shell may be redirecting this very run's output to it.
            if text := path.read_text(encoding="utf-8-sig").strip():
                result = EarlierResult.model_validate(with_codes(json.loads(text)))
                yield result.issue or path.name, result
        except (OSError, ValueError):
            print(
                f"compile-triage: {path} is left out: it is not the output of `triage --json`",
                file=sys.stderr,
            )


def check_output_path(flag: str, path: Path | None, source: str) -> None:
    """Raise UnusableInputError if the output file can't be written, or would overwrite `source`."""
    if path is None:
        return
    path = path.expanduser()
    if path.is_dir():
        raise UnusableInputError(f"{flag} {path}: it is a folder")
    if os.path.realpath(path) == os.path.realpath(source):
        raise UnusableInputError(f"{flag} {path}: it would overwrite the issue")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise UnusableInputError(f"{flag} {path}: can't write there")


def write_file(flag: str, path: Path, content: bytes) -> None:
    try:
        path.expanduser().write_bytes(content)
    except OSError as error:
        raise UnusableInputError(f"{flag} {path}: {error.strerror}") from None


@contextmanager
def showing_progress() -> Iterator[Callable[[Progress], None]]:
    console = Console(stderr=True, highlight=False)
    columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Display(*columns, console=console, transient=True, disable=not console.is_terminal) as display:
        task = display.add_task("Checking the sandbox and listing releases")

        lines = TrialLines()

        def print_all(texts: list[Text]) -> None:
            for text in texts:
                console.print(text, soft_wrap=True)

        def show(progress: Progress) -> None:
            left = f"; left: {', '.join(progress.remaining)}" if progress.remaining else ""
            display.update(task, description=progress.step + left)
            if progress.trial:
                print_all(lines.add(progress.trial))
            elif progress.is_building and not console.is_terminal:
                console.print(Text(progress.step))

        try:
            yield show
        finally:
            print_all(lines.flush())


def json_result(
    issue: Issue,
    source: str,
    report: Report,
    findings: Findings,
    followed: FollowUpResult,
    profile: Mapping[str, str],
) -> dict[str, Any]:
    """Return the object that `--json` prints for one issue."""
    draft = upstream_draft(report, findings, followed, issue.public_name)
    result = to_json(findings) | to_json(followed)
    del result["wants_upstream"]
    return result | {
        "upstream": draft and draft.model_dump(),
        "issue": issue.name,
        "labels": labels_for(report, findings, profile),
        "comment": write_comment(report, findings, source, followed, issue.public_name),
    }


@dataclass(frozen=True)
class Output:
    """Prints and writes the result of `triage` in the formats that the flags ask for."""

    issue: Issue
    source: str
    report: Report
    profile: Mapping[str, str]
    as_json: bool
    as_comment: bool
    page: Path | None
    trace: Path | None
    reproducer: Path | None

    def print_verdict(self, findings: Findings, *, is_last: bool) -> None:
        """Print a summary without waiting for the follow-ups.

        With `--json` or `--comment` it goes to standard error, and only if follow-ups are still to come.
        """
        is_table = not (self.as_json or self.as_comment)
        if is_table or not is_last:
            labels = labels_for(self.report, findings, self.profile)
            Console(stderr=not is_table).print(summary(self.report, findings, labels))

    def finish(self, findings: Findings, followed: FollowUpResult) -> None:
        """Print the final result, and write any files that were asked for."""
        report, name = self.report, self.issue.public_name
        result = json_result(self.issue, self.source, report, findings, followed, self.profile)
        labels, draft = result["labels"], upstream_draft(report, findings, followed, name)
        if self.as_json:
            print(json.dumps(result, indent=2))
        elif self.as_comment:
            print(result["comment"], end="")
        elif followed != FollowUpResult():
            # Don't let Rich insert line breaks into code on a narrow terminal.
            Console(soft_wrap=True).print(follow_up_summary(followed, self.source, draft))
        if self.page:
            from bot.web.dashboard.rendering import render

            page = issue_page_of(self.issue.title, self.source, report, findings, labels, followed, name)
            write_file("--html", self.page, render("file", view=page))
        if self.reproducer and findings.reproducer:
            write_file("--reproducer", self.reproducer, findings.reproducer.encode())
        elif self.reproducer:
            print(
                f"compile-triage: {self.reproducer} is not written: nothing was reproduced", file=sys.stderr
            )
        if self.trace and (archive := trace_archive(findings.trials)):
            write_file("--trace", self.trace, archive)
        elif self.trace:
            print(f"compile-triage: {self.trace} is not written: {why_no_trace(findings)}", file=sys.stderr)
