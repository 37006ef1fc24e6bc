"""Makes the config of a diffusers model tiny. Every option that this module doesn't name is kept.

Well-known classes have an entry in `ENTRIES`. For any other, `guess` goes by the names of its options.
"""

from __future__ import annotations

import inspect
import re
from typing import Any, Callable

from repro_templates.harness.request import Json
from repro_templates.models.context import StandInContext

# Two blocks are kept, because the last block often differs from the others.
BLOCKS = 2
# HEAD is the narrowest head that a GPU's fused kernels and flex_attention accept.
HEADS, HEAD = 2, 16
INNER = HEADS * HEAD
# Many of these classes have 32 norm groups built in, and the UNets have heads of 64 channels.
AUTOENCODER_CHANNELS, UNET_CHANNELS = 32, 64
DEPTH = re.compile(r"(layers|depth|blocks)$")
HEAD_COUNTS = ("num_attention_heads", "num_heads", "n_heads")
SHARED_HEADS = re.compile(r"(kv|key_value\w*)_heads$")
INNER_WIDTHS = ("hidden_size", "dim", "embed_dim", "model_dim")
FEED_FORWARD = re.compile(r"^(ffn?_(inner_|hidden_)?(dim|size)|intermediate_size)$")
ROPE_AXES = [4, 6, 6]
POOLED_WIDTH_OF_SDXL = 1280
DEPTHS = ("num_layers", "num_single_layers", "num_refiner_layers")
# These options give the width of an encoder's output.
WIDTHS = (
    *("joint_attention_dim", "pooled_projection_dim", "text_embed_dim", "text_dim"),
    *("caption_channels", "cap_feat_dim", "context_in_dim", "text_in_dim"),
    *("image_dim", "encoder_hid_dim", "cross_attention_dim_t5"),
)
Entry = Callable[[Json, StandInContext], Json]


def is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def guess(real: Json, context: StandInContext) -> Json:
    """Return the options to change in a class that has no entry, judging its kind by their names."""
    if not any(name.endswith("block_out_channels") for name in real):
        return _transformer(real, context)
    return _unet(real, context) if "cross_attention_dim" in real else narrowed(real, AUTOENCODER_CHANNELS)


def narrowed(real: Json, channels: int) -> Json:
    """Return options that give each level of a convolutional net this many channels and one layer."""
    shrunk: Json = {}
    for name, value in real.items():
        if name.endswith("block_out_channels") and value:
            shrunk[name] = [channels] * len(value)
        elif name.endswith(("layers_per_block", "coder_blocks")) and value:
            shrunk[name] = [1] * len(value) if isinstance(value, (list, tuple)) else 1
    return shrunk


def one_level_of_each_kind(real: Json) -> Json:
    """Return a UNet's per-level options, keeping one level from each run of the same block type."""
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


def _unet(real: Json, context: StandInContext) -> Json:
    shrunk = {**real, **one_level_of_each_kind(real)} if "down_block_types" in real else dict(real)
    shrunk.update(narrowed(shrunk, UNET_CHANNELS))
    if real.get("num_attention_heads"):
        shrunk["num_attention_heads"] = [HEADS] * len(shrunk["block_out_channels"])
    if is_count(real["cross_attention_dim"]):
        shrunk["cross_attention_dim"] = context.width(real["cross_attention_dim"])
    return shrunk


def _transformer(real: Json, context: StandInContext) -> Json:
    """Cut a transformer's blocks and heads. A head keeps its width, as the rotary axes must add up to it."""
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
            shrunk[name] = inner if real.get("caption_channels") else context.width(value)
        elif name == "cross_attention_head_dim":
            shrunk[name] = head
    return shrunk


def transformer(**fixed: Any) -> Entry:
    """Return an entry that cuts a transformer's blocks and heads, and sets the `fixed` options."""

    def shrink(real: Json, context: StandInContext) -> Json:
        depths = {name: min(real[name], context.depth) for name in DEPTHS if name in real}
        changes = {name: value for name, value in fixed.items() if real.get(name, True) is not None}
        return {"num_attention_heads": HEADS, "attention_head_dim": HEAD, **depths, **changes}

    return shrink


def sd3(real: Json, context: StandInContext) -> Json:
    # The last block differs from the others, so always keep two.
    dual = [0] if real.get("dual_attention_layers") else []
    return transformer(caption_projection_dim=INNER, num_layers=2, dual_attention_layers=dual)(real, context)


def pixart(real: Json, context: StandInContext) -> Json:
    if real.get("norm_type") != "ada_norm_single":
        return guess(real, context)  # Transformer2DModel serves other models too
    # Use three heads, because the width is split among the embeddings of height, width and their ratio.
    return {**transformer(num_attention_heads=3)(real, context), "cross_attention_dim": 3 * HEAD}


