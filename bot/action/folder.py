"""The files that pass between the steps: `read` writes the work, and `run` writes the results."""

import logging
import os
import secrets
import shutil
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import BaseModel, Field

from bot.masking import storable_json
from workers.environments.repositories import GitSource
from workers.errors import UnusableInputError
from workers.schema.follow_up import FollowUpRequest, FollowUpResult
from workers.schema.sweep import CheckResult, Watch
from workers.schema.triage import Findings, Job, Matrix

log = logging.getLogger(__name__)
M = TypeVar("M", bound=BaseModel)

MOST_BYTES = 64 * 2**20  # of one file
WATCH = 0  # the watched tests' assignment has this number, which no issue has


class Assignment(BaseModel):
    """What `run` is to do for one issue, or for the watched tests."""

    kind: Literal["triage", "follow-up", "recheck", "watch"]
    number: int
    key: str  # `post` drops the result unless the issue still has this key
    job: Job
    findings: Findings | None = None  # the standing verdict, unless this is a triage
    watch: Watch | None = None
    wishes: FollowUpRequest = FollowUpRequest()
    so_far: FollowUpResult = FollowUpResult()
    heard: int = 0  # how many commands had been heard
    is_cleared: bool = False  # to run on a self-hosted runner
    waits: bool = False  # it isn't cleared, and the runner is known to be self-hosted

    def __str__(self) -> str:
        return "the watched tests" if self.watch else f"#{self.number}"


class ActionWork(BaseModel):
    ticket: str = Field(default_factory=lambda: secrets.token_hex(8), pattern=r"^[0-9a-f]{16}$")
    assignments: list[Assignment] = []
    visits: list[int] = []  # the issues that the clock has something to do for
    matrix: Matrix = Matrix()  # the repository's, for the cache


class RunResult(BaseModel):
    """What came of an assignment. A stranger's script ran on the machine that made it."""

    findings: Findings | None = None
    followed: FollowUpResult | None = None
    checked: CheckResult | None = None
    followed_regressions: dict[int, FollowUpResult] = {}  # by their places in `checked`
    moved_to_cpu: bool = False
    objection: str | None = Field(None, max_length=1000)  # to what the job asked for
    waits: bool = False

    def masked(self) -> "RunResult":
        return RunResult.model_validate(storable_json(self.model_dump(mode="json")))


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self._work = path / "work.json"
        self._results = path / "results"
        self.artifacts = path / "artifacts"
        self.repository = path / "repository.git"

    def begin(self, work: ActionWork) -> None:
        """Write the work, and remove what an earlier run left: a self-hosted runner may keep its folders."""
        for folder in (self._results, self.artifacts, self.repository):
            remove(folder)
        _write(self._work, work)

    def work(self) -> ActionWork:
        if not self._work.exists():
            raise UnusableInputError(f"{self._work} is missing: `compile-triage action read` writes it")
        work = _read(self._work, ActionWork)
        if work is None:
            raise UnusableInputError(f"{self._work} is damaged: `compile-triage action read` writes it again")
        return work

    def git_source(self, name: str) -> GitSource:
        """Return where `read` has left the repository."""
        if not self.repository.is_dir():
            raise UnusableInputError(f"the step `read` left no copy of {name} in its folder: see its log")
        return GitSource(str(self.repository.absolute()))

    def save_result(self, number: int, result: RunResult) -> None:
        _write(self._results / f"{number}.json", result)

    def result(self, number: int) -> RunResult | None:
        path = self._results / f"{number}.json"
        return _read(path, RunResult) if os.path.lexists(path) else None


def remove(path: Path) -> None:
    """Remove a file or a folder, and follow no link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _write(path: Path, model: BaseModel) -> None:
    """Write aside and rename, as the job may meet its time limit at any moment."""
    draft = path.with_suffix(".draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(model.model_dump_json(exclude_defaults=True), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise UnusableInputError(f"can't write to {path.parent}: {error.strerror}") from None


def _read(path: Path, model: type[M]) -> M | None:
    if path.is_symlink() or not path.is_file() or path.stat().st_size > MOST_BYTES:
        log.warning("%s is ignored: it is no plain file of at most %d MiB.", path.name, MOST_BYTES >> 20)
        return None
    try:
        return model.model_validate_json(path.read_bytes())
    except ValueError:  # its message would quote the file
        log.warning("%s is ignored: it is not what this step expects.", path.name)
        return None
