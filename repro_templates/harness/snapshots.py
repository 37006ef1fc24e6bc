"""Copies of what goes into and comes out of each compiled call, to compare across processes."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
import random
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator

import torch
from torch.autograd import forward_ad

MOST_CALLS = 200
MOST_LEAVES = 2000
MOST_DEPTH = 6
# A larger tensor is sampled at even steps; past the total, at wider ones.
MOST_ELEMENTS = 1 << 20
TOTAL_ELEMENTS = 1 << 25
FEWEST_ELEMENTS = 256


@dataclass
class TensorCopy:
    dtype: str
    shape: tuple[int, ...]
    values: Any  # flat; None for a tensor that has none to read (meta, fake, nested)


@dataclass
class Call:
    line: int | None
    inputs: dict[str, Any] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)  # the output, and the inputs afterwards
    raised: str | None = None
    random: bool = False


def load_calls(path: Path) -> list[Call]:
    # This pickle is written and read inside the sandbox, and never leaves it.
    calls: list[Call] = pickle.loads(path.read_bytes())
    return calls


class Camera:
    def __init__(self, *, nudging: bool) -> None:
        self.nudging = nudging
        self.calls: list[Call] = []
        self.current: Call | None = None
        self.generators: Any = None
        self.parameters: dict[int, tuple[str, Any]] = {}
        self.elements = 0

    def before(self, line: int | None, owner: Any, args: Any, kwargs: Any) -> None:
        self.current = Call(line) if len(self.calls) < MOST_CALLS else None
        if self.current:
            self.calls.append(self.current)
            leaves = list(_inputs(owner, args, kwargs))
            for _, value in leaves if self.nudging else []:
                _nudge(value)
            self.current.inputs = self._copy(iter(leaves))
            self._follow_gradients(leaves, [owner, *args])
            self.generators = _generator_states()

    def after(self, result: Any, owner: Any, args: Any, kwargs: Any) -> None:
        if self.current:
            self.current.random = _generator_states() != self.generators
            self.current.results = self._copy(
                itertools.chain(_leaves("result", result), _inputs(owner, args, kwargs))
            )

    def raised(self, error: BaseException) -> None:
        if self.current:
            self.current.raised = type(error).__name__

    def save(self, path: Path) -> None:
        gradients = ((f"gradient of {name}", tensor.grad) for name, tensor in self.parameters.values())
        ending = Call(None, results=self._copy(pair for pair in gradients if pair[1] is not None))
        path.write_bytes(pickle.dumps([*self.calls, ending]))

    def _follow_gradients(self, leaves: list[tuple[str, Any]], holders: list[Any]) -> None:
        modules = [holder for holder in holders if isinstance(holder, torch.nn.Module)]
        for name, value in itertools.chain(leaves, *(module.named_parameters() for module in modules)):
            learns = isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad
            if learns and len(self.parameters) < MOST_LEAVES:
                self.parameters.setdefault(id(value), (f"{name} in call {len(self.calls)}", value))

    def _copy(self, leaves: Iterator[tuple[str, Any]]) -> dict[str, Any]:
        return {
            name: self._copy_tensor(value) if isinstance(value, torch.Tensor) else value
            for name, value in itertools.islice(leaves, MOST_LEAVES)
        }

    def _copy_tensor(self, tensor: Any) -> TensorCopy:
        room = MOST_ELEMENTS if self.elements < TOTAL_ELEMENTS else FEWEST_ELEMENTS
        try:
            # A subclass's hooks are the script's, and must not see our copying.
            with torch._C.DisableTorchFunctionSubclass():
                shape = tuple(map(int, tensor.shape))
                flat = tensor.detach().to_dense().reshape(-1)
                values = flat[:: (len(flat) // room) | 1].to("cpu", copy=True).resolve_conj().resolve_neg()
                values.data_ptr()
        except Exception:
            return TensorCopy(str(tensor.dtype), (), None)
        self.elements += len(values)
        return TensorCopy(str(tensor.dtype), shape, values if type(values) is torch.Tensor else None)


def _inputs(owner: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    for position, value in enumerate(args):
        yield from _leaves(f"argument {position + 1}", value)
    for name, value in kwargs.items():
        yield from _leaves(f"argument {name}", value)
    for root in (holder for holder in (owner, *args) if isinstance(holder, torch.nn.Module)):
        yield from ((f"buffer {name}", value) for name, value in root.named_buffers())
        for path, module in root.named_modules():
            stored = [
                (name, value) for name, value in vars(module).items() if isinstance(value, torch.Tensor)
            ]
            yield from ((f"attribute {path}.{name}", value) for name, value in stored)


def _nudge(value: Any) -> None:
    """Move an input by its last bit. A result that this upsets can't bear the compiler's rounding."""
    if type(value) is torch.Tensor and value.is_floating_point():
        with contextlib.suppress(RuntimeError):  # not every tensor can be written to
            data = value.data
            steps = torch.randint(-1, 2, data.shape, generator=torch.Generator()).to(data)
            # Round numbers were written so on purpose, and no rounding touches them.
            data.mul_(1 + steps * torch.finfo(data.dtype).eps * ((data * 16).frac().abs() > 0))


def _leaves(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Tensors and plain values, by path. Other objects, iterators among them, are left untouched."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, torch.Tensor) or type(value) in (bool, int, float, complex, type(None)):
        yield name, value
        if isinstance(value, torch.Tensor) and forward_ad._current_level >= 0:
            yield f"tangent of {name}", forward_ad.unpack_dual(value).tangent
    elif type(value) is str:
        # Addresses and printed tensors differ between processes without any bug.
        yield name, "" if "0x" in value or "tensor(" in value else value
    elif numpy and isinstance(value, (numpy.ndarray, numpy.generic)) and value.dtype.char in "?bBhilqefdFD":
        yield name, torch.from_numpy(numpy.array(value, dtype=value.dtype.char))
    elif depth < MOST_DEPTH:
        for key, item in _items(value):
            yield from _leaves(f"{name}[{key!r}]", item, depth + 1)


def _items(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from ((key, item) for key, item in dict.items(value) if type(key) in (str, int))
    elif isinstance(value, (list, tuple)):
        yield from enumerate(value)
    elif isinstance(value, (set, frozenset)):
        yield from enumerate(sorted((item for item in value if type(item) in (str, int)), key=repr))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from getattr(value, "__dict__", {}).items()


def _generator_states() -> list[Any]:
    states = [random.getstate(), torch.get_rng_state().tolist()]
    if torch.cuda.is_initialized():
        states.append(torch.cuda.get_rng_state().tolist())
    if "numpy.random" in sys.modules:
        states.append(pickle.dumps(sys.modules["numpy.random"].get_state()))
    return states
