"""The control for traced code that has no guards: trace it again at the call that failed.

An exported program holds only for the inputs and the state that it was traced with, and Dynamo doesn't guard
what a function marked `allow_in_graph` reads. If a new trace agrees with eager, the old one was only stale.
"""

from __future__ import annotations

import copy
import sys
from typing import Any, Callable

from repro_templates.harness.request import Json

UNGUARDED_DECORATORS = ("allow_in_graph", "assume_constant_result")
# Takes a call's `args` and `kwargs`, and returns a program that is traced for them.
Retrace = Callable[[Any, Any], Any]


def suspect_call(compiled: Json, comparison: Json) -> int | None:
    """Return the first call that ran and then raised or gave another result. A failure to compile is none."""
    calls = [error["call"] for error in compiled.get("call_errors", ()) if error["stage"] == "runtime"]
    if comparison.get("result") in ("different", "unclear") and comparison.get("call") is not None:
        calls.append(comparison["call"])
    return min(calls, default=None)


def copy_of_inputs(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Copy each tensor by itself, so that tracing neither changes an input nor joins two of them."""
    from torch.utils._pytree import tree_map_only

    copies: tuple[Any, Any] = tree_map_only(sys.modules["torch"].Tensor, _copied, (args, kwargs or {}))
    return copies


def differ_in_shapes_only(example: Any, inputs: Any) -> bool:
    """Tell whether a trace with dynamic shapes is meant to hold for these inputs, if its bounds allow."""
    return _without_sizes(example) == _without_sizes(inputs)


def _without_sizes(inputs: Any) -> tuple[list[object], object]:
    from torch.utils._pytree import tree_flatten

    torch = sys.modules["torch"]
    leaves, structure = tree_flatten(inputs)
    described: list[object] = [
        (leaf.dtype, leaf.dim(), leaf.is_contiguous()) if isinstance(leaf, torch.Tensor) else repr(leaf)
        for leaf in leaves
    ]
    return described, structure


def _copied(tensor: Any) -> Any:
    return copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone().requires_grad_().clone()
