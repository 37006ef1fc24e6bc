"""A model at its full size on the meta device: it has shapes and types, but no values."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from repro_templates.harness.request import Json
from repro_templates.models.checkpoints import seeded
from repro_templates.models.session import Session


def full_size(session: Session, name: str, build: Callable[[], Any], options: Json) -> Any:
    import torch

    with seeded(name), torch.device("meta"):
        model = build().eval()
    dtype = options.get("torch_dtype") or options.get("dtype")
    if isinstance(dtype, torch.dtype):
        torch.nn.Module.to(model, dtype)
    _keep_on_meta(model)
    model.meta_boundary = _Boundary(model)
    _patch_once()
    session.note(f"{type(model).__name__} of {name} is at full size on the meta device, and gives zeros.")
    return model


def _keep_on_meta(model: Any) -> None:
    import torch

    def apply(change: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        def retype(tensor: Any) -> Any:
            return tensor.to("meta", change(torch.empty([0] * tensor.ndim, dtype=tensor.dtype)).dtype)

        return type(model)._apply(model, retype, *args, **kwargs)

    model._apply = apply


class _Boundary:
    """Takes a call's tensors to the meta device, and brings zeros back in place of its results."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.attach()

    def attach(self) -> None:
        self.hooks = [
            self.model.register_forward_pre_hook(
                lambda _, args, kwargs: (_to_meta(args), _to_meta(kwargs)), with_kwargs=True
            ),
            self.model.register_forward_hook(lambda _, args, result: _to_zeros(result)),
        ]

    def cross(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Round a compiled call, which must not find our hooks."""
        for hook in self.hooks:
            hook.remove()
        try:
            return _to_zeros(call(*_to_meta(args), **_to_meta(kwargs)))
        finally:
            self.attach()


@functools.lru_cache(maxsize=None)
def _patch_once() -> None:
    import torch._dynamo

    compiled = torch._dynamo.eval_frame.OptimizedModule
    original = compiled.__call__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        boundary = getattr(self._orig_mod, "meta_boundary", None)
        if boundary:
            return boundary.cross(functools.partial(original, self), args, kwargs)
        return original(self, *args, **kwargs)

    compiled.__call__ = call
    pipelines = sys.modules.get("diffusers.pipelines.pipeline_utils")
    if pipelines:
        # Schedulers need values, so the pipeline itself stays on a real device.
        pipelines.DiffusionPipeline.device = property(lambda _: _real_device())


def _real_device() -> Any:
    import torch

    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _to_meta(value: Any) -> Any:
    return _map(value, lambda tensor: tensor.to("meta"))


def _to_zeros(value: Any) -> Any:
    return _map(value, lambda tensor: tensor.new_zeros(tensor.shape, device=_real_device()))


def _map(value: Any, change: Callable[[Any], Any]) -> Any:
    import torch

    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([_map(item, change) for item in value])
    if isinstance(value, dict):
        return type(value)(**{name: _map(item, change) for name, item in value.items()})
    return value
