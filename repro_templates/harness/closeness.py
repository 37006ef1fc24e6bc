"""Decides whether two values differ by rounding or by a bug. A difference in between is "unclear"."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Collection

import torch

from repro_templates.harness.recording import TensorCopy

# Compiled may be this many times further from float64 than eager is, as in `torch._dynamo.utils.same`.
ROUNDING_FACTOR = 3
WRONG_FACTOR = 5  # past this many times, compiled is wrong
# Biased rounding adds up to more than random jitter does, but not to this many times as much.
MOST_PAST_JITTER = 1000
# Without a float64 run, this is added to each value's size, since a result that should be zero is all noise.
SMALLEST_SIZE = 0.1
# Without a float64 run, this share of elements must be wrong, since rounding can flip an argmax or a floor.
RARE = 0.01


@dataclass(frozen=True)
class Precision:
    """The tolerances of one dtype, as errors relative to the size of the values."""

    floor: float  # an error against float64 that is always allowed, as eager may be exact by luck
    rounding: float  # without a float64 run, an error up to this is rounding
    wrong: float  # without a float64 run, an error past this is a bug


DOUBLE = Precision(1e-10, 1e-9, 1e-4)
SINGLE = Precision(1e-4, 1e-4, 1e-2)
HALF = Precision(1e-3, 1e-2, 0.2)
BFLOAT = Precision(4e-3, 8e-2, 0.5)
PRECISIONS = {"float64": DOUBLE, "complex128": DOUBLE, "float16": HALF, "complex32": HALF, "bfloat16": BFLOAT}


@dataclass(frozen=True)
class Difference:
    result: str  # "identical", "rounding", "shapes-only" (no values to judge), "unclear" or "different"
    aspect: str | None = None
    detail: str = ""
    errors: tuple[float, float] | None = None  # the largest errors of eager and of compiled, against float64
    subject: str | None = None  # the path of the value, such as `result[0]`


@dataclass(frozen=True)
class Reference:
    """One value as the float64 run and the jitter runs computed it."""

    exact: Any
    jittered: list[Any] = field(default_factory=list)
    has_drifted: bool = False  # whether the two runs' inputs already differ, so only gross errors count


def difference(
    eager: Any, compiled: Any, dtypes: Collection[str], reference: Reference | None = None
) -> Difference:
    """Compare one eager value with the compiled one. `dtypes` are all the dtypes that the call used."""
    if isinstance(eager, TensorCopy) and isinstance(compiled, TensorCopy):
        return _between_copies(eager, compiled, dtypes, reference)
    if _plain(eager) == _plain(compiled):
        return Difference("identical")
    return Difference("different", "value", f"eager gives {show(eager)}, compiled gives {show(compiled)}")


def show(value: Any) -> str:
    return "a tensor" if isinstance(_plain(value), TensorCopy) else repr(_plain(value))[:200]


def _plain(value: Any) -> Any:
    is_number = isinstance(value, TensorCopy) and value.dtype in ("float", "complex")
    return value.values.item() if is_number else value


def _precision(dtypes: Collection[str]) -> Precision:
    """Return the tolerances of the least precise floating-point dtype among `dtypes`."""
    names = [dtype.rpartition(".")[2] for dtype in dtypes if dtype.startswith("torch.")]
    inexact = [name for name in names if "float" in name or "complex" in name]
    found = [BFLOAT if "float8" in name else PRECISIONS.get(name, SINGLE) for name in inexact]
    return max(found, key=lambda tolerance: tolerance.wrong, default=SINGLE)


def _between_copies(
    eager: TensorCopy, compiled: TensorCopy, dtypes: Collection[str], reference: Reference | None
) -> Difference:
    if eager.dtype != compiled.dtype:
        return Difference("different", "dtype", f"eager gives {eager.dtype}, compiled gives {compiled.dtype}")
    if eager.values is None or compiled.values is None:
        return Difference("shapes-only")
    if eager.shape != compiled.shape:
        detail = f"eager gives shape {list(eager.shape)}, compiled gives {list(compiled.shape)}"
        return Difference("different", "shape", detail)
    if len(eager.values) != len(compiled.values):
        return Difference("shapes-only")
    expected, got = _widened(eager.values), _widened(compiled.values)
    unequal = ~equal_elements(expected, got)
    if not unequal.any():
        return Difference("identical")
    precision = _precision([*dtypes, eager.dtype])
    guessed = _by_dtypes(expected, got, unequal, precision)
    if reference is None:
        return guessed
    # The float64 run measures the error of low-precision intermediates, so the result's dtype sets the floor.
    floor = DOUBLE.floor if precision is DOUBLE else max(SINGLE.floor, _precision([eager.dtype]).floor)
    found = _by_float64(expected, got, unequal, _with_overflows(reference, eager), floor)
    if reference.has_drifted and guessed.result != "different":
        return replace(found, result="rounding")
    if (
        found.result == "rounding"
        and guessed.result == "different"
        and not _is_sensitive(expected, reference)
    ):
        return replace(found, result="unclear")
    if found.result == "different" and not reference.jittered and guessed.result != "different":
        return replace(found, result="unclear")
    return found


def _is_sensitive(eager: Any, reference: Reference) -> bool:
    """Return whether rounding could explain eager's distance from float64, judging by the jitter runs.

    Assume that it could for integers and for values that aren't finite.
    """
    if not is_inexact(eager) or not eager.isfinite().all():  # jitter can't measure a tie or an overflow
        return True
    spreads = [float(_distance(values, reference.exact).max()) for values in reference.jittered]
    return float(_distance(eager, reference.exact).max()) <= MOST_PAST_JITTER * max(spreads, default=0)


def _with_overflows(reference: Reference, eager: TensorCopy) -> Reference:
    """Return the reference with infinity wherever a value is too large for the result's own dtype."""

    def clipped(values: Any) -> Any:
        narrow = _widened(values.to(eager.values.dtype))
        return torch.where(narrow.isfinite(), _widened(values), narrow)

    return Reference(clipped(reference.exact), [clipped(values) for values in reference.jittered])


