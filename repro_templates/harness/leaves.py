"""Finds the tensors and plain values that a compiled call takes, returns or may change, each by a path."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import sys
import types
from typing import Any, Iterator, Tuple

import torch
from torch.autograd import forward_ad

MOST_DEPTH = 6
MOST_ITEMS = 2000
PLAIN = (bool, int, float, complex, type(None))
Leaves = Iterator[Tuple[str, Any]]


@dataclasses.dataclass(frozen=True)
class Invocation:
    """One call of what the script gave to torch.compile."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    values_only: bool = False  # whether state, aliasing and the like may differ by design

    @property
    def owner(self) -> Any:
        is_module = isinstance(self.target, torch.nn.Module)
        return self.target if is_module else getattr(self.target, "__self__", None)

    @property
    def modules(self) -> list[Any]:
        return [value for value in (self.owner, *self.args) if isinstance(value, torch.nn.Module)]

    @property
    def arguments(self) -> dict[str, Any]:
        named = [*enumerate(self.args, start=1), *self.kwargs.items()]
        return {f"argument {name}": value for name, value in named}

    def inputs(self) -> Leaves:
        for name, value in self.arguments.items():
            yield from leaves(name, value)
        for root in self.modules:
            yield from ((f"buffer {name}", value) for name, value in root.named_buffers())
            for path, module in root.named_modules():
                stored = [pair for pair in vars(module).items() if isinstance(pair[1], torch.Tensor)]
                yield from ((f"attribute {path}.{name}", value) for name, value in stored)

    def state(self) -> Leaves:
        """What it can reach besides, nearest first: attributes, its closure and the script's globals."""
        if self.values_only:
            return
        roots = {"self": self.owner, **self.arguments, **_closure(self.target)}
        roots.update(vars(sys.modules["__main__"]))
        # Dynamo keeps its own things among the globals, under such names.
        queue = collections.deque((name, value, 0) for name, value in roots.items() if name[:2] != "__")
        seen: set[int] = set()
        while queue and len(seen) < MOST_ITEMS:
            name, value, depth = queue.popleft()
            if _is_leaf(value):
                yield from leaves(name, value)
            elif depth < MOST_DEPTH and id(value) not in seen:
                seen.add(id(value))
                if type(value) in (list, dict, set, collections.deque):
                    yield f"len({name})", len(value)
                queue.extend((f"{name}[{key!r}]", item, depth + 1) for key, item in _items(value))
                queue.extend((f"{name}.{key}", item, depth + 1) for key, item in _attributes(value))


def leaves(name: str, value: Any, depth: int = 0) -> Leaves:
    """Other objects, iterators among them, are left untouched."""
    if type(value) is str:
        # Addresses and printed tensors differ between processes without any bug.
        yield name, "" if "0x" in value or "tensor(" in value else value
    elif _is_leaf(value):
        yield name, value
        if isinstance(value, torch.Tensor) and forward_ad._current_level >= 0:
            yield f"tangent of {name}", forward_ad.unpack_dual(value).tangent
    elif depth < MOST_DEPTH:
        for key, item in _items(value):
            yield from leaves(f"{name}[{key!r}]", item, depth + 1)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and issubclass(type(value), (numpy.ndarray, numpy.generic)))


def _is_leaf(value: Any) -> bool:
    if is_array(value):
        return value.dtype.char in "?bBhilqefdFD"
    return type(value) in (*PLAIN, str) or issubclass(type(value), torch.Tensor)


def _items(value: Any) -> list[tuple[Any, Any]]:
    """Read past a subclass's methods, which are the script's and may count their calls."""
    kind = type(value)
    if issubclass(kind, dict):
        return [(key, item) for key, item in dict.items(value) if type(key) in (str, int)][:MOST_ITEMS]
    for base in (list, tuple, collections.deque):
        if issubclass(kind, base):
            return list(zip(range(MOST_ITEMS), base.__iter__(value)))
    if kind in (set, frozenset):
        return list(enumerate(sorted((item for item in value if type(item) in (str, int)), key=repr)))
    return list(_dictionary(value).items()) if dataclasses.is_dataclass(kind) else []


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Of the script's own classes and objects, and of modules and optimizers."""
    kind = type(value)
    if issubclass(kind, torch.nn.Module):
        own = _dictionary(value)
        registered = [own.get(group, {}) for group in ("_buffers", "_parameters", "_modules")]
        usual = vars(torch.nn.Module())
        plain = [(name, item) for name, item in own.items() if name not in usual or name == "training"]
        return plain + [pair for group in registered for pair in group.items()]
    if issubclass(kind, torch.optim.Optimizer):
        return [("param_groups", value.param_groups)]
    is_definition = issubclass(kind, (type, types.FunctionType))
    if kind is types.SimpleNamespace or (value if is_definition else kind).__module__ == "__main__":
        return [(name, item) for name, item in _dictionary(value).items() if not name.startswith("__")]
    return []


def _dictionary(value: Any) -> dict[str, Any]:
    try:
        return dict(
            vars(value) if issubclass(type(value), type) else object.__getattribute__(value, "__dict__")
        )
    except AttributeError:
        return {}


def _closure(target: Any) -> dict[str, Any]:
    found = {}
    if inspect.isfunction(target):
        for name, cell in zip(target.__code__.co_freevars, target.__closure__ or ()):
            with contextlib.suppress(ValueError):  # not assigned yet
                found[f"nonlocal {name}"] = cell.cell_contents
    return found
