"""Helpers that patch a library's loaders and methods without Dynamo tracing our code as the script's."""

from __future__ import annotations

import functools
import inspect
import os
from pathlib import Path
from typing import Any, Callable

from repro_templates.harness.importing import when_imported
from repro_templates.harness.request import Json
from repro_templates.models.checkpoints import import_safetensors
from repro_templates.models.context import WEIGHTS, NoStandInError, StandInContext, folder_name

# A loader takes the library's own load function, the class, the model's id and the other arguments.
Loader = Callable[[Callable[..., Any], Any, str, Json], Any]
SOURCE_NAMES = ("pretrained_model_name_or_path", "pretrained_model_or_path")
# These options choose among the hub's files, so they mean nothing for a stand-in.
HUB_OPTIONS = ("variant", "revision", "use_safetensors", "from_tf", "from_flax", "gguf_file", "dduf_file")
QUANTISATION = ("quantization_config", "load_in_8bit", "load_in_4bit")


def is_local(source: Any) -> bool:
    """Return whether a loader's argument needs no download: it is an object, or a path that exists."""
    return not isinstance(source, (str, os.PathLike)) or os.path.exists(source)  # noqa: PTH110


def replace_loader(context: StandInContext, module: str, owner: str, method: str, loader: Loader) -> None:
    """Patch a class method once `module` is imported, so that `loader` handles the loads from a hub.

    A local path still goes to the original. In the mode "real", the original loads the real weights instead.
    """

    def replace(imported: Any) -> None:
        base = vars(imported).get(owner)  # getattr would make a lazy module import more
        if not hasattr(base, method):
            return
        original = inspect.getattr_static(base, method).__func__

        @functools.wraps(original)
        def load(cls: Any, *args: Any, **options: Any) -> Any:
            args = args or tuple(options.pop(name) for name in SOURCE_NAMES if name in options)
            if not args or is_local(args[0]):
                return original(cls, *args, **options)

            def load_from(folder: Path, **kept: Any) -> Any:
                return original(cls, str(folder), *args[1:], **kept)

            _drop_hub_options(options)
            import_safetensors()
            if context.mode == "real":
                return _load_real(context, load_from, cls, str(args[0]), options)
            return loader(load_from, cls, str(args[0]), options)

        import torch._dynamo

        # A script may load its model inside a compiled function.
        setattr(base, method, classmethod(torch._dynamo.disable(load)))

    when_imported(module, replace)


def _drop_hub_options(options: Json) -> None:
    if options.get("custom_pipeline"):
        raise NoStandInError("the pipeline's code is on the hub, and remote code is never run")
    for name in (*HUB_OPTIONS, "trust_remote_code"):
        options.pop(name, None)


def _load_real(context: StandInContext, load: Callable[..., Any], cls: Any, model: str, options: Json) -> Any:
    folder = WEIGHTS / folder_name(model)
    if not folder.is_dir():
        raise NoStandInError(f"the real weights of {model} are not here")
    if hasattr(cls, "register_modules") or hasattr(cls, "state_dict") or hasattr(cls, "_model_mapping"):
        context.note(f"{model} has its real weights, from the main branch and without a variant.")
    return load(folder, **options)


def is_compiling_function() -> Any:
    """Return this release's `is_compiling` function."""
    import torch._dynamo

    return getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._dynamo.is_compiling


def adjust_arguments(owner: Any, method: str, adjust: Callable[[Json], None]) -> None:
    """Let `adjust` change the named arguments of a method's calls, except while Dynamo traces them."""
    import torch._dynamo

    found = inspect.getattr_static(owner, method, None)
    original = getattr(found, "__func__", found)
    if not inspect.isfunction(original) or getattr(original, "adjusts_arguments", False):
        return
    signature = inspect.signature(original)
    is_compiling = is_compiling_function()

    def rebind(args: Any, kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:
            return args, kwargs  # let the method itself raise the error
        adjust(bound.arguments)
        names = list(signature.parameters)[: len(args)]
        named = {name: value for name, value in bound.arguments.items() if name not in names}
        named.update(named.pop("kwargs", {}))
        return bound.args[: len(args)], named

    untraced = torch._dynamo.disable(rebind)

    def adjusted(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            args, kwargs = untraced(args, kwargs)
        return original(*args, **kwargs)

    torch._dynamo.eval_frame.skip_code(adjusted.__code__)
    functools.update_wrapper(adjusted, original)
    vars(adjusted)["adjusts_arguments"] = True
    setattr(owner, method, classmethod(adjusted) if isinstance(found, classmethod) else adjusted)


def for_each_pipeline_class(action: Callable[[Any], None]) -> None:
    """Call `action` with the class of each diffusers pipeline that is created, by a loader or directly."""

    def hook(module: Any) -> None:
        original = module.DiffusionPipeline.register_modules

        @functools.wraps(original)
        def register_modules(self: Any, **modules: Any) -> Any:
            action(type(self))
            return original(self, **modules)

        module.DiffusionPipeline.register_modules = register_modules

    when_imported("diffusers.pipelines.pipeline_utils", hook)


def fit_to_this_machine(context: StandInContext, options: Json) -> None:
    """Remove quantisation from a loader's options, and replace flash attention with sdpa, on any machine."""
    quantisation = [options.pop(name, None) for name in QUANTISATION]
    if any(quantisation):
        context.note("The stand-in is not quantised.")
    if str(options.get("attn_implementation")).startswith("flash"):
        context.note("Attention is sdpa, as flash-attn is not installed.")
        options["attn_implementation"] = "sdpa"
