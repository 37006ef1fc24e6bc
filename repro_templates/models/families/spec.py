"""The shape of an entry in the table of families."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from repro_templates.harness.request import Json


@dataclass(frozen=True)
class Part:
    classes: str  # with spaces between: the first that the release has
    config: Json


@dataclass(frozen=True)
class Family:
    ids: str  # a pattern, sought among the words of the model's name
    pipeline: str
    parts: dict[str, Part]
    prefix: str  # of the names of all its pipelines
    size: tuple[int, int] = (1024, 1024)  # the default height and width
    multiple: int = 16  # of which height and width must be
    options: Json = field(default_factory=dict)  # of the pipeline

    def variant(self, ids: str, pipeline: str = "", options: Json | None = None, **changes: Any) -> Family:
        """A change is a new part, None for no such part, or a part's changed options."""
        parts = dict(self.parts)
        for name, change in changes.items():
            parts[name] = (
                replace(parts[name], config={**parts[name].config, **change})
                if isinstance(change, dict)
                else change
            )
        kept = {name: each for name, each in parts.items() if each}
        return replace(self, ids=ids, pipeline=pipeline or self.pipeline, parts=kept, options=options or {})


def part(classes: str, **config: Any) -> Part:
    return Part(classes, config)


def clip(width: int, classes: str = "CLIPTextModel") -> Part:
    activation = "quick_gelu" if width == 768 else "gelu"
    return part(classes, hidden_size=width, projection_dim=width, hidden_act=activation, eos_token_id=2)


def vae(levels: int = 4, **config: Any) -> Part:
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * levels}
    blocks["up_block_types"] = ["UpDecoderBlock2D"] * levels
    widths = [128, 256, 512, 512][:levels]
    return part("AutoencoderKL", block_out_channels=widths, layers_per_block=2, **blocks, **config)


def unet_blocks(*down: str) -> Json:
    up = [name.replace("Down", "Up") for name in reversed(down)]
    widths = [320, 640, 1280, 1280][: len(down)]
    return {"down_block_types": list(down), "up_block_types": up, "block_out_channels": widths}


def flow(**config: Any) -> Part:
    return part("FlowMatchEulerDiscreteScheduler", **config)
