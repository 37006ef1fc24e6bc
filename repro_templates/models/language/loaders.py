"""Answers transformers' loaders: models, configs, tokenizers and processors."""

from __future__ import annotations

import copy
import functools
import importlib
from pathlib import Path
from typing import Any, Callable

from repro_templates.harness.request import Json
from repro_templates.models import meta
from repro_templates.models.checkpoints import checkpoint, new_folder
from repro_templates.models.context import NoStandInError, StandInContext, making
from repro_templates.models.families.lookup import is_named, library_name, part_for, spelling
from repro_templates.models.families.table import LANGUAGE_MODELS
from repro_templates.models.language.shrink import shrink
from repro_templates.models.language.tokenizer import tokenizer_for, write_alphabet
from repro_templates.models.patching import fit_to_this_machine, replace_loader
from repro_templates.models.paths import hub_config

Load = Callable[..., Any]
TOKENIZER_OPTIONS = ("padding_side", "truncation_side", "model_max_length")


def install(session: StandInContext) -> None:
    hooks = [
        ("modeling_utils", "PreTrainedModel", _load_model),
        ("models.auto.auto_factory", "_BaseAutoModelClass", _load_model),
        ("configuration_utils", "PretrainedConfig", _load_config),
        ("models.auto.configuration_auto", "AutoConfig", _load_config),
        ("tokenization_utils_base", "PreTrainedTokenizerBase", _load_tokenizer),
        ("models.auto.tokenization_auto", "AutoTokenizer", _load_tokenizer),
        ("generation.configuration_utils", "GenerationConfig", _load_generation_config),
        ("image_processing_utils", "ImageProcessingMixin", _load_processor),
        ("feature_extraction_utils", "FeatureExtractionMixin", _load_processor),
        ("processing_utils", "ProcessorMixin", _load_processor),
        ("models.auto.image_processing_auto", "AutoImageProcessor", _load_processor),
        ("models.auto.feature_extraction_auto", "AutoFeatureExtractor", _load_processor),
        ("models.auto.processing_auto", "AutoProcessor", _load_processor),
    ]
    for module, owner, loader in hooks:
        load = functools.partial(loader, session)
        replace_loader(session, f"transformers.{module}", owner, "from_pretrained", load)


def tiny_config(session: StandInContext, cls: Any, real: Json, *, component: bool) -> Any:
    config = _parse(cls, real)
    return type(config).from_dict(shrink(config.to_dict(), session, component=component))


def tiny_checkpoint(cls: Any, model: str, config: Any) -> Path:
    return checkpoint(model, f"{cls.__name__} {config.to_json_string()}", lambda: _build(cls, config))


def _build(cls: Any, config: Any) -> Any:
    config = copy.deepcopy(config)
    return cls.from_config(config) if hasattr(cls, "_model_mapping") else cls(config)


def _parse(cls: Any, real: Json) -> Any:
    """Through the library's loader, which knows how to take one tower out of CLIP's config."""
    parser = getattr(cls, "config_class", None) or (cls if getattr(cls, "model_type", None) else None)
    parser = parser or importlib.import_module("transformers").AutoConfig
    own = {name: value for name, value in real.items() if name != "auto_map"}
    return parser.from_pretrained(str(new_folder({"config.json": own})))


def _real_config(session: StandInContext, cls: Any, model: str, subfolder: str) -> tuple[Json, str]:
    config = hub_config(model, subfolder)
    if config:
        return config, "its config"
    is_general = library_name(cls).startswith(("Auto", "Pre"))
    if session.uses_diffusers or subfolder:
        part = part_for(None if is_general else library_name(cls), model, subfolder, session.script)
        if part:
            encoder = getattr(importlib.import_module("transformers"), part.classes)
            return {**part.config, "model_type": encoder.config_class.model_type}, "our table"
    own_type = getattr(getattr(cls, "config_class", cls), "model_type", None)
    for pattern, known in LANGUAGE_MODELS.items():
        if is_named(pattern, model) and own_type in (None, "", known["model_type"]):
            return known, "our table"
    return {"model_type": own_type or _type_named_in(model)}, "its class's defaults"


def _type_named_in(model: str) -> str:
    types = importlib.import_module("transformers").CONFIG_MAPPING.keys()
    named = [name for name in types if is_named(spelling(name), model)]
    if not named:
        raise NoStandInError(f"the hub gave no config for {model}, and its name tells no type of model")
    return str(max(named, key=lambda name: len(spelling(name))))


def _config_for(session: StandInContext, cls: Any, model: str, options: Json) -> tuple[Any, str]:
    real, origin = _real_config(session, cls, model, options.pop("subfolder", None) or "")
    if session.mode == "meta" and not session.uses_diffusers:
        return _parse(cls, real), origin
    return tiny_config(session, cls, real, component=session.uses_diffusers), origin


def _load_model(session: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    fit_to_this_machine(session, options)
    with making(model):
        config, origin = options.get("config"), "the script's config"
        if not hasattr(config, "to_dict"):
            options.pop("config", None)
            config, origin = _config_for(session, cls, model, options)
            # Such as num_labels, which changes the shape of the weights.
            changed = [name for name in options if hasattr(config, name) and "dtype" not in name]
            config.update({name: options[name] for name in changed})
        options.pop("subfolder", None)
        if session.mode == "meta" and not session.uses_diffusers:
            return meta.full_size(session, model, lambda: _build(cls, config), options)
        folder = tiny_checkpoint(cls, model, config)
    session.note(f"{cls.__name__} of {model} is a tiny model with random weights, from {origin}.")
    return load(folder, **options)


def _load_config(session: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    with making(model):
        config, origin = _config_for(session, cls, model, options)
        folder = new_folder({})
        config.save_pretrained(str(folder))
    size = "made tiny" if session.mode == "tiny" else "at full size"
    session.note(f"The options of {model} come from {origin}, {size}.")
    return load(folder, **options)


def _load_generation_config(session: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    name = "generation_config.json"
    return load(new_folder({name: hub_config(model, options.pop("subfolder", ""), name) or {}}), **options)


def _load_tokenizer(session: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    return _tokenizer(session, library_name(cls), model, options)


def _tokenizer(session: StandInContext, class_name: str, model: str, options: Json) -> Any:
    is_clip = "CLIP" in class_name or is_named("clip", model)
    if not is_clip and options.get("subfolder"):
        encoder = part_for(
            None, model, options["subfolder"].replace("tokenizer", "text_encoder"), session.script
        )
        is_clip = bool(encoder and "CLIP" in encoder.classes)
    kept = {name: options[name] for name in TOKENIZER_OPTIONS if name in options}
    with making(f"the tokenizer of {model}"):
        return tokenizer_for(session, 77 if is_clip else 512, **kept)


def _load_processor(session: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    name, subfolder = "preprocessor_config.json", options.pop("subfolder", None) or ""
    with making(f"the processor of {model}"):
        real = hub_config(model, subfolder, name)
        files = {name: {key: value for key, value in (real or {}).items() if key != "auto_map"}}
        if library_name(cls).startswith("Auto") or hasattr(cls, "get_processor_dict"):
            files["config.json"] = {
                "model_type": _real_config(session, cls, model, subfolder)[0]["model_type"]
            }
        if not real:
            session.note(f"The processor of {model} has its class's defaults.")
        folder = new_folder(files)
        write_alphabet(folder)
        return load(folder, **options)
