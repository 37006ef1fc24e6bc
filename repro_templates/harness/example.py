"""What a program was traced for. It promises nothing for other inputs, or for a model changed since."""

from __future__ import annotations

import sys
from typing import Any

CONSTANTS = (bool, int, float, str, type(None))


class Example:
    def __init__(self, model: Any, args: Any, kwargs: Any, *, static: bool) -> None:
        self.model, self.static = model, static
        self.inputs = self._described(args, kwargs)
        self.note_state()

    def note_state(self) -> None:
        """After each call of the program, whose own changes to the model are meant."""
        self.state = _state_of(self.model)

    def covers(self, args: Any, kwargs: Any) -> bool:
        return self._described(args, kwargs) == self.inputs and _state_of(self.model) == self.state

    def _described(self, args: Any, kwargs: Any) -> list[object]:
        from torch.utils._pytree import tree_flatten

        leaves = tree_flatten((args, [kwargs[name] for name in sorted(kwargs)]))[0]
        return [*sorted(kwargs), *map(self._fixed_part, leaves)]

    def _fixed_part(self, leaf: Any) -> object:
        if isinstance(leaf, sys.modules["torch"].Tensor):
            return leaf.dtype, str(leaf.size()) if self.static and not leaf.is_nested else leaf.dim()
        may_vary = type(leaf) is int and not self.static
        return repr(leaf) if isinstance(leaf, CONSTANTS) and not may_vary else type(leaf)


def weights_of(model: Any) -> list[Any]:
    """Parameters and buffers, which a traced program shares with its model."""
    is_a_module = isinstance(model, sys.modules["torch"].nn.Module)
    return [*model.parameters(), *model.buffers()] if is_a_module else []


def _state_of(model: Any) -> list[object]:
    modules = model.modules() if isinstance(model, sys.modules["torch"].nn.Module) else ()
    settings = [
        repr(value) for each in modules for value in vars(each).values() if isinstance(value, CONSTANTS)
    ]
    return [*settings, *((id(each), each.is_inference() or each._version) for each in weights_of(model))]
