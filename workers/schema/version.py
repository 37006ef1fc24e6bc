"""The version that a runner and the bot must share: the release, and a digest of their messages' fields."""

import hashlib
from collections.abc import Iterator
from functools import cache
from importlib import metadata

from pydantic import TypeAdapter

from workers.schema.follow_up import FollowUpResult
from workers.schema.protocol import AttemptFailure, Claim, ClaimRequest, Heartbeat, PresenceReply
from workers.schema.sweep import CheckResult, Round
from workers.schema.triage import Findings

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
