"""How each class of diffusers is made tiny. Every option that is not named here is kept."""

from __future__ import annotations

import inspect
from typing import Any, Callable

from repro_templates.harness.request import Json
from repro_templates.models.session import NoStandInError, Session

# The narrowest head that a GPU's fused kernels and flex_attention take.
HEADS, HEAD = 2, 16
INNER = HEADS * HEAD
ROPE_AXES = [4, 6, 6]
POOLED_WIDTH_OF_SDXL = 1280
DEPTHS = ("num_layers", "num_single_layers", "num_refiner_layers")
# Of what comes from an encoder.
WIDTHS = (
    *("joint_attention_dim", "pooled_projection_dim", "text_embed_dim", "text_dim"),
    *("caption_channels", "image_dim", "encoder_hid_dim"),
)
Entry = Callable[[Json, Session], Json]


def transformer(**fixed: Any) -> Entry:
    def shrink(real: Json, session: Session) -> Json:
        depths = {name: min(real[name], session.depth) for name in DEPTHS if name in real}
        changes = {name: value for name, value in fixed.items() if real.get(name, True) is not None}
        return {"num_attention_heads": HEADS, "attention_head_dim": HEAD, **depths, **changes}

    return shrink


def sd3(real: Json, session: Session) -> Json:
    # The last block is unlike the others, so there are always two.
    dual = [0] if real.get("dual_attention_layers") else []
    return transformer(caption_projection_dim=INNER, num_layers=2, dual_attention_layers=dual)(real, session)


def pixart(real: Json, session: Session) -> Json:
    # The width is split three ways, among height, width and their ratio.
    return {**transformer(num_attention_heads=3)(real, session), "cross_attention_dim": 3 * HEAD}


def cogvideox(real: Json, session: Session) -> Json:
    shrunk = transformer(time_embed_dim=INNER, ofs_embed_dim=INNER)(real, session)
    # Learned positions fit one size of video: this is what 49 frames of 480 x 720 shrink to.
    size = {"sample_height": 10, "sample_width": 14, "sample_frames": 9}
    return shrunk if session.has_own_inputs or real.get("patch_size_t") else {**shrunk, **size}


def unet(real: Json, session: Session) -> Json:
    """One level for each kind of block."""
    down = real["down_block_types"]
    levels = [level for level, kind in enumerate(down) if not level or kind != down[level - 1]]
    shrunk: Json = {
        name: [value[level] for level in levels]
        for name, value in real.items()
        if name in ("down_block_types", "only_cross_attention") and isinstance(value, (list, tuple))
    }
    if "up_block_types" in real:
        shrunk["up_block_types"] = [real["up_block_types"][-1 - level] for level in reversed(levels)]
    # Blocks that mix the text in by cross-attention take attention_head_dim for the number of heads.
    crossing = any(kind.startswith("CrossAttn") for kind in down)
    shrunk.update(
        block_out_channels=[HEAD, *[INNER] * (len(levels) - 1)],
        attention_head_dim=HEADS if crossing else 8,
        **dict.fromkeys(("layers_per_block", "transformer_layers_per_block"), 1),
        **dict.fromkeys(("num_attention_heads", "reverse_transformer_layers_per_block")),
        norm_num_groups=8,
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


def autoencoder(real: Json, session: Session) -> Json:
    """All levels stay, since they set the size of the latents."""
    shrunk: Json = {"norm_num_groups": 4, "num_res_blocks": 1, "base_dim": 4, "decoder_base_dim": 4}
    for name, value in real.items():
        if name.endswith("block_out_channels") and value:
            shrunk[name] = [8] * len(value)
        elif name.endswith(("layers_per_block", "coder_blocks")):
            shrunk[name] = [1] * len(value) if isinstance(value, (list, tuple)) else 1
    return shrunk


def _each(classes: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(classes.split(), entry)


ENTRIES: dict[str, Entry] = {
    **_each("UNet2DModel UNet2DConditionModel ControlNetModel", unet),
    **_each("AutoencoderKL AutoencoderTiny AutoencoderKLWan AutoencoderKLQwenImage", autoencoder),
    **_each("AutoencoderKLCogVideoX AutoencoderKLHunyuanVideo AutoencoderKLLTXVideo", autoencoder),
    **_each("SD3Transformer2DModel SD3ControlNetModel", sd3),
    **_each("FluxTransformer2DModel FluxControlNetModel", transformer(axes_dims_rope=ROPE_AXES)),
    **_each("QwenImageTransformer2DModel QwenImageControlNetModel", transformer(axes_dims_rope=ROPE_AXES)),
    **_each("PixArtTransformer2DModel Transformer2DModel", pixart),
    "WanTransformer3DModel": transformer(ffn_dim=2 * INNER, added_kv_proj_dim=INNER),
    "CogVideoXTransformer3DModel": cogvideox,
    "HunyuanVideoTransformer3DModel": transformer(rope_axes_dim=ROPE_AXES),
    "LTXVideoTransformer3DModel": transformer(cross_attention_dim=INNER),
}


def entry_for(cls: Any) -> Entry | None:
    return next((ENTRIES[base.__name__] for base in cls.__mro__ if base.__name__ in ENTRIES), None)


def full_config(cls: Any, config: Json) -> Json:
    """With the class's defaults, and without the options that this release lacks."""
    parameters = inspect.signature(cls.__init__).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
    known = {each.name for each in parameters}
    return {**defaults, **{name: value for name, value in config.items() if name in known}}


def shrink(cls: Any, config: Json, session: Session) -> Json:
    entry = entry_for(cls)
    if not entry:
        raise NoStandInError(f"{cls.__name__} has no tiny stand-in")
    real = full_config(cls, config)
    widths = {name: session.width(real[name]) for name in WIDTHS if real.get(name)}
    shrunk = {**real, **widths, **entry(real, session)}
    if "axes_dims_rope" in shrunk and "axes_dims_rope" not in real:
        # The first Flux had its rotary axes built in.
        shrunk["attention_head_dim"] = real["attention_head_dim"]
    return full_config(cls, shrunk)
