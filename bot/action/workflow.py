"""The inputs and outputs of the Action's steps.

GitHub Actions provides the event and the variables, and takes the step outputs and the job summary. The steps
pass files to each other in a `WorkFolder`: `read` writes the work, and `run` writes the results.
"""

import logging
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import AliasPath, BaseModel, Field, HttpUrl, PositiveInt

from bot.github.events import Account, EventComment, EventIssue, Label, Repository, Words, parse_event
from bot.masking import storable_json
from bot.settings import GitHubSettings, LabelSettings
from workers.environments.repositories import GitSource
from workers.errors import UnusableInputError
from workers.schema.follow_up import FollowUpRequest, FollowUpResult
from workers.schema.sweep import CheckResult, Watch
from workers.schema.triage import Findings, Job, Matrix

log = logging.getLogger(__name__)

ISSUE_EVENTS = ("issues", "issue_comment")
CLOCK_EVENTS = ("schedule", "workflow_dispatch")
MOST_BYTES = 64 * 2**20  # the largest work or result file that is read
WATCH = 0  # stands in for an issue number in the assignment of the watched tests

M = TypeVar("M", bound=BaseModel)


class ActionSettings(GitHubSettings, LabelSettings):
    self_hosted: bool = False  # `run` will use a self-hosted runner, which `read` can't detect
    approval_label: str = Field("triage: run", max_length=50)
    author_quota: PositiveInt = 20
    recheck_issues: PositiveInt = 100  # per night; each costs up to 10 of the token's 1,000 requests an hour


class WorkflowEvent(BaseModel):
    """The event that started the workflow. A scheduled or manual run (the "clock") has no issue."""

    name: str = ""
    action: str | None = None
    repository: Repository | None = None
    sender: Account | None = None
    issue: EventIssue | None = None
    comment: EventComment | None = None
    label: Label | None = None
    former_title: Words | None = Field(None, validation_alias=AliasPath("changes", "title", "from"))
    former_body: Words | None = Field(None, validation_alias=AliasPath("changes", "body", "from"))

    @property
    def is_clock(self) -> bool:
        return self.name in CLOCK_EVENTS

    @property
    def number(self) -> int | None:
        """The issue's number, or None for a pull request, a deleted or moved issue, or another event."""
        if self.name not in ISSUE_EVENTS or not self.issue or self.issue.pull_request:
            return None
        is_gone = self.action in ("deleted", "transferred") and not self.comment
        return None if is_gone else self.issue.number

    @property
    def written(self) -> EventComment | None:
        """The event's comment, if a person has just written or edited it, and otherwise None."""
        comment = self.comment
        if not (comment and comment.user and self.action in ("created", "edited")):
            return None
        return None if comment.is_by_bot or (self.sender and self.sender.is_bot) else comment

    @property
    def actor(self) -> str | None:
        """The login responsible for the event. For an edited comment it is the editor, not the author."""
        if self.comment and not (self.sender and self.action == "edited"):
            return self.comment.author
        return self.sender.login if self.sender else None


def load_event() -> WorkflowEvent:
    name, path = required_variable("GITHUB_EVENT_NAME"), variable("GITHUB_EVENT_PATH")
    if name not in (*ISSUE_EVENTS, *CLOCK_EVENTS) or (name in CLOCK_EVENTS and not path):
        return WorkflowEvent(name=name)
    try:
        event = parse_event(WorkflowEvent, Path(required_variable("GITHUB_EVENT_PATH")).read_bytes())
    except OSError as error:
        raise UnusableInputError(f"GITHUB_EVENT_PATH: can't read {path}: {error.strerror}") from None
    except ValueError:
        raise UnusableInputError(f"GITHUB_EVENT_PATH: {path} is not the JSON of a `{name}` event") from None
    if name in ISSUE_EVENTS and not event.issue:
        raise UnusableInputError(f"GITHUB_EVENT_PATH: {path} holds no issue, as a `{name}` event does")
    return event.model_copy(update={"name": name})


def variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def required_variable(name: str) -> str:
    value = variable(name)
    if not value:
        raise UnusableInputError(f"{name} is not set: this step of a workflow needs it (see docs/action.md)")
    return value


def job_token() -> str:
    token = required_variable("GITHUB_TOKEN")
    if not re.fullmatch(r"[!-~]+", token):  # the HTTP library's own error would print the token
        raise UnusableInputError("GITHUB_TOKEN: it holds a space or a character that no token has")
    return token


def api_url(default: str) -> str:
    url = variable("GITHUB_API_URL") or default
    try:
        HttpUrl(url)
    except ValueError:
        raise UnusableInputError("GITHUB_API_URL: it is not an http or https address") from None
    return url


