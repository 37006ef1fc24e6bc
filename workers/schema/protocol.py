"""The messages with which a runner claims work from the bot, and the version that both must share."""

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
    """A runner's regular message that it is alive."""

    name: Word  # Only for display. The token decides who may claim work.
    device: Device
    idle: bool = False


class PresenceReply(Message):
    beat_seconds: float  # how long to wait before the next `Presence`


class ClaimRequest(Presence):
    key: Word  # unique to each claim, so that the request is safe to retry


class Claim(Message):
    """The bot's reply that gives a job to a runner."""

    job_id: int
    delivery: str | None  # the id of the webhook delivery that started the job, for the log
    attempt: int
    job: Job
    known: list[Trial]  # trials that need not run again, from earlier attempts or the previous job
    beat_seconds: float  # the interval between heartbeats
    follow_up: FollowUp | None = None  # set if the job already has a verdict, and the work is a follow-up

    def __str__(self) -> str:
        return f"delivery {self.delivery}, job {self.job_id}"


class Heartbeat(Message):
    step: str | None = None


class AttemptFailure(Message):
    """A runner's report that an attempt ended without a result."""

    reason: str
    retry: bool  # False if the job can never succeed. The reason is then posted on the issue.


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
    """Return the package's version plus a hash of the messages' fields.

    The hash distinguishes installs from different commits between two releases.
    """
    words = sorted(_words_in(TypeAdapter(Exchanged).json_schema()))
    return f"{metadata.version('compile-triage')}+{hashlib.sha256(repr(words).encode()).hexdigest()[:8]}"


def _words_in(schema: object) -> Iterator[str]:
    """Yield a JSON schema's field names and literal values. The rest of it varies with pydantic's version."""
    if isinstance(schema, list):
        for part in schema:
            yield from _words_in(part)
    elif isinstance(schema, dict):
        yield from schema.get("properties", ())
        yield from map(str, [schema["const"]] if "const" in schema else schema.get("enum", ()))
        for part in schema.values():
            yield from _words_in(part)
