"""What the runner asks of the harness."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Dict

Json = Dict[str, Any]

# The runner refuses longer names and texts.
NAME_LENGTH = 300
TEXT_LENGTH = 4000


@dataclass(frozen=True)
class Request:
    script: str  # its path
    seconds: float
    device: str = "cpu"
    arguments: Json = field(default_factory=dict)  # forced on every torch.compile
    settings: Json = field(default_factory=dict)
