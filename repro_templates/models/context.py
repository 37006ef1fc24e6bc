"""What the stand-ins of one run share, and how their own errors are told from the script's.

Where the sandbox finds what the runner fetched from the hub.

Shrinks heights, widths and numbers of frames. Equal ones stay equal, and others stay apart.
"""

from __future__ import annotations

import contextlib
import json
import re
import sys
import traceback
import weakref
from functools import cached_property
from pathlib import Path
from typing import Any, Collection, Iterator

from repro_templates.harness.request import ROOT, Json
from repro_templates.models.live_code import MAKES_TENSORS, LiveCode

SMALL_SIDE = 128
# A multiple of 8, and one: every video autoencoder takes that.
FEW_FRAMES = 9


class Sizes:
    def __init__(self, written: Collection[int] = ()) -> None:
        """No side is shrunk to a number `written` in the script, so a shrunk picture is known as one."""
        self.written = written
        self.sides: dict[int, int] = {}
        self.lengths: dict[int, int] = {}

    def side(self, real: int, multiple: int, *, in_latents: bool, keeps_remainder: bool) -> int:
        """`keeps_remainder`: a UNet takes another path for latents that it can't halve all the way down."""
        small = real
        if real > (SMALL_SIDE if in_latents else SMALL_SIDE // 4):
            # One step past an eighth, or the latents' side would be a power of two like the numbers of
            # channels, and dynamic shapes take equal sizes for one symbol.
            small = (round(real / 8 / multiple) + 1) * multiple + (8 if keeps_remainder and real % 64 else 0)
            small = max(small, 2 * multiple)
        return _assign(self.sides, real, small, multiple, {*self.written} - {real})

    def is_shrunk(self, side: int) -> bool:
        """Whether a picture with this side is one that a pipeline has made."""
        return side in self.sides.values() and side not in self.written

    def frames(self, real: int) -> int:
        return _assign(self.lengths, real, min(real, FEW_FRAMES), FEW_FRAMES - 1, ())


def _assign(given: dict[int, int], real: int, small: int, step: int, avoided: Collection[int]) -> int:
    while real not in given and (small in given.values() or small in avoided):
        small += step
    return given.setdefault(real, small)


def is_picture(value: Any) -> bool:
    return hasattr(value, "getbands")


def resampled(value: Any, height: int, width: int) -> Any:
    """A tensor has its channels first, and an array last."""
    if is_picture(value):
        return value.resize((width, height))
    old_height, old_width = sides_of(value)
    rows = [row * old_height // height for row in range(height)]
    columns = [column * old_width // width for column in range(width)]
    if _channels_last(value):
        return value[..., rows, :, :][..., columns, :]
    return value[..., rows, :][..., columns]


def sides_of(value: Any) -> tuple[int, int]:
    if is_picture(value):
        return value.height, value.width
    height, width = value.shape[-3:-1] if _channels_last(value) else value.shape[-2:]
    return height, width


def _channels_last(value: Any) -> bool:
    return value.ndim > 2 and not hasattr(value, "is_cuda")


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


CONFIGS = Path(f"{ROOT}/hub/configs")
WEIGHTS = Path(f"{ROOT}/hub/weights")


def folder_name(model: str) -> str:
    # No valid id has two dashes in a row.
    return model.replace("/", "--")


def hub_config(model: str, subfolder: str, name: str = "config.json") -> Json | None:
    folder = CONFIGS / folder_name(model)
    # The earliest pipelines keep their components' files at the top.
    for path in (folder / subfolder / name, folder / name):
        if path.is_file():
            config = json.loads(path.read_bytes())
            return config if isinstance(config, dict) else None
    return None
