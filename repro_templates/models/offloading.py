"""Without a GPU, offloading puts the same hooks on a model, with the CPU on both sides."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from repro_templates.harness.importing import when_imported
from repro_templates.harness.request import Json
from repro_templates.models.patching import adjust_arguments, for_each_pipeline_class
from repro_templates.models.session import Session

METHODS = ("enable_model_cpu_offload", "enable_sequential_cpu_offload")
NOTE = "Offloading has the CPU in place of the GPU, and no streams."


def install(session: Session) -> None:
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
    when_imported("accelerate", hook_accelerate)
    when_imported("diffusers.hooks.group_offloading", hook_groups)


def _without_a_gpu(session: Session, owner: Any, function: str, **forced: Any) -> None:
    adjust_arguments(owner, function, functools.partial(_force, session, forced))


def _force(session: Session, forced: Json, given: Json) -> None:
    import torch

    if not torch.cuda.is_available():
        for name, value in forced.items():
            if value or name in given:
                given[name] = torch.device(value) if value == "cpu" else value
        session.note(NOTE)
