"""Copies the tensors and plain values that each compiled call takes, returns or may change.

Each value is a "leaf", named by its path, such as `result[0]` or `self.weight`.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import inspect
import itertools
import random
import sys
import types
import zlib
from typing import TYPE_CHECKING, Any, ContextManager, Iterator, Tuple

import torch
from torch.autograd import forward_ad

from repro_templates.harness.closeness import difference
from repro_templates.harness.recording import Call, TensorCopy, Values

if TYPE_CHECKING:
    from repro_templates.harness.float64_run import Float64Mode


MOST_DEPTH = 6
MOST_ITEMS = 2000
MOST_CALLS = 200
MOST_LEAVES = 2000
MOST_STATE = 300
MOST_ELEMENTS = 1 << 21  # a larger tensor is sampled at even steps
STATE_ELEMENTS = 1 << 12  # the same limit, for state
TOTAL_ELEMENTS = 1 << 24  # after copying this many, keep only FEWEST_ELEMENTS of each tensor
FEWEST_ELEMENTS = 256
# A sampled tensor is also summed in this many blocks, so that an error in a skipped element still shows.
BLOCKS = 1 << 16
SUMMED = " (summed in blocks)"
PLAIN = (bool, int, float, complex, type(None))
DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
Leaves = Iterator[Tuple[str, Any]]


@dataclasses.dataclass(frozen=True)
class Invocation:
    """One call of a function or module that the script gave to torch.compile."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    values_only: bool = False  # whether to compare only values, as state and aliasing may differ by design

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
        """Yield the other values that the call can reach, nearest first: attributes, closure and globals."""
        if self.values_only:
            return
        roots = {"self": self.owner, **self.arguments, **_closure(self.target)}
        roots.update(vars(sys.modules["__main__"]))
        # Skip names with two leading underscores, under which Dynamo adds its own globals.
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
    """Yield each tensor, array and plain value in nested containers, with its path. Ignore other objects."""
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
    """Return a container's keys and items, bypassing any methods of a subclass, which may count calls."""
    kind = type(value)
    if issubclass(kind, dict):
        return [(key, item) for key, item in dict.items(value) if type(key) in (str, int)][:MOST_ITEMS]
    for base in (list, tuple, collections.deque):
        if issubclass(kind, base):
            return list(zip(range(MOST_ITEMS), base.__iter__(value)))
    if kind in DICT_VIEWS:
        return list(zip(range(MOST_ITEMS), value))
    if kind in (set, frozenset):
        return list(enumerate(sorted((item for item in value if type(item) in (str, int)), key=repr)))
    return list(_dictionary(value).items()) if dataclasses.is_dataclass(kind) else []


def _attributes(value: Any) -> list[tuple[str, Any]]:
    """Return the attributes of a module, an optimizer, or a class, function or object of the script's."""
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


