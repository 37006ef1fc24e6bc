"""What a runner and the bot say to each other about the work, beside the messages proper.

The version that a runner and the bot must share: the release, and a digest of their messages' fields.
"""

import hashlib
from collections.abc import Iterator
from functools import cache
from importlib import metadata
from typing import Annotated

from pydantic import StringConstraints, TypeAdapter

from workers.schema.follow_up import FollowUp, FollowUpResult
from workers.schema.sweep import CheckResult, Round
from workers.schema.triage import Device, Findings, Job, Message, Trial

Word = Annotated[str, StringConstraints(pattern=r"^[!-~]{1,100}$")]


class Presence(Message):
    """A runner's sign of life."""

    name: Word  # for the operator; the token alone says who may claim
    device: Device
    idle: bool = False


class PresenceReply(Message):
    beat_seconds: float


class ClaimRequest(Presence):
    key: Word  # new for each claim, so that one can be repeated


class Claim(Message):
    """The bot's answer to the runner that gets a job."""

    job_id: int
    delivery: str | None  # for the log
    attempt: int
    job: Job
    known: list[Trial]  # from earlier attempts, or from the job before
    beat_seconds: float
    follow_up: FollowUp | None = None  # if the job has its verdict, and this is what comes after

    def __str__(self) -> str:
        return f"delivery {self.delivery}, job {self.job_id}"


class Heartbeat(Message):
    step: str | None = None


class AttemptFailure(Message):
    """Why an attempt gave no findings."""

    reason: str
    retry: bool  # False when the job asks for what can't be had; then the issue is told the reason


HEADER = "X-Compile-Triage-Version"
Exchanged = (
    ClaimRequest
    | PresenceReply
    | Claim
    | Heartbeat
    | Findings
    | FollowUpResult
    | AttemptFailure
    | Round
    | CheckResult
)


@cache
def our_version() -> str:
    """The digest tells apart the commits between two releases, which people install from a clone."""
    words = sorted(_words_in(TypeAdapter(Exchanged).json_schema()))
    return f"{metadata.version('compile-triage')}+{hashlib.sha256(repr(words).encode()).hexdigest()[:8]}"


def _words_in(schema: object) -> Iterator[str]:
    """Fields' names and literal values alone: the rest of a schema varies with pydantic's release."""
    if isinstance(schema, list):
        for part in schema:
            yield from _words_in(part)
    elif isinstance(schema, dict):
        yield from schema.get("properties", ())
        yield from map(str, [schema["const"]] if "const" in schema else schema.get("enum", ()))
        for part in schema.values():
            yield from _words_in(part)
