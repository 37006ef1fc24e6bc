"""How each class of diffusers is made tiny. Every option that is not named here is kept.

Makes a class of diffusers that has no entry tiny, by the names that its kind gives to its options.
"""

from __future__ import annotations

import inspect
import re
from typing import Any, Callable

from repro_templates.harness.request import Json
from repro_templates.models.context import StandInContext

# The last block is often unlike the others.
HEAD_OPTIONS, BLOCKS = 2, 2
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
        shrunk["num_attention_heads"] = [HEAD_OPTIONS] * len(shrunk["block_out_channels"])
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
    inner = HEAD_OPTIONS * head
    for name, value in counts.items():
        if name in (*HEAD_COUNTS, "num_cross_attention_heads"):
            shrunk[name] = HEAD_OPTIONS
        elif SHARED_HEADS.search(name):
            shrunk[name] = HEAD_OPTIONS if value == heads else 1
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


# The narrowest head that a GPU's fused kernels and flex_attention take.
HEADS, HEAD = 2, 16
INNER = HEADS * HEAD
ROPE_AXES = [4, 6, 6]
POOLED_WIDTH_OF_SDXL = 1280
DEPTHS = ("num_layers", "num_single_layers", "num_refiner_layers")
# Of what comes from an encoder.
WIDTHS = (
    *("joint_attention_dim", "pooled_projection_dim", "text_embed_dim", "text_dim"),
    *("caption_channels", "cap_feat_dim", "context_in_dim", "text_in_dim"),
    *("image_dim", "encoder_hid_dim", "cross_attention_dim_t5"),
)
Entry = Callable[[Json, StandInContext], Json]


def transformer(**fixed: Any) -> Entry:
    def shrink(real: Json, session: StandInContext) -> Json:
        depths = {name: min(real[name], session.depth) for name in DEPTHS if name in real}
        changes = {name: value for name, value in fixed.items() if real.get(name, True) is not None}
        return {"num_attention_heads": HEADS, "attention_head_dim": HEAD, **depths, **changes}

    return shrink


def sd3(real: Json, session: StandInContext) -> Json:
    # The last block is unlike the others, so there are always two.
    dual = [0] if real.get("dual_attention_layers") else []
    return transformer(caption_projection_dim=INNER, num_layers=2, dual_attention_layers=dual)(real, session)


def pixart(real: Json, session: StandInContext) -> Json:
    if real.get("norm_type") != "ada_norm_single":
        return guess(real, session)  # the general class serves other models too
    # The width is split three ways, among height, width and their ratio.
    return {**transformer(num_attention_heads=3)(real, session), "cross_attention_dim": 3 * HEAD}


def cogvideox(real: Json, session: StandInContext) -> Json:
    shrunk = transformer(time_embed_dim=INNER, ofs_embed_dim=INNER)(real, session)
    # Learned positions fit one size of video: this is what 49 frames of 480 x 720 shrink to.
    size = {"sample_height": 10, "sample_width": 14, "sample_frames": 9}
    return shrunk if session.has_own_inputs or real.get("patch_size_t") else {**shrunk, **size}


def unet(real: Json, session: StandInContext) -> Json:
    shrunk = one_level_of_each_kind(real)
    down = shrunk["down_block_types"]
    # Blocks that mix the text in by cross-attention take attention_head_dim for the number of heads.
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
        shrunk["cross_attention_dim"] = INNER if projected else session.width(real["cross_attention_dim"])
    added = real.get("projection_class_embeddings_input_dim") or 0
    if real.get("addition_embed_type") == "text_time" and added > POOLED_WIDTH_OF_SDXL:
        added += session.width(POOLED_WIDTH_OF_SDXL) - POOLED_WIDTH_OF_SDXL
        shrunk["projection_class_embeddings_input_dim"] = added
    return shrunk


def autoencoder(real: Json, session: StandInContext) -> Json:
    """All levels stay, since they set the size of the latents."""
    fixed = {"norm_num_groups": 4, "num_res_blocks": 1, "base_dim": 4, "decoder_base_dim": 4}
    return {**fixed, **narrowed(real, 8)}


def motion_adapter(real: Json, session: StandInContext) -> Json:
    """As `unet` leaves those of Stable Diffusion."""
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
    """With the class's defaults, and without the options that this release lacks."""
    parameters = inspect.signature(cls.__init__).parameters.values()
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    }
    known = {parameter.name for parameter in parameters}
    return {**defaults, **{name: value for name, value in config.items() if name in known}}


def shrink(cls: Any, config: Json, session: StandInContext) -> Json:
    real = full_config(cls, config)
    widths = {name: session.width(real[name]) for name in WIDTHS if is_count(real.get(name))}
    real.update(widths)
    shrunk = {**real, **entry_for(cls)(real, session)}
    if "axes_dims_rope" in shrunk and "axes_dims_rope" not in real:
        # The first Flux had its rotary axes built in.
        shrunk["attention_head_dim"] = real["attention_head_dim"]
    return full_config(cls, shrunk)
