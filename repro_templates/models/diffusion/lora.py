"""Makes LoRA adapters with random weights that fit the model, for the library's own code to load."""

from __future__ import annotations

import functools
import importlib
import re
from typing import Any

from repro_templates.harness.importing import when_imported
from repro_templates.harness.request import Json
from repro_templates.models.checkpoints import new_folder, seeded
from repro_templates.models.context import NoStandInError, StandInContext, making
from repro_templates.models.patching import (
    adjust_arguments,
    for_each_pipeline_class,
    is_local,
)

# All adapters have this rank, because swapping in one of another rank would cause a recompile.
RANK = 4
ATTENTION = re.compile(r"(.*attn\w*)\.(to_[qkv]|to_out\.0)$")
SOURCE = "pretrained_model_name_or_path_or_dict"
WITHOUT_STAND_IN = {"load_ip_adapter": "an IP-Adapter", "load_textual_inversion": "a textual inversion"}


def install(context: StandInContext) -> None:
    def hook_pipeline(cls: Any) -> None:
        adjust_arguments(cls, "load_lora_weights", functools.partial(_for_pipeline, context))
        for method, what in WITHOUT_STAND_IN.items():
            adjust_arguments(cls, method, functools.partial(_refuse, what))

    def hook_models(owner: str, method: str, prefix: str, module: Any) -> None:
        adjust_arguments(vars(module).get(owner), method, functools.partial(_for_model, context, prefix))

    for_each_pipeline_class(hook_pipeline)
    for module, *place in (
        ("diffusers.loaders.peft", "PeftAdapterMixin", "load_lora_adapter", "transformer"),
        ("diffusers.loaders.unet", "UNet2DConditionLoadersMixin", "load_attn_procs", "unet"),
        ("diffusers.loaders", "UNet2DConditionLoadersMixin", "load_attn_procs", "unet"),
    ):
        when_imported(module, functools.partial(hook_models, *place))
    when_imported("peft.peft_model", functools.partial(_hook_peft, context))


def _refuse(what: str, given: Json) -> None:
    _, source, *_ = given.values()
    if not all(map(is_local, source if isinstance(source, list) else [source])):
        raise NoStandInError(f"{what} has no stand-in")


def _for_pipeline(context: StandInContext, given: Json) -> None:
    name = "unet" if hasattr(given["self"], "unet") else "transformer"
    _replace_source(context, given, getattr(given["self"], name), f"{name}.")


def _for_model(context: StandInContext, usual_prefix: str, given: Json) -> None:
    prefix = given.get("prefix", usual_prefix)
    _replace_source(context, given, given["self"], f"{prefix}." if prefix else "")


def _replace_source(context: StandInContext, given: Json, model: Any, prefix: str) -> None:
    source = given[SOURCE]
    if is_local(source):
        return
    with making(f"the LoRA {source}"):
        seed = f"{source} {given.get('kwargs', {}).get('weight_name')}"
        given[SOURCE] = _weights(getattr(model, "_orig_mod", model), prefix, seed)
    context.note(f"The LoRA {source} has random weights of rank {RANK}, on the denoiser's attention.")


def _weights(model: Any, prefix: str, seed: str) -> Json:
    import torch

    with_peft = getattr(importlib.import_module("diffusers.utils"), "USE_PEFT_BACKEND", False)
    weights = {}
    with seeded(seed):
        for path, layer in model.named_modules():
            found = ATTENTION.match(path.replace("_orig_mod.", ""))
            if not found:
                continue
            down, up = f"{found[0]}.lora_A", f"{found[0]}.lora_B"
            if not with_peft:
                stem = f"{found[1]}.processor.{found[2].replace('.0', '')}_lora"
                down, up = f"{stem}.down", f"{stem}.up"
            weights[f"{prefix}{down}.weight"] = torch.randn(RANK, layer.in_features) / layer.in_features**0.5
            weights[f"{prefix}{up}.weight"] = torch.randn(layer.out_features, RANK) / RANK
    return weights


def _hook_peft(context: StandInContext, module: Any) -> None:
    def replace_source(given: Json) -> None:
        source = given["model_id"]
        if is_local(source):
            return
        model = given["model"] if "model" in given else given["self"].get_base_model()
        with making(f"the adapter {source}"):
            given["model_id"] = _peft_adapter(model, str(source))
        given.get("kwargs", {}).pop("subfolder", None)
        context.note(f"The adapter {source} is a LoRA with random weights of rank {RANK}.")

    adjust_arguments(module.PeftModel, "from_pretrained", replace_source)
    adjust_arguments(module.PeftModel, "load_adapter", replace_source)


def _peft_adapter(model: Any, seed: str) -> str:
    peft = importlib.import_module("peft")
    is_diffusion = type(model).__module__.startswith("diffusers.")
    config = peft.LoraConfig(
        r=RANK,
        init_lora_weights=False,
        target_modules=["to_q", "to_v"] if is_diffusion else None,
        task_type="CAUSAL_LM" if re.search("CausalLM|LMHead", type(model).__name__) else None,
    )
    folder = str(new_folder({}))
    with seeded(seed):
        bare = type(model).from_config(model.config) if is_diffusion else type(model)(model.config)
        bare.name_or_path = bare.config._name_or_path = folder
        peft.get_peft_model(bare, config).save_pretrained(folder, save_embedding_layers=False)
    return folder