def cogvideox(real: Json, context: StandInContext) -> Json:
    shrunk = transformer(time_embed_dim=INNER, ofs_embed_dim=INNER)(real, context)
    # Learned positions fit only one size of video. This is what 49 frames of 480 x 720 shrink to.
    size = {"sample_height": 10, "sample_width": 14, "sample_frames": 9}
    return shrunk if context.has_own_inputs or real.get("patch_size_t") else {**shrunk, **size}


def unet(real: Json, context: StandInContext) -> Json:
    shrunk = one_level_of_each_kind(real)
    down = shrunk["down_block_types"]
    # Blocks with cross-attention read attention_head_dim as the number of heads.
    crossing = any(kind.startswith("CrossAttn") for kind in down)
    shrunk.update(
        block_out_channels=[HEAD, *[INNER] * (len(down) - 1)],
        attention_head_dim=HEADS if crossing else 8,
        **dict.fromkeys(("layers_per_block", "transformer_layers_per_block"), 1),
        **dict.fromkeys(("num_attention_heads", "reverse_transformer_layers_per_block")),
        norm_num_groups=8,
        num_trans_channel=HEAD,
        addition_embed_type_num_heads=4,
        conditioning_embedding_out_channels=[8] * len(real.get("conditioning_embedding_out_channels") or ()),
    )
    if isinstance(real.get("cross_attention_dim"), int):
        projected = real.get("encoder_hid_dim")
        shrunk["cross_attention_dim"] = INNER if projected else context.width(real["cross_attention_dim"])
    added = real.get("projection_class_embeddings_input_dim") or 0
    if real.get("addition_embed_type") == "text_time" and added > POOLED_WIDTH_OF_SDXL:
        added += context.width(POOLED_WIDTH_OF_SDXL) - POOLED_WIDTH_OF_SDXL
        shrunk["projection_class_embeddings_input_dim"] = added
    return shrunk


def autoencoder(real: Json, context: StandInContext) -> Json:
    """Narrow an autoencoder but keep all its levels, since they set the size of the latents."""
    fixed = {"norm_num_groups": 4, "num_res_blocks": 1, "base_dim": 4, "decoder_base_dim": 4}
    return {**fixed, **narrowed(real, 8)}


def motion_adapter(real: Json, context: StandInContext) -> Json:
    """Shrink a motion adapter to fit what `unet` makes of Stable Diffusion's UNet."""
    fitting = {"block_out_channels": [HEAD, INNER], "motion_norm_num_groups": 8}
    return {**fitting, "motion_layers_per_block": 1, "motion_num_attention_heads": HEADS}


def _each(classes: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(classes.split(), entry)


ENTRIES: dict[str, Entry] = {
    **_each("UNet2DModel UNet2DConditionModel ControlNetModel ControlNetUnionModel", unet),
    **_each("AutoencoderKL AutoencoderTiny AutoencoderKLWan AutoencoderKLQwenImage", autoencoder),
    **_each("AutoencoderKLCogVideoX AutoencoderKLHunyuanVideo AutoencoderKLLTXVideo", autoencoder),
    **_each("SD3Transformer2DModel SD3ControlNetModel", sd3),
    **_each("FluxTransformer2DModel FluxControlNetModel", transformer(axes_dims_rope=ROPE_AXES)),
    **_each("QwenImageTransformer2DModel QwenImageControlNetModel", transformer(axes_dims_rope=ROPE_AXES)),
    **_each("PixArtTransformer2DModel Transformer2DModel", pixart),
    "MotionAdapter": motion_adapter,
    "WanTransformer3DModel": transformer(ffn_dim=2 * INNER, added_kv_proj_dim=INNER),
    "CogVideoXTransformer3DModel": cogvideox,
    "HunyuanVideoTransformer3DModel": transformer(rope_axes_dim=ROPE_AXES),
    "LTXVideoTransformer3DModel": transformer(cross_attention_dim=INNER),
}


def entry_for(cls: Any) -> Entry:
    return next((ENTRIES[base.__name__] for base in cls.__mro__ if base.__name__ in ENTRIES), guess)


def full_config(cls: Any, config: Json) -> Json:
    """Return the config with the class's defaults filled in, and without options that this release lacks."""
    parameters = inspect.signature(cls.__init__).parameters.values()
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    }
    known = {parameter.name for parameter in parameters}
    return {**defaults, **{name: value for name, value in config.items() if name in known}}


def shrink(cls: Any, config: Json, context: StandInContext) -> Json:
    real = full_config(cls, config)
    widths = {name: context.width(real[name]) for name in WIDTHS if is_count(real.get(name))}
    real.update(widths)
    shrunk = {**real, **entry_for(cls)(real, context)}
    if "axes_dims_rope" in shrunk and "axes_dims_rope" not in real:
        # The first release of Flux had its rotary axes built in, so its heads must keep their width.
        shrunk["attention_head_dim"] = real["attention_head_dim"]
    return full_config(cls, shrunk)
