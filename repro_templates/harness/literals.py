"""Turns the values that a script passes around into code that builds similar ones, for the minimiser."""

from __future__ import annotations

import json
import sys
from collections import Counter
from typing import Any, Callable

from repro_templates.harness.request import TEXT_LENGTH, Json

RECORDED_VALUES = "Recorded values: "  # the prefix of the printed line that holds the values
MOST_ITEMS, MOST_VISITS, LONGEST_TEXT = 8, 3, 60
BRACKETS = {"list": "[%s]", "tuple": "(%s)", "set": "{%s}", "dict": "{%s}"}


class ValueRecorder:
    """A record of the first few distinct arguments at each site in a script.

    A site's values from its visit number `failing_visit` are always kept, and come first.
    """

    def __init__(self, failing_visit: int) -> None:
        self.failing_visit = failing_visit
        self.visits: Counter[int] = Counter()
        self.sites: dict[int, list[Json]] = {}

    def note(self, site: int, /, *args: Any, **kwargs: Any) -> None:
        seen, visit = self.sites.setdefault(site, []), self.visits[site]
        self.visits[site] += 1
        if visit != self.failing_visit and len(seen) >= MOST_VISITS:
            return
        values = {"args": list(map(literal, args)), "keywords": {k: literal(v) for k, v in kwargs.items()}}
        if visit == self.failing_visit:
            seen[:] = [values, *(other for other in seen if other != values)]
        elif values not in seen:
            seen.append(values)

    def noting(self, site: int, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self.note(site, *args, **kwargs)
            return function(*args, **kwargs)

        return call

    def report(self) -> str:
        """Return the values as one line, with as many visits as fit in the output that leaves the sandbox."""
        for visits in range(MOST_VISITS, 0, -1):
            line = RECORDED_VALUES + json.dumps({site: seen[:visits] for site, seen in self.sites.items()})
            if len(line) < TEXT_LENGTH - 2:
                return line
        return ""


def literal(value: Any, depth: int = 3) -> str | None:
    """Return code for an equal value, or for a tensor of the same shape and dtype, or else None."""
    torch = sys.modules.get("torch")
    if value is None or type(value) in (bool, int, float, str) or (torch and type(value) is torch.dtype):
        return repr(value) if len(repr(value)) <= LONGEST_TEXT else None
    if torch and type(value) in (torch.Tensor, torch.nn.Parameter):
        return _tensor(value, torch)
    if type(value) in (list, tuple, set, dict) and depth and len(value) <= MOST_ITEMS:
        return _container(value, depth - 1)
    return None


def _container(value: Any, depth: int) -> str | None:
    is_a_dict = isinstance(value, dict)
    rows = [[literal(part, depth) for part in row] for row in (value.items() if is_a_dict else zip(value))]
    if any(None in row for row in rows):
        return None
    items = "".join(f"{': '.join(map(str, row))}, " for row in rows)
    if isinstance(value, set) and not value:
        return "set()"
    return BRACKETS[type(value).__name__] % items


def _tensor(tensor: Any, torch: Any) -> str | None:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return None
    shape, usual = tuple(tensor.shape), torch.int64
    if tensor.is_floating_point() or tensor.is_complex():
        function, arguments, usual = "randn", [*map(str, shape)] or ["()"], torch.float32
    elif 0 < tensor.numel() <= MOST_ITEMS:
        function, arguments = "tensor", [str(tensor.tolist())]
    else:
        low, high = (int(tensor.min()), int(tensor.max())) if tensor.numel() else (0, 0)
        function, arguments = "randint", [str(low), str(high + 1), str(shape)]
    if tensor.dtype != usual:
        arguments.append(f"dtype={tensor.dtype}")
    if tensor.device.type != "cpu":
        arguments.append(f"device={tensor.device.type!r}")
    if tensor.requires_grad:
        arguments.append("requires_grad=True")
    return f"torch.{function}({', '.join(arguments)})"
