"""The float64 run: the script runs as in eager, and each operator runs again on float64 copies ("shadows").

The script sees only its own dtypes, so it takes the same branches and draws the same numbers as eager.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, Callable, Iterator

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from repro_templates.harness.closeness import equal_elements, is_inexact
from repro_templates.harness.cuda import is_capturing

# The shadows may hold this many elements: half a gigabyte, of which an operator makes a few copies.
MOST_ELEMENTS = 1 << 26
# A kernel that sums in another order errs as if its inputs were off by their last five bits.
REORDERING_ULPS = 32
TF32_EPS, BFLOAT16_EPS = 2.0**-10, 2.0**-7
# batch_norm writes to these arguments, though its schema doesn't say so.
RUNNING_STATISTICS = ("running_mean", "running_var")
MATMULS = {"mm", "addmm", "bmm", "baddbmm", "matmul", "linear"}


class NoFloat64Error(Exception):
    """An operator can't be repeated in float64."""


@dataclass
class Shadow:
    """The float64 copy of one tensor storage."""

    storage: Any  # a weak reference
    values: Any
    seen: Any  # a copy of the storage when `values` were written, to detect writes that bypass dispatch


class Float64Mode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that repeats each operator on float64 shadows of its tensors.

    With a `jitter` seed, it also adds random errors as large as rounding in the real dtype could cause.
    """

    def __init__(self, in_call: Callable[[], bool], jitter: int | None = None) -> None:
        super().__init__()
        self.in_call = in_call
        self.generator = None if jitter is None else torch.Generator().manual_seed(jitter)
        self.shadows: dict[int, Shadow] = {}
        self.elements = 0
        self.dtypes: set[str] = set()
        self.scalars: dict[float, float] = {}  # maps each result of `.item()` to its float64 counterpart
        self.lost: str | None = None  # the reason why shadowing was given up, if it was
        self.is_paused = False

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def values_of(self, tensor: Any) -> Any:
        """Return the tensor's values as float64 arithmetic computed them, or None if they aren't known."""
        try:
            return None if self.lost else self._widen(tensor)
        except (NoFloat64Error, RuntimeError):
            return None

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_capturing():  # values can't be read during a capture, and replays bypass this mode
            self.lost = self.lost or "the script captures a CUDA graph"
            return operator(*args, **kwargs)
        if self.is_paused or not self._follows(operator, _tensors((args, kwargs))):
            return operator(*args, **kwargs)
        arguments = []
        with self._giving_up(operator):
            arguments = self._arguments(operator, args, kwargs)
        result = operator(*args, **kwargs)
        self.dtypes.update(str(tensor.dtype) for tensor in _tensors((args, kwargs, result)))
        if not self.lost:
            with self._giving_up(operator):
                self._shadow(operator, (args, kwargs), result, arguments)
        return result

    @contextlib.contextmanager
    def _giving_up(self, operator: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a custom op may raise anything at a dtype that it doesn't expect
            self.lost = self.lost or f"{operator}: {error}"
            self.shadows.clear()

    def _follows(self, operator: Any, inputs: list[Any]) -> bool:
        name = operator.overloadpacket.__name__
        if getattr(operator, "is_view", False) and name != "to":
            return False
        if name.startswith(("empty", "new_empty", "resize", "set_")):
            return False
        return self.in_call() or any(_is_plain(leaf) and _key(leaf) in self.shadows for leaf in inputs)

    def _arguments(self, operator: Any, args: Any, kwargs: Any) -> list[Any]:
        """Return the argument sets to repeat the operator with. There are none for a random operator.

        The first set holds the shadows. Jitter adds two more: the shadows with errors, and the real values
        widened.
        """
        name = operator.overloadpacket.__name__
        if self.lost:
            return []
        if torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name:
            if "dropout" in name:
                raise NoFloat64Error("its mask can't be drawn twice")
            return []

        def convert(change: Callable[[Any], Any]) -> Any:
            return tree_map(
                lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else _wide_dtype(leaf),
                (args, kwargs),
            )

        arguments = [convert(lambda tensor: self._widen(tensor).clone())]
        if self.generator is not None:
            arguments.append(convert(lambda leaf: self._jitter(self._widen(leaf), _input_error(name, leaf))))
            arguments.append(convert(lambda tensor: tensor.to(_wide_dtype(tensor.dtype), copy=True)))
        return arguments

    def _shadow(self, operator: Any, given: Any, result: Any, arguments: list[Any]) -> None:
        natives = _outputs(operator, given, result)
        if not arguments:
            for native in natives:
                self._store(native, native.to(_wide_dtype(native.dtype)))
            return
        results = [operator(*args, **kwargs) for args, kwargs in arguments]
        if isinstance(result, float):
            self.scalars[result] = results[0]
        passed_on = {_key(tensor) for tensor in _tensors(given)} - {
            _key(tensor) for tensor in _written(operator, given)
        }
        outputs = [_outputs(operator, *pair) for pair in zip(arguments, results)]
        for native, wide, *jittered in zip(natives, *outputs):
            if jittered and is_inexact(native):
                disturbed, unrounded = jittered
                # Add no error where eager's result was exact, since a compiled kernel is exact there too.
                error = torch.finfo(native.dtype).eps / 2
                wide = torch.where(unrounded == native.to(wide.dtype), wide, self._jitter(disturbed, error))
            if _key(native) not in passed_on:
                self._store(native, wide)

    def _jitter(self, values: Any, error: float) -> Any:
        if not is_inexact(values):
            return values.clone()
        steps = torch.rand(values.shape, generator=self.generator, dtype=torch.float64, device="cpu") * 2 - 1
        return values * (1 + error * steps.to(values.device))

    def _widen(self, tensor: Any) -> Any:
        if not _is_plain(tensor):
            raise NoFloat64Error("a tensor is no plain, dense one")
        if tensor.numel() > MOST_ELEMENTS:
            raise NoFloat64Error("a tensor is too large")
        tensor = tensor.detach()
        shadow = self._current_shadow(tensor)
        return _view(shadow.values, tensor) if shadow else tensor.to(_wide_dtype(tensor.dtype))

    def _current_shadow(self, tensor: Any) -> Shadow | None:
        shadow = self.shadows.get(_key(tensor))
        if shadow is None:
            return None
        if shadow.seen.dtype == tensor.dtype and not (tensor.is_conj() or tensor.is_neg()):
            if len(shadow.seen) == _length(tensor) and _are_equal(_view(shadow.seen, tensor), tensor):
                return shadow
        # Allow bytes that equal their shadow, since deepcopy copies a tensor as bytes.
        elif shadow.seen.dtype != torch.uint8 or not _are_equal(shadow.seen, shadow.values):
            raise NoFloat64Error("a tensor's bits are read in another way")
        del self.shadows[_key(tensor)]
        return None

    def _store(self, native: Any, wide: Any) -> None:
        if not _is_plain(native) or native.shape != wide.shape:
            raise NoFloat64Error("its result has another form in float64")
        native = native.detach()
        shadow = self.shadows.get(_key(native))
        if not (shadow and shadow.seen.dtype == native.dtype and len(shadow.seen) == _length(native)):
            self._make_room(_length(native))
            seen = native.as_strided((_length(native),), (1,), 0).clone()
            values = seen.to(_wide_dtype(native.dtype), copy=True)
            shadow = Shadow(StorageWeakRef(native.untyped_storage()), values, seen)
            self.shadows[_key(native)] = shadow
        # An expanded tensor is written through its first element.
        first = tuple(slice(None) if stride else slice(1) for stride in native.stride())
        _view(shadow.values, native)[first].copy_(wide[first])
        _view(shadow.seen, native)[first].copy_(native[first])

    def _make_room(self, elements: int) -> None:
        self.elements += elements
        if self.elements > MOST_ELEMENTS:
            self.shadows = {
                key: shadow for key, shadow in self.shadows.items() if not shadow.storage.expired()
            }
            self.elements = elements + sum(len(shadow.seen) for shadow in self.shadows.values())
        if self.elements > MOST_ELEMENTS:
            raise NoFloat64Error("the tensors are too large")


def _input_error(operator: str, tensor: Any) -> float:
    """Return the relative error that jitter adds to this input of the operator."""
    if tensor.dtype in (torch.float64, torch.complex128):
        return float(REORDERING_ULPS * torch.finfo(torch.float64).eps)
    precision = _float32_precision(operator, tensor)
    if precision == "bf16":
        return BFLOAT16_EPS
    if precision == "tf32" and tensor.is_cuda:
        return TF32_EPS
    # 16-bit kernels accumulate in float32 too.
    return float(REORDERING_ULPS * torch.finfo(torch.float32).eps)


def _float32_precision(operator: str, tensor: Any) -> str:
    """Return the precision to which the operator may round float32 inputs, such as "tf32" or "ieee"."""
    is_conv, backends = operator.startswith("conv"), torch.backends
    if not is_conv and operator not in MATMULS:
        return "ieee"
    # Prefer torch 2.9's settings. The old setters update them, but once one is set the old getters raise.
    if hasattr(backends, "fp32_precision"):
        if tensor.is_cuda:
            settings = backends.cudnn.conv if is_conv else backends.cuda.matmul
        else:
            settings = backends.mkldnn.conv if is_conv else backends.mkldnn.matmul
        return str(settings.fp32_precision)
    if is_conv:
        return "tf32" if backends.cudnn.allow_tf32 else "ieee"
    return {"medium": "bf16", "high": "tf32"}.get(torch.get_float32_matmul_precision(), "ieee")


def _outputs(operator: Any, given: Any, result: Any) -> list[Any]:
    return _written(operator, given) + _tensors(result)


def _written(operator: Any, given: Any) -> list[Any]:
    args, kwargs = given
    return _tensors(
        [
            args[place] if place < len(args) else kwargs.get(argument.name)
            for place, argument in enumerate(operator._schema.arguments)
            if (argument.alias_info and argument.alias_info.is_write) or argument.name in RUNNING_STATISTICS
        ]
    )


def _tensors(nested: Any) -> list[Any]:
    return [leaf for leaf in tree_flatten(nested)[0] if isinstance(leaf, torch.Tensor)]


def _wide_dtype(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_complex:
        return torch.complex128
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value


def _is_plain(tensor: Any) -> bool:
    is_odd = tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not is_odd


def _are_equal(one: Any, other: Any) -> bool:
    return bool(equal_elements(one, other).all())


def _key(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _length(tensor: Any) -> int:
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())


def _view(storage: Any, tensor: Any) -> Any:
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