def is_on_self_hosted_runner() -> bool:
    return variable("RUNNER_ENVIRONMENT") == "self-hosted"


def set_outputs(**flags: bool) -> None:
    """Set the step's outputs. They are only booleans, so no issue text can reach a workflow expression."""
    _append("GITHUB_OUTPUT", "".join(f"{name}={str(flag).lower()}\n" for name, flag in flags.items()))


def add_to_summary(markdown: str) -> None:
    _append("GITHUB_STEP_SUMMARY", f"{markdown}\n\n")


def _append(name: str, text: str) -> None:
    if not (path := variable(name)):
        return
    try:
        with Path(path).open("a", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UnusableInputError(f"{name}: can't write to {path}: {error.strerror}") from None


class Assignment(BaseModel):
    """The work that `run` should do for one issue, or for the watched tests."""

    kind: Literal["triage", "follow-up", "recheck", "watch"]
    number: int
    key: str  # `post` drops the result unless the issue still has this key
    job: Job
    findings: Findings | None = None  # the issue's current verdict, for a follow-up or a recheck
    watch: Watch | None = None
    follow_ups: FollowUpRequest = FollowUpRequest()
    so_far: FollowUpResult = FollowUpResult()  # the results of earlier follow-ups
    command_count: int = 0  # how many commands the issue had when `read` ran
    is_cleared: bool = False  # it may run on a self-hosted runner
    waits: bool = False  # it needs a maintainer's approval first, because the runner is self-hosted

    def __str__(self) -> str:
        return "the watched tests" if self.watch else f"#{self.number}"


class ActionWork(BaseModel):
    """Everything that `read` hands to `run` and `post`. The random `ticket` identifies this workflow run."""

    ticket: str = Field(default_factory=lambda: secrets.token_hex(8), pattern=r"^[0-9a-f]{16}$")
    assignments: list[Assignment] = []
    visits: list[int] = []  # in a scheduled run, the issues that `post` should update
    matrix: Matrix = Matrix()  # the repository's matrix, whose releases the step `prepare` caches


class RunResult(BaseModel):
    """The result of an assignment. It is untrusted, because a stranger's script ran on the same machine."""

    findings: Findings | None = None
    followed: FollowUpResult | None = None
    checked: CheckResult | None = None
    followed_regressions: dict[int, FollowUpResult] = {}  # by index in `checked.regressions`
    moved_to_cpu: bool = False
    objection: str | None = Field(None, max_length=1000)  # why the runner refused the job
    waits: bool = False

    def masked(self) -> "RunResult":
        return RunResult.model_validate(storable_json(self.model_dump(mode="json")))


class WorkFolder:
    """The folder in which the steps pass files to each other."""

    def __init__(self, path: Path) -> None:
        self._work = path / "work.json"
        self._results = path / "results"
        self.artifacts = path / "artifacts"
        self.repository = path / "repository.git"

    def begin(self, work: ActionWork) -> None:
        """Write the work, after deleting any files that an earlier run left on a self-hosted runner."""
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
        """Return the location of the repository's copy that `read` made."""
        if not self.repository.is_dir():
            raise UnusableInputError(f"the step `read` left no copy of {name} in its folder: see its log")
        return GitSource(str(self.repository.absolute()))

    def save_result(self, number: int, result: RunResult) -> None:
        _write(self._results / f"{number}.json", result)

    def result(self, number: int) -> RunResult | None:
        path = self._results / f"{number}.json"
        return _read(path, RunResult) if os.path.lexists(path) else None


def remove(path: Path) -> None:
    """Remove a file or a folder without following symlinks."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _write(path: Path, model: BaseModel) -> None:
    """Write the model as JSON atomically, because the job's time limit can kill us at any moment."""
    draft = path.with_suffix(".draft")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(model.model_dump_json(exclude_defaults=True), encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        raise UnusableInputError(f"can't write to {path.parent}: {error.strerror}") from None


def _read(path: Path, model: type[M]) -> M | None:
    """Load a JSON file. Log a warning and return None if it is missing, a symlink, too large or invalid."""
    if path.is_symlink() or not path.is_file() or path.stat().st_size > MOST_BYTES:
        log.warning("%s is ignored: it is no plain file of at most %d MiB.", path.name, MOST_BYTES >> 20)
        return None
    try:
        return model.model_validate_json(path.read_bytes())
    except ValueError:  # pydantic's message is not logged, because it quotes the untrusted file
        log.warning("%s is ignored: it is not what this step expects.", path.name)
        return None
