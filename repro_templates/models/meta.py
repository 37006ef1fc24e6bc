"""Builds a model at full size on the meta device, where it has shapes and dtypes but no values."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from repro_templates.harness.request import Json
from repro_templates.models.checkpoints import seeded
from repro_templates.models.context import StandInContext
from repro_templates.models.patching import is_compiling_function

ENTRY_METHODS = ("forward", "encode", "decode")
VAE_MODULES = ("diffusers.models.autoencoders.vae", "diffusers.models.vae")


def full_size(context: StandInContext, name: str, build: Callable[[], Any], options: Json) -> Any:
    """Build a meta model whose calls return real zeros, and make all pipelines report a real `device`."""
    import torch

    with seeded(name), torch.device("meta"):
        model = build().eval()
    dtype = options.get("torch_dtype") or options.get("dtype")
    if isinstance(dtype, torch.dtype):
        torch.nn.Module.to(model, dtype)
    _keep_on_meta(model)
    for method in ENTRY_METHODS:
        if hasattr(model, method):
            setattr(model, method, _with_real_tensors(getattr(model, method)))
    pipelines = sys.modules.get("diffusers.pipelines.pipeline_utils")
    if pipelines:
        # Schedulers need values, so the pipeline itself stays on a real device.
        pipelines.DiffusionPipeline.device = property(lambda _: _real_device())
    context.note(f"{type(model).__name__} of {name} is at full size on the meta device, and gives zeros.")
    return model


def _keep_on_meta(model: Any) -> None:
    import torch

    def apply(change: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        def retype(tensor: Any) -> Any:
            return tensor.to("meta", change(torch.empty([0] * tensor.ndim, dtype=tensor.dtype)).dtype)

        return type(model)._apply(model, retype, *args, **kwargs)

    model._apply = apply


def _with_real_tensors(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method so that it moves its arguments to the meta device, and returns real zeros."""
    import torch._dynamo

    is_compiling = is_compiling_function()
    enter, leave = torch._dynamo.disable(_to_meta), torch._dynamo.disable(_to_zeros)
    found = (getattr(sys.modules.get(name), "DiagonalGaussianDistribution", None) for name in VAE_MODULES)
    distributions, device = tuple(filter(None, found)), _real_device()

    def call(*args: Any, **kwargs: Any) -> Any:
        # The script's own compiled function is calling this. We must not cause a graph break, so the moves
        # go into its graph, as code that every release of Dynamo can trace.
        if is_compiling():
            return _to_zeros(method(*_to_meta(args), **_to_meta(kwargs)), device, distributions)
        return leave(method(*enter(args), **enter(kwargs)), device, distributions)

    torch._dynamo.eval_frame.skip_code(call.__code__)
    return functools.update_wrapper(call, method)


def _real_device() -> Any:
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _to_meta(value: Any) -> Any:
    return _map(value, lambda tensor: tensor.to("meta"), ())


def _to_zeros(value: Any, device: Any, distributions: tuple[type, ...]) -> Any:
    return _map(value, lambda tensor: tensor.new_zeros(tensor.shape, device=device), distributions)


def _map(value: Any, change: Callable[[Any], Any], distributions: tuple[type, ...]) -> Any:
    import torch

    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return type(value)(**{name: _map(item, change, distributions) for name, item in value.items()})
    if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
        return type(value)([_map(item, change, distributions) for item in value])
    for distribution in distributions:
        if isinstance(value, distribution):
            return distribution(change(value.parameters))  # type: ignore[attr-defined]
    return value
