"""Implements `scrub` for a backlog: loads the issues, triages them concurrently, and prints the results.

Progress is saved on disk, so a scrub can be stopped and resumed. A failure affects only its own issue, unless
the disk is full.
"""

import errno
import hashlib
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar
from rich.table import Table
from rich.text import Text

from bot.cli.triage_io import json_result, write_file
from bot.jobs import plan
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.settings import GitHubSettings, repository_named
from bot.sources import load_issue_lines
from bot.store.columns import DAY_SECONDS
from bot.writing.backlog import GROUP_TITLES, BacklogEntry, grouped
from bot.writing.terminal import harmless
from workers.environments.interpreters import harness_digest
from workers.environments.packages import requirements_of
from workers.errors import DiskFullError, InfrastructureError, UnusableInputError
from workers.execution.runner import Runner
from workers.follow_ups.duplicates import duplicates_among
from workers.follow_ups.steps import skip_reason, unanswered
from workers.schema.follow_up import Duplicate, DuplicateCandidate, FollowUp, FollowUpRequest, FollowUpResult
from workers.schema.protocol import our_version
from workers.schema.triage import Findings, Job, Matrix, Progress, Trial
from workers.search.investigate import investigate
from workers.sweep.shared_executor import BacklogExecutor

log = logging.getLogger(__name__)

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
AT_ONCE = 64  # concurrent investigations; each has a few threads of its own
M = TypeVar("M", bound=BaseModel)
KEPT_DAYS = 30  # saved work that is older is deleted
JSONL_HINT = (
    "`gh issue list --limit 1000 --json number,title,body,labels,state --jq '.[]'` "
    "writes an issue on each line"
)


@contextmanager
def recording_errors(entry: BacklogEntry) -> Iterator[None]:
    """Record an exception as this issue's error, and carry on. Only a full disk is raised.

    The error isn't saved on disk, so the next scrub tries the issue again.
    """
    try:
        yield
    except Exception as error:
        if _full_disk_behind(error):
            raise
        if isinstance(error, UnusableInputError):
            entry.error = str(error)
        elif isinstance(error, InfrastructureError):
            entry.error, entry.failed_by = str(error), "machine"
        else:
            log.exception("%s could not be triaged", entry.name)
            entry.error, entry.failed_by = f"compile-triage failed on it with {type(error).__name__}", "crash"


@contextmanager
def stopping_at_a_full_disk() -> Iterator[None]:
    """Turn any error that a full disk caused into a DiskFullError with a one-line message."""
    try:
        yield
    except Exception as error:
        if full := _full_disk_behind(error):
            raise DiskFullError(f"{full}: make room, then run the same command to resume") from None
        raise


def drop_unwritable(entries: Sequence[BacklogEntry]) -> None:
    """Replace any verdict that can't be rendered with an error, so that it doesn't break the whole output."""
    for entry in entries:
        lines = None
        with recording_errors(entry):
            lines = entry.lines
        if lines is None:
            entry.findings = None


def has_failed(entries: Sequence[BacklogEntry]) -> bool:
    """Return whether compile-triage crashed on an issue, or this machine could run none of them."""
    runnable = [entry for entry in entries if entry.job]
    unrun = [entry for entry in runnable if entry.failed_by == "machine" and not entry.findings]
    ran_nothing = bool(unrun) and len(unrun) == len(runnable)
    return ran_nothing or any(entry.failed_by == "crash" for entry in entries)


