"""The work of `scrub`: many investigations side by side on one runner, then their follow-ups.

What `scrub` does about a failure: it costs one issue its verdict, unless the disk is full.

What `scrub` keeps on disk, so that it can be stopped and resumed.
"""

import errno
import hashlib
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from bot.store.columns import DAY_SECONDS
from bot.writing.backlog import BacklogEntry
from workers.environments.packages import harness_digest, requirements_of
from workers.errors import DiskFullError, InfrastructureError, UnusableInputError
from workers.execution.runner import Runner
from workers.follow_ups.duplicates import duplicates_among
from workers.follow_ups.steps import skip_reason, unanswered
from workers.schema.follow_up import Duplicate, DuplicateCandidate, FollowUp, FollowUpRequest, FollowUpResult
from workers.schema.protocol import our_version
from workers.schema.triage import Findings, Job, Progress, Trial
from workers.search.investigate import investigate
from workers.sweep.executor import BacklogExecutor

log = logging.getLogger(__name__)

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


@contextmanager
def failing_alone(entry: BacklogEntry) -> Iterator[None]:
    """Record a failure as this issue's error. It is not kept on disk, so the next run tries again."""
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
    """Every issue would meet it, so it is told once, in one line."""
    try:
        yield
    except Exception as error:
        if full := _full_disk_behind(error):
            raise DiskFullError(f"{full}: make room, and the same command goes on from here") from None
        raise


def drop_unwritable(entries: Sequence[BacklogEntry]) -> None:
    """A verdict that can't be put into words would stop the table and the page, on every run."""
    for entry in entries:
        lines = None
        with failing_alone(entry):
            lines = entry.lines
        if lines is None:
            entry.findings = None


def has_failed(entries: Sequence[BacklogEntry]) -> bool:
    """Whether compile-triage crashed, or this machine could run none of the issues."""
    runnable = [entry for entry in entries if entry.job]
    unrun = [entry for entry in runnable if entry.failed_by == "machine" and not entry.findings]
    ran_nothing = bool(unrun) and len(unrun) == len(runnable)
    return ran_nothing or any(entry.failed_by == "crash" for entry in entries)


def _full_disk_behind(error: BaseException | None) -> str | None:
    """Return which disk is full, if that is the error or led to it."""
    while error:
        if isinstance(error, DiskFullError):
            return str(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            return f"the disk under {error.filename} is full" if error.filename else "the disk is full"
        error = error.__context__
    return None


M = TypeVar("M", bound=BaseModel)
KEPT_DAYS = 30


class ScrubState:
    """Each file is named after all that its content depends on, so a stale one is never found."""

    def __init__(self, folder: Path, *, is_fresh: bool) -> None:
        self._folder = folder
        self._is_fresh = is_fresh
        self._seen: set[Path] = set()
        for path in folder.iterdir():
            if path.stat().st_mtime < time.time() - KEPT_DAYS * DAY_SECONDS:
                path.unlink(missing_ok=True)

    def kept(self, key: object, model: type[M]) -> M | None:
        path = self._path(key, model.__name__)
        try:
            return model.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:  # a power cut can leave a file empty
            log.warning("%s is damaged, so its work is done again", path)
            return None

    def remembered(self, key: object, model: type[M], make: Callable[[], M]) -> M:
        if (value := self.kept(key, model)) is None:
            value, path = make(), self._path(key, model.__name__)
            draft = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
            self._write(draft, "w", value.model_dump_json())
            draft.replace(path)
            self._path(key, "trials").unlink(missing_ok=True)
        return value

    def trials(self, key: object) -> list[Trial]:
        path, found = self._path(key, "trials"), []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            try:
                found += [Trial.model_validate_json(line)] if line else []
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
            error.filename = self._folder  # a failed write names no file
            raise

    def _path(self, key: object, kind: str) -> Path:
        path = self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.{kind}"
        if self._is_fresh and path not in self._seen:
            self._seen.add(path)
            path.unlink(missing_ok=True)
        return path


AT_ONCE = 64  # investigations, of which each has some threads


@dataclass
class Scrub:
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
            with failing_alone(entry):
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
                        with failing_alone(entry):
                            entry.findings = future.result()
                        self.on_done(entry)
            except BaseException:
                self.runner.interrupt()
                threads.shutdown(cancel_futures=True)
                raise

    def follow_up(self, entry: BacklogEntry, requested: FollowUpRequest) -> None:
        """One issue at a time, as some steps have a budget of time."""
        job, findings = entry.job, entry.findings
        assert job and findings
        asked = FollowUp(wishes=requested, verdict=findings)
        entry.followed = self.state.remembered(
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

        return self.state.remembered(key, Findings, make)

    def _key(self, job: Job) -> str:
        """A new release, or a new version of ours, makes an earlier scrub's verdict stale."""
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
    """The older issues of the backlog that have the same bug."""
    older = sorted((each for each in entries if each.age < entry.age), key=lambda each: each.age)
    verdicts = ((each.name, each.findings) for each in older if each.findings)
    return duplicates_among(entry.findings, verdicts) if entry.findings else []


def follow_up_all(
    entries: Sequence[BacklogEntry],
    request_for: Callable[[BacklogEntry], FollowUpRequest],
    scrub: Scrub | None,
) -> None:
    """Duplicates within the backlog are named unasked, as that takes no trial."""
    for entry in entries:
        if not entry.findings:
            continue
        requested, relatives = request_for(entry), relatives_of(entry, entries)
        requested = requested.model_copy(update={"relatives": [*relatives, *requested.relatives]})
        if reason := skip_reason(entry.findings):
            entry.followed = unanswered(requested, entry.followed, reason)
        elif requested and scrub:
            with failing_alone(entry):
                scrub.follow_up(entry, requested)
        if relatives and not entry.followed.duplicates:
            named = [Duplicate(source=relative.source) for relative in relatives]
            entry.followed = entry.followed.model_copy(update={"duplicates": named})
