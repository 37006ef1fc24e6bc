"""What all the stand-ins of one run share: their kind, the notes, and what the script asks of them."""

from __future__ import annotations

import contextlib
import re
import sys
import weakref
from functools import cached_property
from pathlib import Path
from typing import Any, Iterator

MAKES_TENSORS = re.compile(r"\b(randn?|randn_tensor|zeros|ones|empty|full|normal|from_numpy|Linear)\(")
LOOKS_AT_BLOCKS = re.compile(r"block|cache|layer|group_offload", re.IGNORECASE)
# One factor for all, so that widths which add up still do.
NARROWING = 16


class NoStandInError(Exception):
    """This run tells nothing about the issue."""


@contextlib.contextmanager
def making(what: str) -> Iterator[None]:
    """An error of ours must not pass for the script's."""
    try:
        yield
    except NoStandInError:
        raise
    except Exception as error:
        raise NoStandInError(f"no stand-in for {what} could be made: {error!r}") from error


class Session:
    def __init__(self, mode: str, notes: list[str]) -> None:
        self.mode = mode
        self.notes = notes
        self.guessed = False  # whether a class's defaults serve as a model's options
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    @cached_property
    def script(self) -> str:
        path = getattr(sys.modules["__main__"], "__file__", None)
        return Path(path).read_text(encoding="utf-8") if path else ""

    @cached_property
    def has_own_inputs(self) -> bool:
        return self.mode != "tiny" or bool(MAKES_TENSORS.search(self.script))

    @property
    def depth(self) -> int:
        """A second block shows what recompiles between blocks, but full-sized inputs make it slow."""
        return 1 if self.has_own_inputs and not LOOKS_AT_BLOCKS.search(self.script) else 2

    def mentions(self, number: int) -> bool:
        return bool(re.search(rf"(?<![\w.]){number}(?![\w.])", self.script))

    def width(self, real: int) -> int:
        """Of what passes from an encoder to a denoiser, which the script may make itself."""
        return real if self.has_own_inputs or real < 512 else real // NARROWING
