"""Makes a class of diffusers that has no entry tiny, by the names that its kind gives to its options."""

from __future__ import annotations

import re
from typing import Any

from repro_templates.harness.request import Json
from repro_templates.models.context import StandInContext

# The last block is often unlike the others.
HEADS, BLOCKS = 2, 2
# Many of these classes have 32 groups built in, and the UNets heads of 64 channels.
AUTOENCODER_CHANNELS, UNET_CHANNELS = 32, 64
DEPTH = re.compile(r"(layers|depth|blocks)$")
HEAD_COUNTS = ("num_attention_heads", "num_heads", "n_heads")
SHARED_HEADS = re.compile(r"(kv|key_value\w*)_heads$")
INNER_WIDTHS = ("hidden_size", "dim", "embed_dim", "model_dim")
FEED_FORWARD = re.compile(r"^(ffn?_(inner_|hidden_)?(dim|size)|intermediate_size)$")


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def guess(real: Json, session: StandInContext) -> Json:
    if not any(name.endswith("block_out_channels") for name in real):
        return _transformer(real, session)
    return _unet(real, session) if "cross_attention_dim" in real else narrowed(real, AUTOENCODER_CHANNELS)


def narrowed(real: Json, channels: int) -> Json:
    """Every level of a convolutional net, with one layer."""
    shrunk: Json = {}
    for name, value in real.items():
        if name.endswith("block_out_channels") and value:
            shrunk[name] = [channels] * len(value)
        elif name.endswith(("layers_per_block", "coder_blocks")) and value:
            shrunk[name] = [1] * len(value) if isinstance(value, (list, tuple)) else 1
    return shrunk


def one_level_of_each_kind(real: Json) -> Json:
    """A UNet's options that have a value for each level."""
    down = real["down_block_types"]
    levels = [level for level, kind in enumerate(down) if not level or kind != down[level - 1]]
    shrunk: Json = {
        name: [value[level] for level in levels]
        for name, value in real.items()
        if isinstance(value, (list, tuple)) and len(value) == len(down) and "embedding" not in name
    }
    if "up_block_types" in real:
        shrunk["up_block_types"] = [real["up_block_types"][-1 - level] for level in reversed(levels)]
    return shrunk


def _unet(real: Json, session: StandInContext) -> Json:
    shrunk = {**real, **one_level_of_each_kind(real)} if "down_block_types" in real else dict(real)
    shrunk.update(narrowed(shrunk, UNET_CHANNELS))
    if real.get("num_attention_heads"):
        shrunk["num_attention_heads"] = [HEADS] * len(shrunk["block_out_channels"])
    if is_count(real["cross_attention_dim"]):
        shrunk["cross_attention_dim"] = session.width(real["cross_attention_dim"])
    return shrunk


def _transformer(real: Json, session: StandInContext) -> Json:
    """A head keeps its width, which rotary axes add up to."""
    counts = {name: value for name, value in real.items() if is_count(value)}
    shrunk = {name: min(value, BLOCKS) for name, value in counts.items() if DEPTH.search(name)}
    heads = next(filter(None, map(counts.get, HEAD_COUNTS)), None)
    stated = next(filter(None, map(counts.get, INNER_WIDTHS)), 0)
    head = heads and (counts.get("attention_head_dim") or counts.get("head_dim") or stated // heads)
    if not (heads and head):
        return shrunk
    inner = HEADS * head
    for name, value in counts.items():
        if name in (*HEAD_COUNTS, "num_cross_attention_heads"):
            shrunk[name] = HEADS
        elif SHARED_HEADS.search(name):
            shrunk[name] = HEADS if value == heads else 1
        elif name in (*INNER_WIDTHS, "caption_projection_dim", "added_kv_proj_dim"):
            shrunk[name] = inner
        elif FEED_FORWARD.search(name):
            shrunk[name] = 2 * inner
        elif name == "cross_attention_dim":
            # Captions are projected to the inner width first.
            shrunk[name] = inner if real.get("caption_channels") else session.width(value)
        elif name == "cross_attention_head_dim":
            shrunk[name] = head
    return shrunk
