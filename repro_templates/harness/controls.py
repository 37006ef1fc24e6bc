"""The compiler looks further than one eager call does: at other sizes, and at the backward pass.

These controls take the uncompiled function as far, to see whether it fails there too.

The control for traced code that has no guards: trace it again at the call that failed.

An exported program holds only for the inputs and the state that it was traced with, and Dynamo doesn't guard
what a function marked `allow_in_graph` reads. If a new trace agrees with eager, the old one was only stale.

Checks the script's custom ops as torch.library.opcheck does, on the arguments that they really got.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import inspect
import re
import sys
import traceback
from typing import Any, Callable, Iterator, NamedTuple

from repro_templates.harness.errors import HARNESS
from repro_templates.harness.request import NAME_LENGTH, Json

# A declared bound is tried if it is at most so many times the example's size.
MOST_GROWTH = 256


class Declared(NamedTuple):
    tensor: Any
    dim: int
    name: object  # dimensions of one name grow together
    most: Any  # the largest size that is promised, if any is


def backward_fails(function: Callable[..., Any], args: Any, kwargs: Any, script: str) -> bool:
    """Tell whether a backward pass through the call's results fails in the script's own code."""
    from torch.utils._pytree import tree_flatten

    torch = sys.modules["torch"]
    results = [
        each
        for each in tree_flatten(function(*args, **kwargs))[0]
        if torch.is_tensor(each) and each.requires_grad
    ]
    try:
        torch.autograd.backward(results, [torch.ones_like(each) for each in results])
    except Exception as error:  # whatever the script's `backward` raises
        return any(frame.filename == script for frame in traceback.extract_tb(error.__traceback__))
    return False


def has_a_fixed_dimension(
    function: Callable[..., Any], args: Any, kwargs: Any, dynamic_shapes: Any = None
) -> bool:
    """Tell whether the call fails in eager with a size that `mark_dynamic` or `dynamic_shapes` promises."""
    from torch.utils._pytree import tree_flatten, tree_map_only

    tensor = sys.modules["torch"].Tensor
    leaves = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, tensor)]
    declared = list(_exported(function, args, kwargs, dynamic_shapes) if dynamic_shapes else _marked(leaves))
    for name in dict.fromkeys(each.name for each in declared):
        group = [each for each in declared if each.name == name]
        for size in _sizes(group[0]):
            grown = tree_map_only(
                tensor, lambda leaf, group=group, size=size: _resized(leaf, group, size), (args, kwargs)
            )
            try:
                function(*grown[0], **grown[1])
            except Exception as error:  # whatever the script's function raises for such a shape
                return not isinstance(error, MemoryError) and "allocate memory" not in str(error)
    return False


def _marked(tensors: list[Any]) -> Iterator[Declared]:
    """Marked dimensions of one size may have to agree, so the size is their name."""
    for tensor in tensors:
        bounds = {each.dim: each.max for each in getattr(tensor, "_dynamo_dynamic_range", ())}
        for dim in getattr(tensor, "_dynamo_dynamic_indices", ()):
            yield Declared(tensor, dim, tensor.shape[dim], bounds.get(dim))


def _exported(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[Declared]:
    """Return nothing where the declaration is nested or derives one size from another."""
    inputs = inspect.signature(getattr(model, "forward", model)).bind(*args, **kwargs).arguments
    by_input = dynamic_shapes if isinstance(dynamic_shapes, dict) else dict(zip(inputs, dynamic_shapes))
    declared = []
    for name, shape in by_input.items():
        tensor = inputs.get(name)
        if shape and not isinstance(tensor, sys.modules["torch"].Tensor):
            return []
        for dim, size in shape.items() if isinstance(shape, dict) else enumerate(shape or ()):
            if hasattr(size, "root"):
                return []
            if hasattr(size, "__name__"):
                declared.append(Declared(tensor, dim, size.__name__, size.max))
            elif size is not None and not isinstance(size, int) and "STATIC" not in repr(size):
                return []  # `Dim.AUTO` and its like leave it to torch which sizes must agree
    return declared


def _sizes(declared: Declared) -> list[int]:
    """Doubling keeps what divides a size."""
    size, most = declared.tensor.shape[declared.dim], declared.most
    if not isinstance(most, int):
        return [2 * size]
    return [each for each in (2 * size, most // size * size) if size < each <= min(most, MOST_GROWTH * size)]


def _resized(tensor: Any, group: list[Declared], size: int) -> Any:
    for dim in [each.dim for each in group if each.tensor is tensor]:
        tensor = sys.modules["torch"].cat([tensor] * (size // tensor.shape[dim]), dim)
    return tensor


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


MOST_SAMPLES = 8
# Any other failure is of the check itself, such as on a dtype that it can't compare.
BROKEN = re.compile(
    r"is not defined (as mutable|to alias)|alias.* unexpectedly|When comparing the output|no fake impl"
)


def watch_definitions(library: Any, script: str, defined: set[str]) -> None:
    """Note each op that the script defines. A library's ops are not the reporter's to get right."""
    original = library.Library.define

    def define(self: Any, schema: str, *args: Any, **kwargs: Any) -> Any:
        files = [frame.filename for frame in traceback.extract_stack()]
        outside = [
            file
            for file in files
            if "/torch/" not in file and HARNESS not in file and "/functools" not in file
        ]
        if outside[-1:] == [script]:
            defined.add(
                f"{self.ns}::{schema.partition('(')[0].rpartition('::')[2].partition('.')[0].strip()}"
            )
        return original(self, schema, *args, **kwargs)

    library.Library.define = define


def collect_samples(
    defined: set[str], in_call: Callable[[], bool], samples: list[Any], changed: dict[str, str]
) -> Any:
    """Return a dispatch mode that copies the arguments of those ops in compiled calls.

    `changed` gains each variable of the script's that an op changes although its schema calls it pure.
    """
    from torch.utils._python_dispatch import TorchDispatchMode

    class Collector(TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_wanted = in_call() and operator._schema.name in defined
            if not is_wanted or sum(sample[0] is operator for sample in samples) >= MOST_SAMPLES:
                return operator(*args, **(kwargs or {}))
            samples.append((operator, _copied_arguments((args, kwargs or {}))))
            before = _python_state()
            result = operator(*args, **(kwargs or {}))
            if not operator._schema.is_mutable:
                changed.update((name, operator._schema.name) for name, _ in _python_state() - before)
            return result

    return Collector()


def undeclared_effect(changed: dict[str, str], side_effects: list[Json]) -> Json | None:
    """Return the op that makes the state which differs. The compiler may drop or repeat a pure op."""
    for name in (effect.get("subject") for effect in side_effects):
        if name in changed:
            detail = (
                f"it changes {name}, but its schema declares no effect, so the compiler may drop or repeat it"
            )
            return {"operator": changed[name][:NAME_LENGTH], "detail": detail}
    return None


def _python_state() -> set[tuple[str, str]]:
    from repro_templates.harness.snapshots import PLAIN, Invocation

    state = Invocation(None, (), {}).state()
    return {(name, repr(value)) for name, value in state if type(value) in (*PLAIN, str)}


def broken_contracts(samples: list[Any]) -> Iterator[tuple[str, str]]:
    """Each op's name, and what the check says of it."""
    for operator, arguments in samples:
        for check in _checks():
            args, kwargs = _copied_arguments(arguments)
            try:
                with check():
                    operator(*args, **kwargs)
            except Exception as error:
                if BROKEN.search(str(error)):
                    yield operator._schema.name, str(error)


def _checks() -> Iterator[Callable[[], Any]]:
    with contextlib.suppress(ImportError):  # torch 2.0 has it among its tests
        yield importlib.import_module("torch._subclasses.schema_check_mode").SchemaCheckMode
    yield importlib.import_module("torch._subclasses").CrossRefFakeMode


def _copied_arguments(arguments: Any) -> Any:
    import torch
    from torch.utils._pytree import tree_map

    return tree_map(lambda leaf: leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf, arguments)