def _full_disk_behind(error: BaseException | None) -> str | None:
    """Return a message that names the full disk, if one caused this error or an error in its chain."""
    while error:
        if isinstance(error, DiskFullError):
            return str(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return f"the disk under {error.filename} is full" if error.filename else "the disk is full"
        error = error.__context__
    return None


class ScrubState:
    """The on-disk cache that lets a scrub resume. Opening it deletes the files older than KEPT_DAYS.

    Each file is named by a hash of everything that its content depends on, so a stale file is never used.
    With `is_fresh`, a file of an earlier scrub is deleted instead of used.
    """

    def __init__(self, folder: Path, *, is_fresh: bool) -> None:
        self._folder = folder
        self._is_fresh = is_fresh
        self._seen: set[Path] = set()
        for path in folder.iterdir():
            if path.stat().st_mtime < time.time() - KEPT_DAYS * DAY_SECONDS:
                path.unlink(missing_ok=True)

    def _load(self, key: object, model: type[M]) -> M | None:
        path = self._path(key, model.__name__)
        try:
            return model.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:  # a power cut can leave a file empty
            log.warning("%s is damaged, so its work is done again", path)
            return None

    def cached(self, key: object, model: type[M], make: Callable[[], M]) -> M:
        """Return the value saved under `key`. Or else save what `make` returns, and drop the key's trials."""
        if (value := self._load(key, model)) is None:
            value, path = make(), self._path(key, model.__name__)
            draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            self._write(draft, "w", value.model_dump_json())
            draft.replace(path)
            self._path(key, "trials").unlink(missing_ok=True)
        return value

    def trials(self, key: object) -> list[Trial]:
        """Return the trials that an interrupted investigation had finished."""
        path, found = self._path(key, "trials"), []
        if not path.exists():
            return []
        for line in path.read_bytes().splitlines():
            try:
                if line:
                    found.append(Trial.model_validate_json(line))
            except ValidationError:
                log.info("A trial that was being written when the scrub was stopped is run again")
        return [trial for trial in found if not trial.observation.not_run]

    def add_trial(self, key: object, trial: Trial) -> None:
        self._write(self._path(key, "trials"), "a", f"\n{trial.model_dump_json()}")

    def _write(self, path: Path, mode: str, text: str) -> None:
        try:
            with path.open(mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            error.filename = self._folder  # a failed write sets no file name for the message to show
            raise

    def _path(self, key: object, kind: str) -> Path:
        path = self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.{kind}"
        if self._is_fresh and path not in self._seen:
            self._seen.add(path)
            path.unlink(missing_ok=True)
        return path


def load_backlog(
    source: str,
    labels: Sequence[str],
    state: str | None,
    limit: int | None,
    matrix: Matrix,
    saved: ScrubState,
    on_step: Callable[[str], None],
) -> list[BacklogEntry]:
    """Read the matching issues. Each entry gets a job to run, or findings if it needs none, or an error."""
    entries = []
    for line, issue in islice(_issues_in(source, labels, state, saved), limit):
        entries.append(entry := BacklogEntry(line))
        with recording_errors(entry):
            if isinstance(issue, UnusableInputError):
                raise issue
            entry.issue = issue
            on_step(f"Reading {entry.name}")
            entry.report = read_issue(issue)
            planned = plan(entry.report, matrix)
            if isinstance(planned, Findings):
                entry.findings = planned
            else:
                entry.job = planned
    if entries and not any(entry.issue for entry in entries):
        raise UnusableInputError(
            f"{source}: no line is an issue; the first: {entries[0].error}. {JSONL_HINT}"
        )
    return entries


def _issues_in(
    source: str, labels: Sequence[str], state: str | None, saved: ScrubState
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

        yield from enumerate(fetch_backlog(source, labels, state or "open", saved.cached), start=1)
    else:
        raise UnusableInputError(
            f"{source}: neither owner/repo nor a .jsonl file; `triage` takes a single issue. {JSONL_HINT}"
        )


@dataclass
class Scrub:
    """Runs the investigations and follow-ups of a backlog on one runner."""

    runner: Runner
    state: ScrubState
    on_step: Callable[[str], None]
    on_done: Callable[[BacklogEntry], None]

    def investigate(self, entries: Sequence[BacklogEntry]) -> None:
        """Give each entry its findings, or its error. Only a full disk stops the others."""
        executor = BacklogExecutor(self.runner)
        by_job: dict[str, tuple[Job, list[BacklogEntry]]] = {}  # two issues may be the same job
        for entry in entries:
            assert entry.job
            with recording_errors(entry):
                by_job.setdefault(self._key(entry.job), (entry.job, []))[1].append(entry)
            if entry.error:
                self.on_done(entry)
        with ThreadPoolExecutor(AT_ONCE) as threads:
            try:
                waiting = {
                    threads.submit(self._findings, key, job, executor): alike
                    for key, (job, alike) in by_job.items()
                }
                for future in as_completed(waiting):
                    for entry in waiting[future]:
                        with recording_errors(entry):
                            entry.findings = future.result()
                        self.on_done(entry)
            except BaseException:
                self.runner.interrupt()
                threads.shutdown(cancel_futures=True)
                raise

    def follow_up(self, entry: BacklogEntry, requested: FollowUpRequest) -> None:
        """Run one issue's follow-ups. Don't call it concurrently, because some steps have a time budget."""
        job, findings = entry.job, entry.findings
        assert job and findings
        asked = FollowUp(request=requested, verdict=findings)
        entry.followed = self.state.cached(
            (self._key(job), requested.model_dump_json(), [*self.runner.mirrors]),
            FollowUpResult,
            lambda: self.runner.follow_up(
                asked, job, lambda progress: self.on_step(f"{entry.name}: {progress.step}")
            ),
        )

    def _findings(self, key: str, job: Job, executor: BacklogExecutor) -> Findings:
        def on_progress(progress: Progress) -> None:
            self.on_step(progress.step)
            if progress.trial:
                self.state.add_trial(key, progress.trial)

        def make() -> Findings:
            return self.runner.signed(investigate(job, executor, on_progress, self.state.trials(key)))

        return self.state.cached(key, Findings, make)

    def _key(self, job: Job) -> str:
        """Return a cache key that changes with the job, the offered releases, the limits and our version."""
        packages = ["torch", *requirements_of(job.snippet or "").libraries]
        offered = [
            [
                release.version
                for release in self.runner.releases(name)
                if release.own or name not in job.matrix.versions
            ]
            for name in packages
        ]
        limits = self.runner.trials.limits, self.runner.keeps_traces
        return repr((job.model_dump_json(), offered, limits, our_version(), harness_digest()))


def relatives_of(entry: BacklogEntry, entries: Sequence[BacklogEntry]) -> list[DuplicateCandidate]:
    """Return the older issues in the backlog that have the same bug as `entry`."""
    older = sorted((each for each in entries if each.age < entry.age), key=lambda each: each.age)
    verdicts = ((each.name, each.findings) for each in older if each.findings)
    return duplicates_among(entry.findings, verdicts) if entry.findings else []


def follow_up_all(
    entries: Sequence[BacklogEntry],
    request_for: Callable[[BacklogEntry], FollowUpRequest],
    scrub: Scrub | None,
) -> None:
    """Run the requested follow-ups. Duplicates within the backlog are always named, as that is free."""
    for entry in entries:
        if not entry.findings:
            continue
        requested, relatives = request_for(entry), relatives_of(entry, entries)
        requested = requested.model_copy(update={"relatives": [*relatives, *requested.relatives]})
        if reason := skip_reason(entry.findings):
            entry.followed = unanswered(requested, entry.followed, reason)
        elif requested and scrub:
            with recording_errors(entry):
                scrub.follow_up(entry, requested)
        if relatives and not entry.followed.duplicates:
            named = [Duplicate(source=relative.source) for relative in relatives]
            entry.followed = entry.followed.model_copy(update={"duplicates": named})


class Display:
    """The progress bar of a scrub."""

    def __init__(self, progress: ProgressBar) -> None:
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
        with ProgressBar(
            *columns, console=console, transient=True, disable=not console.is_terminal
        ) as progress:
            yield Display(progress)
    except KeyboardInterrupt:
        console.print("Stopped. Run the same command to resume.")
        raise


def print_backlog(
    entries: Sequence[BacklogEntry], source: str, profile: Mapping[str, str], *, as_json: bool
) -> None:
    for entry in entries:
        result: dict[str, object] = {}
        if entry.issue and entry.report and entry.findings:
            name = entry.issue.name or source
            with recording_errors(entry):
                result = json_result(entry.issue, name, entry.report, entry.findings, entry.followed, profile)
        if entry.error:
            result |= {"error": entry.error, "line": entry.line}
        if as_json:
            print(json.dumps({"number": entry.number, "group": entry.group, **result}))
        elif comment := result.get("comment"):
            print(f"## {entry.name}\n\n{comment}")
        if not as_json and entry.error:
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
    totals = "; ".join(f"{title}: {len(members)}" for title, members in groups.items())
    console.print(Text(totals or "No issue matches."))


def write_backlog_page(entries: Sequence[BacklogEntry], source: str, path: Path) -> None:
    from bot.web.dashboard.rendering import render

    site = GitHubSettings.load().github_site
    write_file("--html", path, render("backlog", source=source, groups=grouped(entries), site=site))
