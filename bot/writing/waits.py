"""Why a piece of work waits, in the words that `status`, `/healthz`, `/runners` and an issue's page share."""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, computed_field

from workers.schema.triage import Device

WorkKind = Literal["job", "follow-up", "pull-request-check", "comment"]
Why = Literal[
    "turn",
    "retry",
    "no-runner",
    "runner-version",
    "author-quota",
    "repository-quota",
    "invalid-config",
    "paused",
    "control-down",
    "pace",
    "github-errors",
    "locked",
    "given-up",
]

NOUNS: dict[WorkKind, str] = {
    "job": "job",
    "follow-up": "follow-up",
    "pull-request-check": "pull request check",
    "comment": "comment",
}
PHRASES: dict[Why, str] = {
    "turn": "waiting in the queue for a {device} runner",
    "retry": "waiting to be tried again after a failed attempt",
    "no-runner": "waiting for a {device} runner, and none is alive",
    "runner-version": "waiting for a {device} runner, and those alive have another version than the bot",
    "author-quota": "held back by the author's daily quota, even while a runner is idle",
    "repository-quota": "held back by the repository's daily quota, even while a runner is idle",
    "invalid-config": "held back by a mistake in the repository's configuration",
    "paused": "held back while posting is paused",
    "control-down": "held back while the bot's control process, its clock or the broker is down",
    "pace": "held back by the pace of writes, or by GitHub's rate limit",
    "github-errors": "held back by GitHub's errors, and being tried again",
    "locked": "held back until the issue is unlocked",
    "given-up": "given up",
}
LACKS_A_RUNNER: tuple[Why, ...] = ("no-runner", "runner-version")
OVER_QUOTA: tuple[Why, ...] = ("author-quota", "repository-quota")
# These last until someone acts.
NEEDS_ATTENTION: tuple[Why, ...] = (*LACKS_A_RUNNER, "invalid-config", "control-down", "given-up")


class Wait(BaseModel):
    repository: str
    number: int  # of the issue or the pull request
    work: WorkKind
    why: Why
    device: Device | None = None  # whose runners would take it
    queued_at: datetime | None = None  # None unless it is in the runners' queue
    detail: str | None = None  # for the operator alone, as it may hold a runner's paths

    @property
    def source(self) -> str:
        return f"{self.repository}#{self.number}"

    @property
    def phrase(self) -> str:
        return PHRASES[self.why].format(device=(self.device or "").upper())

    @property
    def is_queued_job(self) -> bool:
        return self.queued_at is not None and self.work != "pull-request-check"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def reason(self) -> str:
        subject = f"check of pull request {self.source}" if self.work == "pull-request-check" else self.work
        return f"The {subject} {'was' if self.why == 'given-up' else 'is'} {self.phrase}."


def count_by_reason(waits: Iterable[Wait]) -> dict[Why, int]:
    return dict(Counter(wait.why for wait in waits).most_common())


def wait_totals(waits: Iterable[Wait]) -> list[str]:
    """Return a sentence for each reason but the ordinary one, such as '63 jobs held back by ...'."""
    counts = Counter((NOUNS[wait.work], wait.phrase) for wait in waits if wait.why != "turn")
    return [
        f"{count:,} {noun}{'s' if count > 1 else ''} {why}." for (noun, why), count in counts.most_common()
    ]
