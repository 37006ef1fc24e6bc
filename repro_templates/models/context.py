"""What all stand-ins in a run share: the mode, the shrunk image sizes, and the hub's files."""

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

# The runner mounts the files that it fetched from the hub here.
CONFIGS = Path(f"{ROOT}/hub/configs")
WEIGHTS = Path(f"{ROOT}/hub/weights")
SMALL_SIDE = 128
FEW_FRAMES = 9  # every video autoencoder accepts a multiple of 8, plus one
# Matches a name by which a script looks at a model's blocks. torch's own names and keyword arguments don't
# count, because a workaround may add them.
LOOKS_AT_BLOCKS = r"(?i)^(?!torch\b).*(block|cache|layer|group_offload)[^=]*$"
NARROWING = 16  # all widths are divided by the same factor, so that widths which add up still do
# Matches errors that the real model might not raise, with its full sizes, real values and GPU kernels.
MISFIT = re.compile(
    r"shape|\bsizes?\b|dimension|channels|divisible|broadcast|out of (range|bounds)"
    r"|\bmeta\b|\bHalf\b|stand-in-",
    re.IGNORECASE,
)
OUR_FOLDER = str(Path(__file__).parent)


class Sizes:
    """A map from real heights, widths and frame counts to small ones. Distinct sizes stay distinct."""

    def __init__(self, written: Collection[int] = ()) -> None:
        # No side is shrunk to a number that is written in the script, so a shrunk image can be recognised.
        self.written = written
        self.sides: dict[int, int] = {}
        self.lengths: dict[int, int] = {}

    def side(self, real: int, multiple: int, *, in_latents: bool, keeps_remainder: bool) -> int:
        """Return the small height or width, a multiple of `multiple`, that replaces `real`.

        With `keeps_remainder`, a size that a UNet can't halve all the way down stays so, as it takes another
        path.
        """
        small = real
        if real > (SMALL_SIDE if in_latents else SMALL_SIDE // 4):
            # Go one step past an eighth. Otherwise the latents' side would be a power of two, like the
            # channel counts, and dynamic shapes would give equal sizes the same symbol.
            small = (round(real / 8 / multiple) + 1) * multiple + (8 if keeps_remainder and real % 64 else 0)
            small = max(small, 2 * multiple)
        return _assign(self.sides, real, small, multiple, {*self.written} - {real})

    def is_shrunk(self, side: int) -> bool:
        """Return whether this side is a result of shrinking, as in an image that a pipeline made."""
        return side in self.sides.values() and side not in self.written

    def frames(self, real: int) -> int:
        return _assign(self.lengths, real, min(real, FEW_FRAMES), FEW_FRAMES - 1, ())


def _assign(given: dict[int, int], real: int, small: int, step: int, avoided: Collection[int]) -> int:
    """Give `real` the first free size from `small` upwards, unless it has one, and return its size."""
    while real not in given and (small in given.values() or small in avoided):
        small += step
    return given.setdefault(real, small)


def is_picture(value: Any) -> bool:
    return hasattr(value, "getbands")


def resampled(value: Any, height: int, width: int) -> Any:
    """Resize a PIL image, a channels-first tensor or a channels-last array."""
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


class NoStandInError(Exception):
    """No stand-in could be made, or it doesn't fit the script, so the run says nothing about the issue."""


@contextlib.contextmanager
def making(what: str) -> Iterator[None]:
    """Turn any error in the block into a NoStandInError, so that it isn't taken for the script's own."""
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
        self.guessed = False  # whether a model's config was guessed from its class's defaults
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
        """Whether inputs keep their real sizes: the mode isn't "tiny", or the script makes tensors."""
        return self.mode != "tiny" or self.script.uses(rf"\.{MAKES_TENSORS}$")

    @property
    def depth(self) -> int:
        """How many blocks to keep: one if `has_own_inputs` and the script doesn't name blocks, else two.

        Two show recompiles between blocks, but are slow on full-size inputs.
        """
        return 1 if self.has_own_inputs and not self.script.uses(LOOKS_AT_BLOCKS) else 2

    @property
    def uses_diffusers(self) -> bool:
        return self.script.uses(r"^diffusers\.")

    def width(self, real: int) -> int:
        """Return `real` divided by NARROWING, as the width of an encoder's output.

        The width stays `real` if it is below 512, or if `has_own_inputs` is true.
        """
        return real if self.has_own_inputs or real < 512 else real // NARROWING


def blamed(context: StandInContext, error: BaseException) -> BaseException:
    """Return a NoStandInError if a stand-in may have caused the error, or else the error itself."""
    if isinstance(error, (NoStandInError, ImportError)) or not isinstance(error, Exception):
        return error
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    # A TypeError from our wrapper may only mean that the script called it with wrong arguments.
    is_ours = raised_in.startswith(OUR_FOLDER) and not isinstance(error, TypeError)
    is_suspect = context.mode != "real" and context.notes and (context.guessed or MISFIT.search(str(error)))
    if not (is_ours or is_suspect):
        return error
    replacement = NoStandInError(f"the stand-in may not fit the script: {error!r}")
    return replacement.with_traceback(error.__traceback__)


def folder_name(model: str) -> str:
    # No valid id has two dashes in a row.
    return model.replace("/", "--")


def hub_config(model: str, subfolder: str, name: str = "config.json") -> Json | None:
    """Read a config that the runner fetched from the hub, or return None. Nothing is downloaded."""
    folder = CONFIGS / folder_name(model)
    # The earliest pipelines keep their components' files at the top.
    for path in (folder / subfolder / name, folder / name):
        if path.is_file():
            config = json.loads(path.read_bytes())
            return config if isinstance(config, dict) else None
    return None
