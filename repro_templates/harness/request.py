"""What the runner asks of the harness."""

from __future__ import annotations

import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Dict

Json = Dict[str, Any]

# The runner refuses longer names and texts.
NAME_LENGTH = 300
TEXT_LENGTH = 4000
# Priming's exit status where Inductor itself doesn't work.
INDUCTOR_FAILED = 3
COUNT_OF_GRAPHS = re.compile(r"\b(frame_count|unique_graphs|graph_break)\b")


@dataclass(frozen=True)
class Request:
    source: str
    seconds: float
    output_bytes: int
    share_imports: bool = False  # whether the runs may all fork from one import of torch
    models: str | None = None  # the kind of stand-in for hub models
    arguments: Json = field(default_factory=dict)  # forced on every torch.compile
    settings: Json = field(default_factory=dict)
    uncompiled: str | None = None  # a function of the script to keep out of the graph
    subsystem: str | None = None  # of torch's compiler bisector, switched off after `keep` applications
    keep: int = 0

    @property
    def script(self) -> str:
        return str(Path(tempfile.gettempdir(), "job", "repro.py"))
