"""The control for `mark_dynamic`: does the uncompiled function accept another size of a marked dimension?"""

from __future__ import annotations

import sys
from typing import Any, Callable


def has_a_fixed_dimension(function: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Tell whether the call fails in eager once a marked dimension has another size."""
    from torch.utils._pytree import tree_flatten, tree_map_only

    tensor = sys.modules["torch"].Tensor
    leaves = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, tensor)]
    sizes = {leaf.shape[dim] for leaf in leaves for dim in _marked(leaf)}
    # Dimensions of one size may have to agree, so they grow together. Doubling keeps what divides them.
    for size in sorted(sizes):
        grown = tree_map_only(tensor, lambda leaf, size=size: _doubled(leaf, size), (args, kwargs))
        try:
            function(*grown[0], **grown[1])
        except Exception:  # whatever the script's function raises for such a shape
            return True
    return False


def _marked(tensor: Any) -> list[int]:
    return list(getattr(tensor, "_dynamo_dynamic_indices", ()))


def _doubled(tensor: Any, size: int) -> Any:
    for dim in [dim for dim in _marked(tensor) if tensor.shape[dim] == size]:
        tensor = sys.modules["torch"].cat([tensor, tensor], dim)
    return tensor
