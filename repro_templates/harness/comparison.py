"""Holds a compiled run against an eager one, call by call."""

from __future__ import annotations

from typing import Any, Iterator

from repro_templates.harness.closeness import Difference, Precision, difference, precision_of
from repro_templates.harness.request import TEXT_LENGTH, Json
from repro_templates.harness.snapshots import Call, TensorCopy

RANKS = ["identical", "rounding", "shapes-only", "unclear", "different"]
CLOSE = RANKS[:2]


def compare_runs(
    source: str, eager: list[Call], compiled: list[Call], twin: list[Call] | None = None
) -> Json:
    dtypes = {v.dtype for call in eager for v in call.results.values() if isinstance(v, TensorCopy)}
    precision = precision_of(" ".join([source, *dtypes]))
    # A script that asks whether it is being compiled differs on purpose.
    comparable = "is_compiling" not in source and "is_dynamo_compiling" not in source
    worst = Difference("identical")
    for expected, got, again in zip(eager, compiled, twin or eager):
        if got.raised and not expected.raised:
            break
        # Inductor draws other random numbers than eager, for this call and for all after it.
        comparable &= not expected.random and expected.line == got.line
        found = max(
            _differences(expected, got, again, precision, comparable),
            key=lambda each: RANKS.index(each.result),
            default=worst,
        )
        if found.result == "unclear" and worst.result == "rounding":
            break  # rounding that grows from step to step
        if found.result in ("unclear", "different"):
            detail = found.detail[:TEXT_LENGTH]
            return {"result": found.result, "aspect": found.aspect, "detail": detail, "script_line": got.line}
        worst = max(worst, found, key=lambda each: RANKS.index(each.result))
    return {"result": worst.result}


def _differences(
    expected: Call, got: Call, again: Call, precision: Precision, comparable: bool
) -> Iterator[Difference]:
    if expected.line != got.line or not _agree(expected.inputs, got.inputs, precision):
        yield Difference("shapes-only")
    elif expected.raised and not got.raised:
        result = "different" if comparable and again.raised else "unclear"
        yield Difference(result, "exception", f"eager raises {expected.raised}, compiled raises nothing")
    elif expected.results.keys() != got.results.keys():
        name = min(expected.results.keys() ^ got.results.keys())
        side = "eager" if name in expected.results else "compiled"
        result = "different" if comparable and expected.results.keys() == again.results.keys() else "unclear"
        yield Difference(result, "structure", f"{name}: only the {side} run has it")
    elif expected.line and not expected.raised and all(each is None for each in expected.results.values()):
        yield Difference("shapes-only")  # all that it does, such as an optimizer's step, is out of sight
    else:
        for name, value in expected.results.items():
            found = difference(value, got.results[name], precision)
            steady = comparable and (
                again is expected or difference(value, again.results.get(name), precision).result in CLOSE
            )
            if steady or found.result == "identical" or found.aspect == "dtype":
                yield Difference(found.result, found.aspect, f"{name}: {found.detail}")
            elif found.aspect == "shape":
                yield Difference("unclear", "shape", f"{name}: {found.detail}")
            else:
                yield Difference("shapes-only")


def _agree(expected: dict[str, Any], got: dict[str, Any], precision: Precision) -> bool:
    return expected.keys() == got.keys() and all(
        difference(value, got[name], precision).result in RANKS[:3] for name, value in expected.items()
    )
