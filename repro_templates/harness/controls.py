"""The compiler looks further than one eager call does: at other sizes, and at the backward pass.

These controls take the uncompiled function as far, to see whether it fails there too.
"""

from __future__ import annotations

import inspect
import sys
import traceback
from typing import Any, Callable, Iterator, NamedTuple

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