class Snapshotter:
    """The snapshots of a run: a `Call` with copied values for each compiled call and backward pass."""

    def __init__(self, float64: Float64Mode | None = None) -> None:
        self.float64 = float64
        self.calls: list[Call] = []
        self.current: Call | None = None
        self.parameters: dict[int, tuple[str, Any]] = {}
        self.elements = 0
        self.number: int | None = None  # the number of the latest call

    def before(self, line: int | None, number: int, invocation: Invocation) -> None:
        self.number = number
        if self._begin(line) and (call := self.current):
            inputs = list(invocation.inputs())
            call.inputs = self._copy(iter(inputs))
            call.state_before = self._copy_state(invocation)
            call.generators_before = generator_states()
            self._follow_gradients(inputs, invocation)

    def after(self, result: Any, invocation: Invocation) -> None:
        if call := self.current:
            call.generators_after = generator_states()
            call.state_after = self._copy_state(invocation)
            self._keep(itertools.chain(leaves("result", result), invocation.inputs()))
            call.dtypes |= {
                str(parameter.dtype) for module in invocation.modules for parameter in module.parameters()
            }
            if not invocation.values_only:
                call.metadata = _metadata(leaves("result", result), invocation.inputs())

    def raised(self, error: BaseException) -> None:
        if self.current:
            self.current.raised = type(error).__name__

    def after_backward(self, returned: Any) -> None:
        """Record the gradients of a backward pass. `returned` is what torch.autograd.grad returns."""
        if self._begin(None):
            self._keep(self.gradients(returned))

    def gradients(self, returned: Any) -> Leaves:
        stored = ((f"gradient of {name}", tensor.grad) for name, tensor in self.parameters.values())
        return (pair for pair in itertools.chain(stored, leaves("gradient", returned)) if pair[1] is not None)

    def finish(self) -> list[Call]:
        gradients = self._copy(self.gradients(None))
        return [*self.calls, Call(None, results=gradients, dtypes=self._dtypes(), number=self.number)]

    def _begin(self, line: int | None) -> bool:
        self.current = Call(line, number=self.number) if len(self.calls) < MOST_CALLS else None
        if self.current:
            self.calls.append(self.current)
        return self.current is not None

    def _keep(self, results: Leaves) -> None:
        assert self.current
        self.current.results = self._copy(results)
        self.current.dtypes = self._dtypes()

    def _dtypes(self) -> set[str]:
        dtypes = set(self.float64.dtypes) if self.float64 else set()
        if torch._C._is_any_autocast_enabled():
            dtypes.add("torch.bfloat16")
        return dtypes

    def _follow_gradients(self, inputs: list[tuple[str, Any]], invocation: Invocation) -> None:
        parameters = (pair for module in invocation.modules for pair in module.named_parameters())
        state = itertools.islice(invocation.state(), MOST_STATE)
        for name, value in itertools.chain(inputs, parameters, state):
            gets_gradient = isinstance(value, torch.Tensor) and value.is_leaf and value.requires_grad
            if gets_gradient and len(self.parameters) < MOST_LEAVES:
                self.parameters.setdefault(id(value), (f"{name} in call {len(self.calls)}", value))

    def _copy_state(self, invocation: Invocation) -> Values:
        return self._copy(itertools.islice(invocation.state(), MOST_STATE), STATE_ELEMENTS)

    def _copy(self, found: Leaves, most: int = MOST_ELEMENTS) -> Values:
        copies: Values = {}
        # The script's tensor subclasses must not see our copying in their `__torch_function__`.
        with self._float64_paused(), torch._C.DisableTorchFunctionSubclass():
            for name, value in itertools.islice(found, MOST_LEAVES):
                if isinstance(value, torch.Tensor):
                    wide = self.float64.values_of(value) if self.float64 else None
                    copies.update(self._copy_tensor(name, value, wide, most))
                elif is_array(value):
                    array = sys.modules["numpy"].array(value, dtype=value.dtype.char)
                    copies.update(self._copy_tensor(name, torch.from_numpy(array), None, most))
                else:
                    copies[name] = self._copy_number(value) if type(value) in (float, complex) else value
        return copies

    def _float64_paused(self) -> ContextManager[None]:
        return self.float64.paused() if self.float64 else contextlib.nullcontext()

    def _copy_number(self, number: Any) -> TensorCopy:
        dtype = torch.float64 if type(number) is float else torch.complex128
        wide = self.float64.scalars.get(number) if self.float64 and not self.float64.lost else None
        kept = [
            None if part is None else torch.tensor([part], dtype=dtype, device="cpu")
            for part in (number, wide)
        ]
        return TensorCopy(type(number).__name__, (), kept[0], float64=kept[1])

    def _copy_tensor(self, name: str, tensor: Any, wide: Any, most: int) -> Values:
        room = most if self.elements < TOTAL_ELEMENTS else FEWEST_ELEMENTS
        dtype = str(tensor.dtype)
        try:
            shape = tuple(map(int, tensor.shape))
            flats = [part.detach().to_dense().reshape(-1) for part in (tensor, wide) if part is not None]
            step = -(-len(flats[0]) // room) | 1  # rounded up to an odd number
            samples = [flat[::step].to("cpu", copy=True).resolve_conj().resolve_neg() for flat in flats]
            samples[0].data_ptr()  # raises for a tensor without real data
            sums = [_block_sums(flat) for flat in flats] if step > 1 and room == MOST_ELEMENTS else []
        except Exception:  # each kind of tensor without data raises a different class of error
            return {name: TensorCopy(dtype, (), None)}
        if type(samples[0]) is not torch.Tensor:
            return {name: TensorCopy(dtype, shape, None)}
        self.elements += len(samples[0])
        copies = {name: TensorCopy(dtype, shape, samples[0], step, *samples[1:])}
        return {**copies, name + SUMMED: TensorCopy(dtype, shape, sums[0], 0, *sums[1:])} if sums else copies


def _block_sums(flat: Any) -> Any:
    if flat.is_complex():
        wide = torch.complex128
    else:
        wide = torch.float64 if flat.is_floating_point() else torch.int64
    whole = len(flat) // BLOCKS * BLOCKS
    # Sum in pieces, because a sum in float64 first copies its whole input.
    sums = [rows.sum(1, dtype=wide) for rows in flat[:whole].view(BLOCKS, -1).split(BLOCKS // 64)]
    return torch.cat([*sums, flat[whole:].to(wide)]).cpu()


def _metadata(results: Leaves, inputs: Leaves) -> dict[str, Values]:
    found: dict[str, Values] = {"aliasing": {}, "requires_grad": {}, "strides": {}}
    earlier = {name: span for name, value in itertools.islice(inputs, MOST_STATE) if (span := _memory(value))}
    for name, value in itertools.islice(results, MOST_STATE):
        if span := _memory(value):
            found["aliasing"][name] = [
                other for other, earlier_span in earlier.items() if _overlap(span, earlier_span)
            ]
            found["requires_grad"][name] = value.requires_grad
            # The stride of a dimension with one element means nothing.
            found["strides"][name] = [stride for size, stride in zip(value.shape, value.stride()) if size > 1]
            earlier[name] = span
    return found


def _memory(value: Any) -> range | None:
    """Return the range of addresses that a plain tensor's elements span, or None for anything else."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return None
    try:
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride()))
        start = value.data_ptr()
    except RuntimeError:  # sparse, nested, or inside vmap
        return None
    return range(start, start + (last + 1) * value.element_size()) if start and value.numel() else None


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def generator_states() -> dict[str, int]:
    states: Values = {"Python": random.getstate(), "torch": torch.get_rng_state().tolist()}
    if torch.cuda.is_initialized():
        states["torch"] += torch.cuda.get_rng_state().tolist()
    if "numpy.random" in sys.modules:
        _, keys, *position = sys.modules["numpy.random"].get_state()
        states["numpy"] = [keys.tolist(), *position]
    return {name: zlib.crc32(repr(state).encode()) for name, state in states.items()}


class Replayer(Snapshotter):
    """The snapshotter of the replay run, which overwrites each eager call's results with compiled's.

    This shows whether the compiled numbers alone, such as their rounding, make the script fail or print
    otherwise. If Inductor drew different random numbers, this run reseeds torch instead.
    """

    def __init__(self, eager: list[Call], compiled: list[Call], *, same_random_stream: bool) -> None:
        super().__init__()
        self.pairs = list(zip(eager, compiled))
        self.same_random_stream = same_random_stream
        self.has_other_numbers = False
        # Before torch 2.3, gradients are recorded only at the end, too late to hand them to the script.
        has_gradients = any(True in call.metadata.get("requires_grad", {}).values() for call in eager)
        self.is_whole = hasattr(torch.autograd, "_engine_run_backward") or not has_gradients

    def before(self, line: int | None, number: int, invocation: Invocation) -> None:
        super().before(line, number, invocation)
        pair = self._pair()
        if pair and "torch" in pair[0].drew_from and not self.same_random_stream:
            self.has_other_numbers = True
            torch.manual_seed(torch.initial_seed() + len(self.calls))

    def after(self, result: Any, invocation: Invocation) -> None:
        if not (pair := self._pair()):
            return
        eager, compiled = pair
        # If Python's or numpy's generator ends in another state, that isn't rounding, so don't replay it.
        drawn = eager.drew_from - {"torch"}
        self.has_other_numbers |= any(
            eager.generators_after[n] != compiled.generators_after.get(n) for n in drawn
        )
        self._write(
            itertools.chain(leaves("result", result), invocation.inputs()), eager.results, compiled.results
        )
        rounded = {
            name: copy
            for name, copy in compiled.state_after.items()
            if difference(eager.state_after.get(name), copy, eager.dtypes).result == "rounding"
        }
        self._write(itertools.islice(invocation.state(), MOST_STATE), eager.state_after, rounded)

    def after_backward(self, returned: Any) -> None:
        super().after_backward(returned)
        if pair := self._pair():
            self._write(self.gradients(returned), *(call.results for call in pair))

    def _pair(self) -> tuple[Call, Call] | None:
        if self.current and len(self.calls) <= len(self.pairs):
            return self.pairs[len(self.calls) - 1]
        return None

    def _write(self, found: Leaves, eager: Values, compiled: Values) -> None:
        if self.has_other_numbers:
            return
        for name, value in found:
            copy = compiled.get(name)
            if not isinstance(copy, TensorCopy) or not isinstance(eager.get(name), TensorCopy):
                continue
            parts = [part for part in (name, name + SUMMED) if part in eager and part in compiled]
            if not any(difference(eager[part], compiled[part], ()).aspect == "value" for part in parts):
                continue
            self.is_whole &= isinstance(value, torch.Tensor) and copy.step == 1
            if isinstance(value, torch.Tensor) and tuple(value.shape) == copy.shape:
                flat = value.detach().reshape(-1).clone()
                flat[:: copy.step] = copy.values
                first = tuple(slice(None) if stride else slice(1) for stride in value.stride())
                value.data[first] = flat.view(value.shape)[first]
