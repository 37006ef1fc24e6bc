"""Ways to save a GPU's memory. Without one, offloading has the same hooks and the CPU on both sides."""

from __future__ import annotations

import functools
import importlib.util
import inspect
from typing import Any

from repro_templates.harness.importing import when_imported
from repro_templates.harness.request import Json
from repro_templates.models.context import StandInContext
from repro_templates.models.patching import adjust_arguments, for_each_pipeline_class

METHODS = ("enable_model_cpu_offload", "enable_sequential_cpu_offload")
XFORMERS_OWNERS = {
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
    "diffusers.models.modeling_utils": "ModelMixin",
}
NOTE = "Offloading has the CPU in place of the GPU, and no streams."


def install(session: StandInContext) -> None:
    def hook_pipeline(cls: Any) -> None:
        for method in METHODS:
            # The newest releases refuse to look for an accelerator in vain.
            if hasattr(cls, method) and "device" in inspect.signature(getattr(cls, method)).parameters:
                _without_a_gpu(session, cls, method, device="cpu")

    def hook_accelerate(accelerate: Any) -> None:
        # diffusers asks for cpu:0, which Dynamo takes for another device than cpu.
        for function in ("cpu_offload", "cpu_offload_with_hook"):
            _without_a_gpu(session, accelerate, function, execution_device="cpu")

    def hook_groups(module: Any) -> None:
        _without_a_gpu(session, module, "apply_group_offloading", use_stream=False, record_stream=False)

    for_each_pipeline_class(hook_pipeline)
    for module, owner in XFORMERS_OWNERS.items():
        when_imported(module, functools.partial(_without_xformers, session, owner))
    when_imported("accelerate", hook_accelerate)
    when_imported("diffusers.hooks.group_offloading", hook_groups)


def _without_xformers(session: StandInContext, owner: str, module: Any) -> None:
    def enable(*args: Any, **kwargs: Any) -> None:
        session.note("Attention is the library's default, as xformers is not installed.")

    if not importlib.util.find_spec("xformers"):
        getattr(module, owner).enable_xformers_memory_efficient_attention = enable


def _without_a_gpu(session: StandInContext, owner: Any, function: str, **forced: Any) -> None:
    adjust_arguments(owner, function, functools.partial(_force, session, forced))


def _force(session: StandInContext, forced: Json, given: Json) -> None:
    import torch

    if not torch.cuda.is_available():
        for name, value in forced.items():
            if value or name in given:
                given[name] = torch.device(value) if value == "cpu" else value
        session.note(NOTE)
