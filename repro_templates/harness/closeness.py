"""Whether two values differ by rounding or by a bug. Between the two lies a band that says neither."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

from repro_templates.harness.snapshots import TensorCopy


@dataclass(frozen=True)
class Precision:
    """Errors as a share of the values' size: up to `rounding` is no bug, past `wrong` is one."""

    rounding: float
    wrong: float


DOUBLE = Precision(1e-9, 1e-4)
SINGLE = Precision(1e-4, 1e-2)
HALF = Precision(1e-2, 0.2)
BFLOAT = Precision(8e-2, 0.5)
# A result that should be zero is rounding noise alone. So tiny values are never called wrong, or right.
SMALLEST_SIZE = 0.1
# Rounding flips an argmax or a floor here and there. It doesn't flip one element in a hundred.
RARE = 0.01


@dataclass(frozen=True)
class Difference:
    result: str
    aspect: str | None = None
    detail: str = ""


def precision_of(text: str) -> Precision:
    """The coarsest arithmetic that a script or its dtypes mention: any result may have been through it."""
    if re.search(r"bfloat16|bf16|float8|autocast|[\"']medium[\"']", text):
        return BFLOAT
    if re.search(r"float16|fp16|half|tf32|matmul_precision|cuda", text):
        return HALF
    return DOUBLE if "float64" in text and not re.search(r"float32|complex64|float\b", text) else SINGLE


def difference(eager: Any, compiled: Any, precision: Precision) -> Difference:
    if isinstance(eager, TensorCopy) and isinstance(compiled, TensorCopy):
        return _between_tensors(eager, compiled, precision)
    if type(eager) is type(compiled) and isinstance(eager, (float, complex)):
        pair = (torch.tensor([value], dtype=torch.complex128) for value in (eager, compiled))
        return _between_values(next(pair), next(pair), precision)
    if eager == compiled:
        return Difference("identical")
    return Difference("different", "value", f"eager gives {_show(eager)}, compiled gives {_show(compiled)}")


def _show(value: Any) -> str:
    return "a tensor" if isinstance(value, TensorCopy) else repr(value)[:200]


def _between_tensors(eager: TensorCopy, compiled: TensorCopy, precision: Precision) -> Difference:
    if eager.dtype != compiled.dtype:
        return Difference("different", "dtype", f"eager gives {eager.dtype}, compiled gives {compiled.dtype}")
    if eager.values is None or compiled.values is None:
        return Difference("shapes-only")
    if eager.shape != compiled.shape:
        detail = f"eager gives shape {list(eager.shape)}, compiled gives {list(compiled.shape)}"
        return Difference("different", "shape", detail)
    if len(eager.values) != len(compiled.values):
        return Difference("shapes-only")
    return _between_values(eager.values, compiled.values, precision)


def _between_values(eager: Any, compiled: Any, precision: Precision) -> Difference:
    inexact = eager.is_floating_point() or eager.is_complex()
    if inexact:
        wide = torch.complex128 if eager.is_complex() else torch.float64
        eager, compiled = eager.to(wide), compiled.to(wide)
    unequal = (eager != compiled) & ~((eager != eager) & (compiled != compiled))
    if not unequal.any():
        return Difference("identical")
    wrong = unequal
    if inexact:
        # The median of those that differ: a mask's -1e9 must not make every error look small.
        magnitude = eager.abs().nan_to_num(0, 0, 0)
        size = magnitude + magnitude[unequal].median()
        gap = (eager - compiled).abs().nan_to_num(float("inf")).masked_fill(~unequal, 0)
        if (gap <= precision.rounding * size).all():
            return Difference("rounding")
        if (gap <= precision.rounding * (size + SMALLEST_SIZE)).all():
            return Difference("shapes-only")
        wrong = gap > precision.wrong * (size + SMALLEST_SIZE)
        if precision in (HALF, BFLOAT):
            # Compiled code keeps intermediates in float32, and so escapes eager's overflows.
            wrong &= eager.isfinite()
    first = int((wrong if wrong.any() else unequal).nonzero()[0])
    values = [
        value.real if not value.imag else value for value in (eager[first].item(), compiled[first].item())
    ]
    detail = (
        f"{int(unequal.sum())} of {len(eager)} values differ; "
        f"for one, eager gives {values[0]} and compiled gives {values[1]}"
    )
    return Difference("different" if wrong.double().mean() >= RARE else "unclear", "value", detail)
