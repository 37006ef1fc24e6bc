"""Stand-ins for diffusers' loaders, and for its offloading on a machine without a GPU."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import inspect
from pathlib import Path
from typing import Any, Callable

from repro_templates.harness.importing import when_imported
from repro_templates.harness.request import Json
from repro_templates.models import language, meta
from repro_templates.models.checkpoints import checkpoint, new_folder
from repro_templates.models.context import NoStandInError, StandInContext, hub_config, making
from repro_templates.models.diffusion.layouts import Layout, class_of, layout_of
from repro_templates.models.diffusion.shrink import full_config, shrink
from repro_templates.models.families import Part, part_for
from repro_templates.models.language import tokenizer_for
from repro_templates.models.patching import (
    adjust_arguments,
    fit_to_this_machine,
    for_each_pipeline_class,
    replace_loader,
)

Load = Callable[..., Any]
INDEX, SCHEDULER = "model_index.json", "scheduler_config.json"
SINGLE_FILE_LOADERS = [
    ("diffusers.loaders", "FromCkptMixin", "from_ckpt"),
    ("diffusers.loaders.single_file", "FromSingleFileMixin", "from_single_file"),
    ("diffusers.loaders.single_file_model", "FromOriginalModelMixin", "from_single_file"),
    ("diffusers.loaders.autoencoder", "FromOriginalVAEMixin", "from_single_file"),
    ("diffusers.loaders.controlnet", "FromOriginalControlNetMixin", "from_single_file"),
]
SINGLE_FILE_OPTIONS = ("config", "original_config", "original_config_file", "load_safety_checker")
OFFLOAD_METHODS = ("enable_model_cpu_offload", "enable_sequential_cpu_offload")
XFORMERS_OWNERS = {
    "diffusers.pipelines.pipeline_utils": "DiffusionPipeline",
    "diffusers.models.modeling_utils": "ModelMixin",
}


def install(context: StandInContext) -> None:
    hooks = [
        ("diffusers.pipelines.pipeline_utils", "DiffusionPipeline", "from_pretrained", _load_pipeline),
        ("diffusers.models.modeling_utils", "ModelMixin", "from_pretrained", _load_model),
        ("diffusers.models.modeling_utils", "LegacyModelMixin", "from_pretrained", _load_model),
        ("diffusers.configuration_utils", "ConfigMixin", "load_config", _load_config),
        *((*place, _load_single_file) for place in SINGLE_FILE_LOADERS),
    ]
    for module, owner, method, loader in hooks:
        replace_loader(context, module, owner, method, functools.partial(loader, context))


def _load_single_file(context: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    context.note(f"{model} is loaded with from_pretrained, not from a single file.")
    kept = {name: value for name, value in options.items() if name not in SINGLE_FILE_OPTIONS}
    return cls.from_pretrained(model, **kept)


def _load_model(context: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    subfolder = options.pop("subfolder", None) or ""
    fit_to_this_machine(context, options)
    config, origin = _real_config(context, cls, model, subfolder)
    config = {**config, **{name: options.pop(name) for name in full_config(cls, config) if name in options}}
    if context.mode == "meta":
        loaded = _on_meta(context, cls, model, config, options)
    else:
        folder = _checkpoint(context, cls, model, config, options)
        context.note(f"{cls.__name__} of {model} is a tiny model with random weights, from {origin}.")
        loaded = load(folder, **options)
    context.models.add(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _real_config(context: StandInContext, cls: Any, model: str, subfolder: str) -> tuple[Json, str]:
    config = hub_config(model, subfolder, cls.config_name)
    if config:
        return config, "its config"
    names = [base.__name__ for base in cls.__mro__]
    parts = (part_for(name, model, subfolder, context.script) for name in names)
    if cls.config_name == SCHEDULER:
        # Whatever the scheduler's class, use the config of the model's own scheduler.
        parts = (part_for(name, model, "scheduler", context.script) for name in (None, cls.__name__))
    part = next(filter(None, parts), None)
    context.guessed |= not part and cls.config_name != SCHEDULER
    return (part.config, "our table") if part else ({}, "its class's defaults")


def _checkpoint(context: StandInContext, cls: Any, model: str, config: Json, options: Json) -> Path:
    with making(cls.__name__):
        tiny = shrink(cls, config, context)
        dtype = options.get("torch_dtype") or options.get("dtype")
        return checkpoint(model, f"{cls.__name__} {tiny}", lambda: cls(**tiny), dtype)


def _on_meta(context: StandInContext, cls: Any, model: str, config: Json, options: Json) -> Any:
    with making(cls.__name__):
        return meta.full_size(context, model, lambda: cls(**full_config(cls, config)), options)


def _load_config(context: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    subfolder = options.pop("subfolder", None) or ""
    if cls.config_name == INDEX:
        config = layout_of(context, cls, model).index()
    else:
        if cls.__name__ == "AutoModel":
            named = (hub_config(model, subfolder) or {}).get("_class_name")
            part = Part(named, {}) if named else part_for(None, model, subfolder, context.script)
            if not part:
                raise NoStandInError(f"the class of {model} is unknown")
            cls = class_of(part)
        config, origin = _real_config(context, cls, model, subfolder)
        if context.mode == "tiny" and hasattr(cls, "state_dict"):
            with making(cls.__name__):
                config = shrink(cls, config, context)
            origin += ", made tiny"
        context.note(f"The options of {cls.__name__} for {model} come from {origin}.")
        config = {**config, "_class_name": cls.__name__}
    return load(new_folder({cls.config_name: config}), **options)


def _load_pipeline(context: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    fit_to_this_machine(context, options)
    with making(model):
        layout = layout_of(context, cls, model)
        folder = new_folder({INDEX: layout.index()})
        for name, part in layout.parts.items():
            if name not in options:
                _provide(context, model, name, part, folder, options)
    _describe(context, layout, model, options)
    pipeline = load(folder, **options)
    context.models.update(getattr(pipeline, name) for name in layout.denoisers if name not in options)
    return pipeline


def _provide(context: StandInContext, model: str, name: str, part: Part, folder: Path, options: Json) -> None:
    """Put a component in the pipeline's folder, or among the objects that its loader is given."""
    cls = class_of(part)
    if name.startswith("tokenizer"):
        options[name] = tokenizer_for(context, part.config["model_max_length"])
    elif getattr(cls, "config_name", None) == SCHEDULER:
        (folder / name).symlink_to(new_folder({SCHEDULER: part.config}))
    elif not hasattr(cls, "state_dict"):
        options[name] = cls(**part.config)
    elif not issubclass(cls, importlib.import_module("diffusers").ModelMixin):
        config = language.tiny_config(context, cls, part.config, component=True)
        (folder / name).symlink_to(language.tiny_checkpoint(cls, model, config))
    elif context.mode == "meta" and name != "vae":
        options[name] = _on_meta(context, cls, model, part.config, options)
        context.models.add(options[name])
    else:
        (folder / name).symlink_to(_checkpoint(context, cls, f"{model} {name}", part.config, options))


