"""Shrinks heights, widths and numbers of frames. Equal ones stay equal, and others stay apart."""

from __future__ import annotations

from typing import Any, Collection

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
