"""Guesses a pipeline and its components from names and signatures, where neither hub nor table knows it."""

from __future__ import annotations

import importlib
import inspect
import re
from typing import Any

from repro_templates.harness.request import Json
from repro_templates.models.choice import is_named, part_for, spelling
from repro_templates.models.diffusers_shrinking import WIDTHS, full_config
from repro_templates.models.family import Part
from repro_templates.models.guessing import is_count
from repro_templates.models.libraries import class_of, library_with
from repro_templates.models.live_code import LiveCode
from repro_templates.models.session import NoStandInError

# For a signature that names a base class, or a list of them.
USUAL = {"scheduler": "DDIMScheduler", "text_encoder": "LlamaModel"}
# Latents with this many channels come packed, four pixels to a token.
PACKED_CHANNELS = 64


def pipeline_named_in(model: str) -> Any:
    diffusers = importlib.import_module("diffusers")
    stems = [each[: -len("Pipeline")] for each in dir(diffusers) if each.endswith("Pipeline")]
    named = [stem for stem in stems if stem != "Diffusion" and is_named(f"^{spelling(stem)}", model)]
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
