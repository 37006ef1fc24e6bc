"""What a program was traced for. It promises nothing for other inputs, or for a model changed since."""

from __future__ import annotations

import dis
import functools
import os
import sys
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Iterable, Iterator

CONSTANTS = (bool, int, float, str, type(None))
LEAVES_TORCH = ("numpy", "__array__", "tolist")


class Example:
    def __init__(self, model: Any, args: Any, kwargs: Any, *, static: bool) -> None:
        self.model, self.static = model, static
        self.inputs = self._described(args, kwargs)
        self.constants, self.tensors = _state_of(model)
        self.is_outdated = False

    def note_call(self, called: Any) -> None:
        """A program repeats its model's changes to tensors, but none to Python values."""
        self.is_outdated |= _state_of(called)[0] != self.constants
        self.note_tensors()

    def note_tensors(self) -> None:
        self.tensors = _state_of(self.model)[1]

    def noting_escapes(self) -> Any:
        """A mode for the traced call. make_fx takes a value that leaves torch for a constant."""
        example = self

        class Escapes(sys.modules["torch"].overrides.TorchFunctionMode):  # type: ignore[misc]
            def __torch_function__(
                self, function: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                example.is_outdated |= getattr(function, "__name__", "") in LEAVES_TORCH
                return function(*args, **(kwargs or {}))

        return Escapes()

    def covers(self, args: Any, kwargs: Any) -> bool:
        is_unchanged = not self.is_outdated and _state_of(self.model) == (self.constants, self.tensors)
        return is_unchanged and self._described(args, kwargs) == self.inputs

    def _described(self, args: Any, kwargs: Any) -> list[object]:
        from torch.utils._pytree import tree_flatten

        leaves = tree_flatten((args, [kwargs[name] for name in sorted(kwargs)]))[0]
        # A tensor that is given twice is traced as one input.
        tensors = [id(leaf) for leaf in leaves if isinstance(leaf, sys.modules["torch"].Tensor)]
        return [*sorted(kwargs), *map(self._fixed_part, leaves), *map(tensors.index, tensors)]

    def _fixed_part(self, leaf: Any) -> object:
        if isinstance(leaf, sys.modules["torch"].Tensor):
            is_dense = leaf.layout == sys.modules["torch"].strided and not leaf.is_nested
            shape = str(leaf.size()) if self.static and not leaf.is_nested else leaf.dim()
            return leaf.dtype, shape, is_dense and leaf.is_contiguous()
        may_vary = type(leaf) is int and not self.static
        return repr(leaf) if isinstance(leaf, CONSTANTS) and not may_vary else type(leaf)


class Promises:
    """Functions that the script tells Dynamo not to look into. It guards nothing that they read."""

    DECORATORS = ("allow_in_graph", "assume_constant_result")

    def __init__(self) -> None:
        self.functions: list[Any] = []
        self.first_states: list[list[str]] = []

    def add(self, *functions: Any) -> None:
        self.functions += functions

    def are_kept(self) -> bool:
        """Whether all that they read is as at the first compiled call after their marking."""
        states = [_state_of(function)[0] for function in self.functions]
        self.first_states += states[len(self.first_states) :]
        return states == self.first_states


def weights_of(model: Any) -> list[Any]:
    """Parameters and buffers, which a traced program shares with its model."""
    is_a_module = isinstance(model, sys.modules["torch"].nn.Module)
    return [*model.parameters(), *model.buffers()] if is_a_module else []


def _state_of(model: Any) -> tuple[list[str], list[object]]:
    """The Python values that a model can read, and the versions of such tensors."""
    torch = sys.modules["torch"]
    constants: list[str] = []
    tensors: list[object] = []
    waiting, seen = [model], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, (*CONSTANTS, torch.dtype)):
            constants.append(repr(value))
        elif isinstance(value, torch.Tensor):
            tensors.append((id(value), value.is_inference() or value._version))
        elif id(value) not in seen:
            seen.add(id(value))
            waiting += _parts_of(value)
    return constants, tensors


def _parts_of(value: Any) -> Iterable[Any]:
    if isinstance(value, (list, tuple)):
        return value
    if isinstance(value, dict):
        return value.values()
    if value is os or value is os.environ:
        return os.environ.values()
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, FunctionType):
        return _read_by(value) if value.__globals__.get("__name__") == "__main__" else ()
    if isinstance(value, type):
        if value.__module__ != "__main__":
            return ()
        # Copying an instance adds __slotnames__ to its class.
        parts = [part for name, part in vars(value).items() if name != "__slotnames__"]
        return [*parts, *value.__bases__]
    has_state = isinstance(value, (sys.modules["torch"].nn.Module, SimpleNamespace))
    if has_state or type(value).__module__ == "__main__":
        return [type(value), *getattr(value, "__dict__", {}).values()]
    return ()


def _read_by(function: FunctionType) -> list[Any]:
    cells = [cell.cell_contents for cell in function.__closure__ or () if not _is_empty(cell)]
    return [*cells, *map(function.__globals__.get, _global_names(function.__code__))]


def _is_empty(cell: CellType) -> bool:
    return cell == CellType()


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _global_names(constant)