def _describe(context: StandInContext, layout: Layout, model: str, options: Json) -> None:
    models = "tiny models" if context.mode == "tiny" else "tiny encoders"
    context.note(
        f"{layout.pipeline.__name__} of {model} has {models} with random weights, from {layout.origin}."
    )
    if "safety_checker" in inspect.signature(layout.pipeline).parameters and "safety_checker" not in options:
        context.note("The safety checker is left out.")


def install_offloading(context: StandInContext) -> None:
    """Let offloading run without a GPU, with its usual hooks, and ignore requests for a missing xformers."""

    def hook_pipeline(cls: Any) -> None:
        for method in OFFLOAD_METHODS:
            # The newest releases raise if they are given no device and find no accelerator.
            if hasattr(cls, method) and "device" in inspect.signature(getattr(cls, method)).parameters:
                _without_a_gpu(context, cls, method, device="cpu")

    def hook_accelerate(accelerate: Any) -> None:
        # diffusers asks for cpu:0, which Dynamo treats as a different device from cpu.
        for function in ("cpu_offload", "cpu_offload_with_hook"):
            _without_a_gpu(context, accelerate, function, execution_device="cpu")

    def hook_groups(module: Any) -> None:
        _without_a_gpu(context, module, "apply_group_offloading", use_stream=False, record_stream=False)

    for_each_pipeline_class(hook_pipeline)
    for module, owner in XFORMERS_OWNERS.items():
        when_imported(module, functools.partial(_without_xformers, context, owner))
    when_imported("accelerate", hook_accelerate)
    when_imported("diffusers.hooks.group_offloading", hook_groups)


def _without_xformers(context: StandInContext, owner: str, module: Any) -> None:
    def enable(*args: Any, **kwargs: Any) -> None:
        context.note("Attention is the library's default, as xformers is not installed.")

    if not importlib.util.find_spec("xformers"):
        getattr(module, owner).enable_xformers_memory_efficient_attention = enable


def _without_a_gpu(context: StandInContext, owner: Any, function: str, **forced: Any) -> None:
    adjust_arguments(owner, function, functools.partial(_force, context, forced))


def _force(context: StandInContext, forced: Json, given: Json) -> None:
    import torch

    if not torch.cuda.is_available():
        for name, value in forced.items():
            if value or name in given:
                given[name] = torch.device(value) if value == "cpu" else value
        context.note("Offloading has the CPU in place of the GPU, and no streams.")
