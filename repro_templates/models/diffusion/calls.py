"""Shrinks the arguments of a pipeline's call: its steps, image sizes, frames and input images."""

from __future__ import annotations

import functools
import inspect
import math
import re
from typing import Any, Mapping

from repro_templates.harness.request import Json
from repro_templates.models.context import FEW_FRAMES, StandInContext, is_picture, resampled, sides_of
from repro_templates.models.families import families_of, library_name
from repro_templates.models.patching import adjust_arguments, for_each_pipeline_class

# This is more than the 8 recompiles after which Dynamo gives up.
MOST_STEPS = 10
PICTURES = re.compile(r"(^|_)(image|video|mask)$")
# These options would resize images back to the sizes that the model was trained on.
NO_RESIZING = ("use_resolution_binning", "_auto_resize")
PIXELS_PER_LATENT = 8


def install(context: StandInContext) -> None:
    adjust = functools.partial(_adjust, context)
    for_each_pipeline_class(lambda cls: adjust_arguments(cls, "__call__", adjust))


def _adjust(context: StandInContext, given: Json) -> None:
    pipeline = next(iter(given.values()))
    defaults = {name: parameter.default for name, parameter in inspect.signature(pipeline).parameters.items()}
    denoisers = (getattr(pipeline, name, None) for name in ("unet", "transformer"))
    stands_in = any(
        getattr(denoiser, "_orig_mod", denoiser) in context.models
        for denoiser in denoisers
        if denoiser is not None
    )
    if stands_in or context.mode == "real":
        _cut_steps(context, given, defaults)
    # Leave packed and video latents alone, as their shapes don't say which size is which.
    if stands_in and getattr(given.get("latents"), "ndim", 4) == 4:
        _PipelineCall(context, pipeline, given, defaults).shrink()


def _cut_steps(context: StandInContext, given: Json, defaults: Json) -> None:
    asked = {**defaults, **given}
    steps = asked.get("num_inference_steps")
    if not isinstance(steps, int) or any(asked.get(name) is not None for name in ("timesteps", "sigmas")):
        return
    # A pipeline that starts from an image runs only the last share of the steps.
    shares = (asked.get("strength"), 1 - (asked.get("denoising_start") or 0))
    share = min(share for share in shares if isinstance(share, (int, float)))
    most = max(MOST_STEPS, math.ceil(3 / share)) if share > 0 else MOST_STEPS
    if steps > most:
        given["num_inference_steps"] = most
        context.note(f"{steps} steps are cut to {most}.")


class _PipelineCall:
    def __init__(self, context: StandInContext, pipeline: Any, given: Json, defaults: Mapping[str, Any]):
        self.context = context
        self.sizes = context.sizes
        # The sizes of inputs that a pipeline has made are already small, so they aren't shrunk again.
        self.kept_sides: set[int] = set()
        self.kept_lengths: set[int] = set()
        self.given = given
        self.defaults = defaults
        self.name = library_name(type(pipeline))
        families = families_of(type(pipeline))
        self.family = next((family for family in families[::-1] if family.pipeline == self.name), None)
        self.family = self.family or (families[-1] if families else None)
        self.multiple = self.family.multiple if self.family else 32
        self.in_latents = hasattr(pipeline, "vae")
        self.has_latent_unet = self.in_latents and hasattr(pipeline, "unet")

    def shrink(self) -> None:
        given, defaults = self.given, self.defaults
        follows_picture = (
            self.has_latent_unet and "Inpaint" not in self.name and given.get("image") is not None
        )
        pictures = [name for name in given if PICTURES.search(name) and "attention" not in name]
        for name in pictures:
            self._keep_if_shrunk(given[name], is_video=name.endswith("video"))
        self._keep_if_shrunk(given.get("latents"), scale=PIXELS_PER_LATENT)
        for name, usual in zip(("height", "width"), self.family.size if self.family else (1024, 1024)):
            if name in defaults:
                real = given.get(name) or defaults[name] or (None if follows_picture else usual)
                given[name] = real and self._side(real)
        for name in pictures:
            given[name] = self._pictures(given[name], is_video=name.endswith("video"))
        if given.get("latents") is not None:
            sides = (self._side(side * PIXELS_PER_LATENT) for side in sides_of(given["latents"]))
            given["latents"] = resampled(given["latents"], *(side // PIXELS_PER_LATENT for side in sides))
        if "num_frames" in defaults:
            given["num_frames"] = self._frames(given.get("num_frames") or defaults["num_frames"] or 49)
        if "max_area" in defaults:
            given["max_area"] = given["height"] * given["width"]
        for name in NO_RESIZING:
            if name in defaults and given.get(name, True):
                given[name] = False
                self.context.note(f"The pipeline is called with {name}=False.")

    def _keep_if_shrunk(self, value: Any, *, is_video: bool = False, scale: int = 1) -> None:
        if isinstance(value, list):
            if is_video and (len(value) <= FEW_FRAMES or len(value) in self.sizes.lengths.values()):
                self.kept_lengths.add(len(value))
            for item in value:
                self._keep_if_shrunk(item)
        elif is_picture(value) or getattr(value, "ndim", 0) >= 2:
            sides = [side * scale for side in sides_of(value)]
            if all(map(self.sizes.is_shrunk, sides)):
                self.kept_sides.update(sides)

    def _side(self, real: int) -> int:
        if real in self.kept_sides:
            return real
        small = self.sizes.side(
            real, self.multiple, in_latents=self.in_latents, keeps_remainder=self.has_latent_unet
        )
        if small != real:
            self.context.note(f"A height or width of {real} pixels becomes {small}.")
        return small

    def _frames(self, real: int) -> int:
        few = real if real in self.kept_lengths else self.sizes.frames(real)
        if few != real:
            self.context.note(f"{real} frames become {few}.")
        return few

    def _pictures(self, value: Any, *, is_video: bool = False) -> Any:
        if isinstance(value, list):
            frames = value[: self._frames(len(value))] if is_video else value
            return [self._pictures(frame) for frame in frames]
        if not is_picture(value) and getattr(value, "ndim", 0) < 2:
            return value
        sides = sides_of(value)
        small = [self._side(side) for side in sides]
        return value if tuple(small) == sides else resampled(value, *small)