def _by_float64(eager: Any, compiled: Any, unequal: Any, reference: Reference, floor: float) -> Difference:
    """Judge compiled by its distance from float64, relative to that of eager and of the jitter runs."""
    # Where float64 is not finite but eager is, it has taken another path, so trust eager instead.
    exact = torch.where(eager.isfinite() & ~reference.exact.isfinite(), eager, reference.exact)
    eager_error = _distance(eager, exact).masked_fill(~unequal, 0)
    error = _distance(compiled, exact).masked_fill(~unequal, 0)
    noises = [eager_error, *(_distance(values, exact) for values in reference.jittered)]
    if is_inexact(eager):
        ratio = _excess(error, torch.stack(noises).amax(0), _sizes(exact, unequal), floor)
    else:
        # An index or a mask is right or wrong, and rounding may decide a tie either way.
        ratio = int(error.count_nonzero()) / max(1e-9, *(int(noise.count_nonzero()) for noise in noises))
    worst = int((error if ratio > ROUNDING_FACTOR else _distance(eager, compiled)).argmax())
    errors = float(eager_error.max()), float(error.max())
    detail = (
        f"{_example(eager, compiled, unequal, worst)}, where float64 gives {_number(exact[worst])}. "
        f"Against float64, eager is off by up to {errors[0]:.3g} and compiled by up to {errors[1]:.3g}"
    )
    if ratio <= ROUNDING_FACTOR:
        return Difference("rounding", "value", detail, errors)
    return Difference("different" if ratio > WRONG_FACTOR else "unclear", "value", detail, errors)


def _excess(error: Any, noise: Any, sizes: Any, floor: float) -> float:
    """Return the ratio of the error to the noise, by their maxima or their medians, whichever is larger."""
    # Compiled code keeps intermediates in float32, and so may escape eager's overflows.
    judged = noise.isfinite() & sizes.isfinite()
    if not judged.any():
        return 0
    error, noise = (error / sizes)[judged], (noise / sizes)[judged]
    # Use the median too, so that one noisy element, such as a floor's, can't excuse all the others.
    norms = [torch.max, torch.median] if len(error) >= 16 else [torch.max]
    return max(float((norm(error) - floor).clamp(min=0) / norm(noise).clamp(min=1e-300)) for norm in norms)


def _by_dtypes(eager: Any, compiled: Any, unequal: Any, precision: Precision) -> Difference:
    """Judge compiled against eager with fixed tolerances, for when there is no float64 run."""
    wrong = unequal
    if is_inexact(eager):
        sizes, gap = _sizes(eager, unequal), _distance(eager, compiled)
        if (gap <= precision.rounding * sizes).all():
            return Difference("rounding", "value", _example(eager, compiled, unequal, int(gap.argmax())))
        if (gap <= precision.rounding * (sizes + SMALLEST_SIZE)).all():
            return Difference("shapes-only", "value")
        wrong = gap > precision.wrong * (sizes + SMALLEST_SIZE)
        if precision in (HALF, BFLOAT):
            wrong &= eager.isfinite()
    detail = _example(eager, compiled, unequal, int((wrong if wrong.any() else unequal).nonzero()[0]))
    return Difference("different" if wrong.double().mean() >= RARE else "unclear", "value", detail)


def _sizes(values: Any, unequal: Any) -> Any:
    # Add the median of the differing values, not the mean: a mask's -1e9 would make every error look small.
    magnitude = values.abs().nan_to_num(0, 0, 0)
    typical = magnitude[unequal].median()
    return (magnitude + (typical if typical > 0 else magnitude.mean())).clamp(min=1e-30)


def _example(eager: Any, compiled: Any, unequal: Any, place: int) -> str:
    return (
        f"{int(unequal.sum())} of {len(eager)} values differ; "
        f"for one, eager gives {_number(eager[place])} and compiled gives {_number(compiled[place])}"
    )


def _number(element: Any) -> str:
    value = element.item()
    return f"{value:.9g}" if isinstance(value, (float, complex)) else str(value)


def _distance(one: Any, other: Any) -> Any:
    gap = (one - other if is_inexact(one) else one.double() - other.double()).abs()
    gap = gap.nan_to_num(float("inf"), float("inf"))
    return (gap if is_inexact(one) else gap.clamp(min=1)).masked_fill(equal_elements(one, other), 0)


def equal_elements(one: Any, other: Any) -> Any:
    """Compare two tensors element by element, counting NaN as equal to NaN."""
    return (one == other) | ((one != one) & (other != other))


def _widened(values: Any) -> Any:
    if not is_inexact(values):
        return values
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def is_inexact(values: Any) -> bool:
    return bool(values.is_floating_point() or values.is_complex())
