"""Finds a pipeline's components: from the hub's configs, else our table, else its class's signature."""

from __future__ import annotations

import importlib
import importlib.util
import inspect
import re
from dataclasses import dataclass
from typing import Any

from repro_templates.harness.request import Json
from repro_templates.models.context import NoStandInError, StandInContext, hub_config
from repro_templates.models.diffusion.shrink import WIDTHS, full_config, is_count
from repro_templates.models.families import (
    Part,
    family_of_pipeline,
    is_named,
    library_name,
    name_pattern,
    part_for,
)
from repro_templates.models.language import CLIP_TOKENS, MOST_TOKENS
from repro_templates.models.live_code import LiveCode

# The classes to use when a signature names only a base class, or a list of classes.
USUAL = {"scheduler": "DDIMScheduler", "text_encoder": "LlamaModel"}
# Latents with this many channels come packed, four pixels to a token.
PACKED_CHANNELS = 64
# These only check or mark the finished image.
LEFT_OUT = ("safety_checker", "watermarker")
TOKENIZER = "PreTrainedTokenizerFast"


def class_of(part: Part) -> Any:
    name = exported_name(part)
    return getattr(library_with(name), name)


def exported_name(part: Part) -> str:
    for name in part.classes.split():
        if library_with(name):
            return name
    raise NoStandInError(f"these releases have no {part.classes.split()[0]}")


def library_with(name: str) -> Any:
    installed = filter(importlib.util.find_spec, ("diffusers", "transformers"))
    return next((module for module in map(importlib.import_module, installed) if hasattr(module, name)), None)


def pipeline_named_in(model: str) -> Any:
    diffusers = importlib.import_module("diffusers")
    stems = [name[: -len("Pipeline")] for name in dir(diffusers) if name.endswith("Pipeline")]
    named = [stem for stem in stems if stem != "Diffusion" and is_named(f"^{name_pattern(stem)}", model)]
    if not named:
        raise NoStandInError(f"the hub gave no config for {model}, and its name tells no pipeline")
    return getattr(diffusers, max(named, key=len) + "Pipeline")


def parts_in_the_signature(pipeline: Any, model: str, script: LiveCode) -> dict[str, Part]:
    parts = {}
    for name, parameter in inspect.signature(pipeline).parameters.items():
        words = re.findall(r"\b[A-Z]\w+", str(parameter.annotation).replace("PreTrainedModel", "Model"))
        found = next(filter(library_with, words), USUAL.get(name))
        if found and parameter.default is parameter.empty and not name.startswith("tokenizer"):
            known = part_for(found, model, name, script)
            parts[name] = Part(found, known.config if known else {})
    denoiser = parts.get("transformer") or parts.get("unet")
    if denoiser:
        _fit_to(full_config(class_of(denoiser), denoiser.config), parts)
    return parts


def _fit_to(denoiser: Json, parts: dict[str, Part]) -> None:
    """Change the text encoder's width and the VAE's channels in `parts` to fit the denoiser's config."""
    names = [name for name in (*WIDTHS, "cross_attention_dim") if not name.startswith("pooled")]
    width = next(filter(is_count, map(denoiser.get, names)), None)
    if width and "text_encoder" in parts and "text_encoder_2" not in parts:
        encoder = parts["text_encoder"].classes
        parts["text_encoder"] = Part(encoder, {"d_model" if "T5" in encoder else "hidden_size": width})
    channels = denoiser.get("in_channels")
    if channels and "vae" in parts and parts["vae"].classes == "AutoencoderKL":
        latent = channels // 4 if channels >= PACKED_CHANNELS else channels
        parts["vae"] = Part(
            "AutoencoderKL", {**parts["vae"].config, "latent_channels": latent, "shift_factor": 0.0}
        )


@dataclass(frozen=True)
class Layout:
    """A pipeline's class, components and options. `origin` says where they came from."""

    pipeline: Any
    parts: dict[str, Part]
    options: Json
    origin: str

    @property
    def denoisers(self) -> list[str]:
        return [name for name in ("unet", "transformer") if name in self.parts]

    def index(self) -> Json:
        """Return the pipeline's model_index.json."""
        parameters = inspect.signature(self.pipeline).parameters
        index: Json = {
            name: [None, None]
            for name, parameter in parameters.items()
            if parameter.default is parameter.empty
        }
        for name, part in self.parts.items():
            # Leave out an optional tokenizer, or the loader looks for its files though it has the object.
            if name in index or part.classes != TOKENIZER:
                index[name] = [class_of(part).__module__.partition(".")[0], exported_name(part)]
        options = {**self.options, "requires_safety_checker": False}
        index.update({name: value for name, value in options.items() if name in parameters})
        release = importlib.import_module("diffusers").__version__
        return {**index, "_class_name": self.pipeline.__name__, "_diffusers_version": release}


def layout_of(context: StandInContext, cls: Any, model: str) -> Layout:
    is_general = cls.__name__ == "DiffusionPipeline" or library_name(cls).startswith("Auto")
    pipeline = None if is_general else cls
    index = hub_config(model, "", "model_index.json")
    family = family_of_pipeline(pipeline, model)
    if index:
        pipeline = pipeline or class_of(Part(index["_class_name"], {}))
        options = {name: value for name, value in index.items() if not isinstance(value, list)}
        parts, origin = _parts_on_the_hub(model, index), "its configs"
    elif family:
        pipeline = pipeline or class_of(Part(family.pipeline, {}))
        # A ControlNet is loaded by the script itself.
        parts = {name: part for name, part in family.parts.items() if name != "controlnet"}
        options, origin = family.options, "our table"
    else:
        pipeline = pipeline or pipeline_named_in(model)
        parts = parts_in_the_signature(pipeline, model, context.script)
        options, origin, context.guessed = {}, "its classes' defaults", True
    parameters = inspect.signature(pipeline).parameters
    parts = {name: part for name, part in parts.items() if name in parameters and name not in LEFT_OUT}
    for name, encoder in list(parts.items()):
        if name.startswith("text_encoder"):
            length = CLIP_TOKENS if re.match("CLIP|Bert", encoder.classes) else MOST_TOKENS
            parts[name.replace("text_encoder", "tokenizer")] = Part(TOKENIZER, {"model_max_length": length})
    if "processor" in parameters:
        raise NoStandInError(
            f"{pipeline.__name__} needs a processor of images and text, which has no stand-in"
        )
    return Layout(pipeline, parts, options, origin)


def _parts_on_the_hub(model: str, index: Json) -> dict[str, Part]:
    parts = {}
    for name, entry in index.items():
        if not (isinstance(entry, list) and len(entry) == 2 and entry[0]) or name in LEFT_OUT:
            continue
        if entry[0] not in ("diffusers", "transformers"):
            raise NoStandInError(f"the {name} of {model} is of neither diffusers nor transformers")
        if re.search("Processor|FeatureExtractor", entry[1]):
            parts[name] = Part(entry[1].replace("CLIPFeatureExtractor", "CLIPImageProcessor"), {})
        elif "Tokenizer" not in entry[1]:
            file = "scheduler_config.json" if "Scheduler" in entry[1] else "config.json"
            parts[name] = Part(entry[1], hub_config(model, name, file) or {})
    return parts
