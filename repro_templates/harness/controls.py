"""Control experiments that show whether a failure under the compiler is really the script's own fault.

The compiler looks further than one eager call does, so eager is tried with other sizes and with a backward
pass. Code without guards, such as an exported program or a function marked `allow_in_graph`, is traced again
in case it was only stale. Custom ops are checked as by torch.library.opcheck, on their real arguments.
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

# A dynamic dimension's upper bound is tried only if it is at most this many times the example's size.
MOST_GROWTH = 256
UNGUARDED_DECORATORS = ("allow_in_graph", "assume_constant_result", "nonstrict_trace")
MOST_SAMPLES = 8  # how many calls of each custom op are checked
# These messages mean a broken op. Any other error is the check's own, as for a dtype that it can't compare.
BROKEN = re.compile(
    r"is not defined (as mutable|to alias)|alias.* unexpectedly|When comparing the output|no fake impl"
)
# A function that takes a call's `args` and `kwargs`, and returns a program that is traced for them.
Retrace = Callable[[Any, Any], Any]


class Declared(NamedTuple):
    tensor: Any
    dim: int
    name: object  # dimensions with the same name are resized together
    most: Any  # the declared upper bound, if there is one


def backward_fails(function: Callable[..., Any], args: Any, kwargs: Any, script: str) -> bool:
    """Return whether a backward pass through the function's results fails in the script's own code."""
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
    """Return whether eager fails at another size of a dimension that the script declares as dynamic."""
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
    """Yield the dimensions marked with `mark_dynamic`. Those of equal size may have to stay equal."""
    for tensor in tensors:
        bounds = {each.dim: each.max for each in getattr(tensor, "_dynamo_dynamic_range", ())}
        for dim in getattr(tensor, "_dynamo_dynamic_indices", ()):
            yield Declared(tensor, dim, tensor.shape[dim], bounds.get(dim))


def _exported(model: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> list[Declared]:
    """Return the dimensions that `dynamic_shapes` declares, or none if it is nested or has derived sizes."""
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
                return []  # with `Dim.AUTO` and the like, only torch knows which sizes must agree
    return declared


def _sizes(declared: Declared) -> list[int]:
    """Return larger sizes to try. They are multiples of the original, so they keep its divisibility."""
    size, most = declared.tensor.shape[declared.dim], declared.most
    if not isinstance(most, int):
        return [2 * size]
    return [each for each in (2 * size, most // size * size) if size < each <= min(most, MOST_GROWTH * size)]


def _resized(tensor: Any, group: list[Declared], size: int) -> Any:
    for dim in [each.dim for each in group if each.tensor is tensor]:
        tensor = sys.modules["torch"].cat([tensor] * (size // tensor.shape[dim]), dim)
    return tensor


def drops_guards(options: Json) -> bool:
    """Return whether these `options` of torch.compile, or a setting, let a graph go stale on purpose."""
    inductor = sys.modules.get("torch._inductor.config")
    stance = getattr(sys.modules.get("torch._dynamo.eval_frame"), "_stance", None)
    freezes = options.get("freezing", getattr(inductor, "freezing", False))
    return bool(freezes or "guard_filter_fn" in options or getattr(stance, "skip_guard_eval_unsafe", False))


def first_failing_call(compiled: Json, comparison: Json) -> int | None:
    """Return the number of the first call that raised in compiled code, or gave another or unclear result."""
    calls = [error["call"] for error in compiled.get("call_errors", ()) if error["stage"] == "runtime"]
    if comparison.get("result") in ("different", "unclear") and comparison.get("call") is not None:
        calls.append(comparison["call"])
    return min(calls, default=None)


def copy_of_inputs(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Copy each tensor separately, so that tracing can't change an input or see two inputs as one."""
    from torch.utils._pytree import tree_map_only

    copies: tuple[Any, Any] = tree_map_only(sys.modules["torch"].Tensor, _copied, (args, kwargs or {}))
    return copies


def differ_in_shapes_only(example: Any, inputs: Any) -> bool:
    """Return whether the two sets of inputs are the same, apart from their tensors' sizes and values."""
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


def watch_definitions(library: Any, script: str, defined: set[str]) -> None:
    """Patch `torch.library` to add to `defined` each custom op that the script itself defines."""
    original = library.Library.define

    def define(self: Any, schema: str, *args: Any, **kwargs: Any) -> Any:
        files = [frame.filename for frame in traceback.extract_stack()]
        outside = [
            file
            for file in files
            if "/torch/" not in file and HARNESS not in file and "/functools" not in file
        ]
        if outside[-1:] == [script]:
            name = schema.partition("(")[0].rpartition("::")[2].partition(".")[0].strip()
            defined.add(f"{self.ns}::{name}")
        return original(self, schema, *args, **kwargs)

    library.Library.define = define


def collect_samples(
    defined: set[str], in_call: Callable[[], bool], samples: list[Any], changed: dict[str, str]
) -> Any:
    """Return a dispatch mode that copies into `samples` the arguments of the `defined` ops in compiled calls.

    If an op that is declared pure changes a Python variable, `changed` maps that variable to the op.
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
    """Return the supposedly pure op that changes the state in which the two runs differ, if there is one."""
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
    """Check each sample against its op's schema and fake kernel. Yield the op and message of each failure."""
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
