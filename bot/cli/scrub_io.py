"""The input and output of `scrub`: its issues, its progress, and what it prints and writes."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Literal

from rich.console import Console
from rich.markdown import Markdown
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from bot.cli.scrubbing import ScrubState, failing_alone
from bot.cli.triage_io import json_result, write_file
from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.settings import GitHubSettings, repository_named
from bot.sources import load_issue_lines
from bot.writing.backlog import GROUP_TITLES, BacklogEntry, grouped
from bot.writing.terminal import harmless
from workers.errors import UnusableInputError
from workers.schema.triage import Findings, Matrix

ONE_A_LINE = (
    "`gh issue list --limit 1000 --json number,title,body,labels,state --jq '.[]'` "
    "writes an issue on each line"
)


def load_backlog(
    source: str,
    labels: Sequence[str],
    state: str | None,
    limit: int | None,
    matrix: Matrix,
    kept: ScrubState,
    on_step: Callable[[str], None],
) -> list[BacklogEntry]:
    """Each has its job, or else its findings or its error."""
    entries = []
    for line, issue in islice(_issues_in(source, labels, state, kept), limit):
        entries.append(entry := BacklogEntry(line))
        with failing_alone(entry):
            if isinstance(issue, UnusableInputError):
                raise issue
            entry.issue = issue
            on_step(f"Reading {entry.name}")
            entry.report = read_issue(issue)
            planned = plan(entry.report, matrix)
            entry.findings, entry.job = (planned, None) if isinstance(planned, Findings) else (None, planned)
    if entries and not any(entry.issue for entry in entries):
        raise UnusableInputError(
            f"{source}: no line is an issue; the first: {entries[0].error}. {ONE_A_LINE}"
        )
    return entries


def _issues_in(
    source: str, labels: Sequence[str], state: str | None, kept: ScrubState
) -> Iterator[tuple[int, Issue | UnusableInputError]]:
    if source == "-" or source.lower().endswith(".jsonl"):
        wanted = {label.strip().lower() for label in labels}
        seen = set()
        for line, issue in load_issue_lines(source):
            if isinstance(issue, UnusableInputError):
                yield line, issue
            elif (
                not issue.is_pull_request
                and wanted <= {label.lower() for label in issue.labels}
                and state in (None, "all", issue.state or "open")
                and (text := issue.model_dump_json()) not in seen
            ):
                seen.add(text)
                yield line, issue
    elif repository_named(source) and not Path(source).is_file():
        from bot.github.public import fetch_backlog

        yield from enumerate(fetch_backlog(source, labels, state or "open", kept.remembered), start=1)
    else:
        raise UnusableInputError(
            f"{source}: neither owner/repo nor a .jsonl file; `triage` takes a single issue. {ONE_A_LINE}"
        )


class Display:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task = progress.add_task("Listing the issues", total=None)
        self._done = self._total = 0

    def begin(self, runnable: int, issues: int) -> None:
        self._total = runnable
        self._progress.update(self._task, total=runnable)
        self._progress.console.print(f"{runnable} of {issues} issues have something to run.")

    def on_step(self, step: str) -> None:
        self._progress.update(self._task, description=harmless(step))

    def on_done(self, entry: BacklogEntry) -> None:
        self._done += 1
        self._progress.advance(self._task)
        status = entry.findings.status if entry.findings else "error"
        self._progress.console.print(Text(f"[{self._done}/{self._total}] {entry.name}: {status}"))


@contextmanager
def showing_progress() -> Iterator[Display]:
    console = Console(stderr=True, highlight=False)
    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
    )
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            yield Display(progress)
    except KeyboardInterrupt:
        console.print("Stopped. The same command goes on from here.")
        raise


def print_backlog(
    entries: Sequence[BacklogEntry],
    source: str,
    profile: Mapping[str, str],
    form: Literal["comment", "json"],
) -> None:
    for entry in entries:
        result: dict[str, object] = {}
        if entry.issue and entry.report and entry.findings:
            found_by = entry.issue.name or source
            with failing_alone(entry):
                told = entry.issue, found_by, entry.report, entry.findings, entry.followed
                result = json_result(*told, profile)
        if entry.error:
            result |= {"error": entry.error, "line": entry.line}
        if form == "json":
            print(json.dumps({"number": entry.number, "group": entry.group, **result}))
        elif comment := result.get("comment"):
            print(f"## {entry.name}\n\n{comment}")
        if form == "comment" and entry.error:
            print(harmless(f"{entry.name}: {entry.error}"), file=sys.stderr)


def print_table(entries: Sequence[BacklogEntry]) -> None:
    console, groups = Console(), grouped(entries)
    for title, members in groups.items():
        if title != GROUP_TITLES["ignored"]:
            table = Table(
                title=f"{title}: {len(members)}",
                title_justify="left",
                show_header=False,
                show_lines=True,
                expand=True,
            )
            table.add_column(ratio=1, overflow="fold")
            table.add_column(ratio=2)
            for entry in members:
                heading = Text.assemble(
                    (entry.name, "bold"), "\n", harmless(entry.issue.title[:150] if entry.issue else "")
                )
                table.add_row(heading, Markdown(harmless("  \n".join(entry.lines)), hyperlinks=False))
            console.print(table)
    console.print(
        Text(
            "; ".join(f"{title}: {len(members)}" for title, members in groups.items()) or "No issue matches."
        )
    )


def write_backlog_page(entries: Sequence[BacklogEntry], source: str, path: Path) -> None:
    from bot.web.dashboard.rendering import render

    site = GitHubSettings.load().github_site
    write_file("--html", path, render("backlog", source=source, groups=grouped(entries), site=site))
