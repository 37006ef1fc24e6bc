"""What the stand-ins of one run share, and how their own errors are told from the script's."""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
import weakref
from functools import cached_property
from pathlib import Path
from typing import Any, Iterator

from repro_templates.models.diffusion.sizes import Sizes
from repro_templates.models.live_code import MAKES_TENSORS, LiveCode

# Neither torch's own names nor options, which a workaround may add.
LOOKS_AT_BLOCKS = r"(?i)^(?!torch\b).*(block|cache|layer|group_offload)[^=]*$"
# One factor for all, so that widths which add up still do.
NARROWING = 16
# The real model has other sizes, more blocks, its values, and a GPU's kernels.
MISFIT = re.compile(
    r"shape|\bsizes?\b|dimension|channels|divisible|broadcast|out of (range|bounds)"
    r"|\bmeta\b|\bHalf\b|stand-in-",
    re.IGNORECASE,
)
OURS = str(Path(__file__).parent)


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


class StandInContext:
    def __init__(self, mode: str, notes: list[str]) -> None:
        self.mode = mode
        self.notes = notes
        self.guessed = False  # whether a class's defaults serve as a model's options
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)

    @cached_property
    def script(self) -> LiveCode:
        path = getattr(sys.modules["__main__"], "__file__", None)
        return LiveCode(Path(path).read_text(encoding="utf-8") if path else "")

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes(self.script.given_numbers)

    @cached_property
    def has_own_inputs(self) -> bool:
        return self.mode != "tiny" or self.script.uses(rf"\.{MAKES_TENSORS}$")

    @property
    def depth(self) -> int:
        """A second block shows what recompiles between blocks, but full-sized inputs make it slow."""
        return 1 if self.has_own_inputs and not self.script.uses(LOOKS_AT_BLOCKS) else 2

    @property
    def uses_diffusers(self) -> bool:
        return self.script.uses(r"^diffusers\.")

    def width(self, real: int) -> int:
        """Of what passes from an encoder to a denoiser, which the script may make itself."""
        return real if self.has_own_inputs or real < 512 else real // NARROWING


def blamed(session: StandInContext, error: BaseException) -> BaseException:
    """The error itself, or a NoStandInError in its place."""
    if isinstance(error, (NoStandInError, ImportError)) or not isinstance(error, Exception):
        return error
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    # A wrapper of ours is the last frame of a call with wrong arguments, too.
    is_ours = raised_in.startswith(OURS) and not isinstance(error, TypeError)
    is_suspect = session.mode != "real" and session.notes and (session.guessed or MISFIT.search(str(error)))
    if not (is_ours or is_suspect):
        return error
    return NoStandInError(f"the stand-in may not fit the script: {error!r}").with_traceback(
        error.__traceback__
    )
