"""Makes the config of any model of transformers tiny, by the names that its families share."""

from __future__ import annotations

from repro_templates.harness.request import Json
from repro_templates.models.context import StandInContext
from repro_templates.models.diffusion.shrink_by_name import is_count
from repro_templates.models.language import tokenizer

HEADS, HEAD = 4, 16
WIDTH = HEADS * HEAD
EXPERTS = 4
MOST_EMBEDDING_ELEMENTS = 40 * 10**6
WIDTHS = ("hidden_size", "d_model", "n_embd", "dim", "embed_dim")
DEPTHS = (
    *("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth"),
    *("num_decoder_layers", "encoder_layers", "decoder_layers"),
)
HEAD_COUNTS = (
    *("num_attention_heads", "num_heads", "n_head", "n_heads"),
    *("encoder_attention_heads", "decoder_attention_heads"),
)
CAPS = {
    **dict.fromkeys(HEAD_COUNTS, HEADS),
    **dict.fromkeys(("head_dim", "d_kv", "rotary_dim"), HEAD),
    **dict.fromkeys(("intermediate_size", "d_ff", "n_inner", "hidden_dim", "ffn_dim"), 2 * WIDTH),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"), 2 * WIDTH),
    **dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), WIDTH),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS),
    **dict.fromkeys(("num_experts_per_tok",), 2),
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
}


def shrink(real: Json, session: StandInContext, *, component: bool) -> Json:
    """A pipeline's component must fit its denoiser; any other model, only what the script itself makes."""
    tiny = {name: value for name, value in real.items() if name != "quantization_config"}
    for name, value in tiny.items():
        if name.endswith("_config") and isinstance(value, dict):
            tiny[name] = shrink(value, session, component=component and name == "text_config")
    heads = next((real[name] for name in HEAD_COUNTS if is_count(real.get(name))), None)
    width = next((real[name] for name in WIDTHS if is_count(real.get(name))), None)
    if not (heads and width):
        return tiny  # no transformer: a convolutional net's sizes hang together in ways of their own
    tiny.update({name: min(real[name], cap) for name, cap in CAPS.items() if is_count(real.get(name))})
    if component:
        new_width = session.width(width)
    else:
        new_width = width if width in session.script.numbers else min(width, WIDTH)
    tiny.update({name: new_width for name in (*WIDTHS, "word_embed_proj_dim") if real.get(name) == width})
    if component and is_count(real.get("projection_dim")):
        tiny["projection_dim"] = session.width(real["projection_dim"])
    if is_count(real.get("num_key_value_heads")):
        shared = real["num_key_value_heads"]
        tiny["num_key_value_heads"] = (
            min(heads, HEADS) if shared >= heads else 1 if heads < 4 else min(shared, 2)
        )
    _cut_layers(tiny, session)
    _cut_rotation(tiny, tiny.get("head_dim") or new_width // min(heads, HEADS))
    if tiny.get("vocab_size") not in session.script.numbers:
        # A script may make up token ids, so only a vocabulary that would not fit is cut.
        spare = component and not session.script.uses(r"\.randint$")
        _cut_vocabulary(tiny, tokenizer.SIZE if spare else MOST_EMBEDDING_ELEMENTS // new_width)
    return tiny


def _cut_layers(tiny: Json, session: StandInContext) -> None:
    real = next((tiny[name] for name in DEPTHS if is_count(tiny.get(name))), 0)
    # clip_skip counts back from the last layer.
    depth = min(real, 4 if session.script.uses("^clip_skip=") else 2)
    for name, value in tiny.items():
        if name in DEPTHS and is_count(value):
            tiny[name] = min(value, depth)
        elif "layer" in name and isinstance(value, list) and len(value) == real:
            # Each kind of layer stays, such as sliding and full attention.
            kinds = [kind for position, kind in enumerate(value) if kind not in value[:position]]
            tiny[name] = (kinds * depth)[:depth]


def _cut_rotation(tiny: Json, head: int) -> None:
    for name in ("rope_scaling", "rope_parameters"):
        rope = tiny.get(name)
        if isinstance(rope, dict):
            rope = tiny[name] = dict(rope)
            if "mrope_section" in rope:
                rope["mrope_section"] = [head // 2 - 2 * (head // 6), head // 6, head // 6]
            turned = int(head * (rope.get("partial_rotary_factor") or tiny.get("partial_rotary_factor") or 1))
            rope.update(
                {key: rope[key][: turned // 2] for key in ("short_factor", "long_factor") if key in rope}
            )


def _cut_vocabulary(tiny: Json, most: int) -> None:
    if (tiny.get("vocab_size") or 0) <= most:
        return
    tiny["vocab_size"] = tokenizer.SIZE
    for number, name in enumerate(tokenizer.SPECIAL):
        if tiny.get(f"{name}_token_id") is not None:
            tiny[f"{name}_token_id"] = number
