"""Stand-ins for transformers: tiny models and configs, a word tokenizer, and default processors."""

from __future__ import annotations

import copy
import functools
import importlib
import json
import string
from pathlib import Path
from typing import Any, Callable

from repro_templates.harness.request import Json
from repro_templates.models import meta
from repro_templates.models.checkpoints import checkpoint, new_folder
from repro_templates.models.context import NoStandInError, StandInContext, hub_config, making
from repro_templates.models.diffusion.shrink import is_count
from repro_templates.models.families import LANGUAGE_MODELS, is_named, library_name, name_pattern, part_for
from repro_templates.models.patching import fit_to_this_machine, replace_loader

Load = Callable[..., Any]
VOCAB_SIZE = 1000
CLIP_TOKENS, MOST_TOKENS = 77, 512  # the longest prompt for CLIP, and for other encoders
SPECIAL = {name: f"<{name}>" for name in ("pad", "bos", "eos", "unk", "mask")}
CHAT = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }} {% endfor %}"
TOKENIZER_OPTIONS = ("padding_side", "truncation_side", "model_max_length")
HEADS, HEAD = 4, 16  # the number of attention heads, and the width of each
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
    "num_experts_per_tok": 2,
    **dict.fromkeys(("n_group", "topk_group", "first_k_dense_replace"), 1),
}


def write_alphabet(folder: Path) -> None:
    """Write a vocabulary of single characters, for a processor that insists on its own tokenizer class."""
    letters = [letter + end for letter in string.ascii_letters + string.digits for end in ("", "</w>")]
    words = ["[UNK]", "<|startoftext|>", "<|endoftext|>", *letters]
    (folder / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / "merges.txt").write_text("#version: 0.2\n")


def tokenizer_for(context: StandInContext, length: int, **options: Any) -> Any:
    """Return a tokenizer with one token for each word, so that a prompt keeps about its real length."""
    tokenizers, transformers = map(importlib.import_module, ("tokenizers", "transformers"))
    words = [*SPECIAL.values(), *string.punctuation]
    for alphabet in (string.ascii_lowercase, string.digits):
        words += [first + second for first in alphabet for second in ("", *alphabet)]
    # Fill the vocabulary, so that any token that a random model generates can be decoded.
    words = [*words, *(f"word{number}" for number in range(VOCAB_SIZE))][:VOCAB_SIZE]
    numbers = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token=SPECIAL["unk"]))
    # Keep only a word's first two letters, so that one vocabulary serves every script.
    normalizers = tokenizers.normalizers
    core.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), normalizers.Replace(tokenizers.Regex(r"(?<=\w\w)\w+"), "")]
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A <eos>",
        pair="<bos> $A <eos> $B:1 <eos>:1",
        special_tokens=[(word, numbers[word]) for word in ("<bos>", "<eos>")],
    )
    context.note("Tokenizers are replaced by one that gives a token for each word.")
    defaults = {
        **{f"{name}_token": word for name, word in SPECIAL.items()},
        "model_max_length": length,
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": CHAT,
    }
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **{**defaults, **options})
    if not hasattr(tokenizer, "added_tokens_encoder"):
        tokenizer.added_tokens_encoder = {}  # pipelines read it, but old fast tokenizers lack it
    return tokenizer


def shrink(real: Json, context: StandInContext, *, component: bool) -> Json:
    """Return a tiny version of a transformers config, going by the option names that models share.

    If the model is a pipeline's `component`, its width must fit the denoiser, and otherwise only the script.
    """
    tiny = {name: value for name, value in real.items() if name != "quantization_config"}
    for name, value in tiny.items():
        if name.endswith("_config") and isinstance(value, dict):
            tiny[name] = shrink(value, context, component=component and name == "text_config")
    heads = next((real[name] for name in HEAD_COUNTS if is_count(real.get(name))), None)
    width = next((real[name] for name in WIDTHS if is_count(real.get(name))), None)
    if not (heads and width):
        return tiny  # not a transformer; a convolutional net's sizes depend on each other in other ways
    tiny.update({name: min(real[name], cap) for name, cap in CAPS.items() if is_count(real.get(name))})
    if component:
        new_width = context.width(width)
    else:
        new_width = width if width in context.script.numbers else min(width, WIDTH)
    tiny.update({name: new_width for name in (*WIDTHS, "word_embed_proj_dim") if real.get(name) == width})
    if component and is_count(real.get("projection_dim")):
        tiny["projection_dim"] = context.width(real["projection_dim"])
    if is_count(real.get("num_key_value_heads")):
        tiny["num_key_value_heads"] = _shrink_kv_heads(heads, real["num_key_value_heads"])
    _cut_layers(tiny, context)
    _cut_rope(tiny, tiny.get("head_dim") or new_width // min(heads, HEADS))
    if tiny.get("vocab_size") not in context.script.numbers:
        # A script may make up its own token ids. If it might, cut only a vocabulary that is too large.
        uses_our_tokens = component and not context.script.uses(r"\.randint$")
        _cut_vocabulary(tiny, VOCAB_SIZE if uses_our_tokens else MOST_EMBEDDING_ELEMENTS // new_width)
    return tiny


def _shrink_kv_heads(heads: int, kv_heads: int) -> int:
    """Return a small number of key-value heads that keeps the model's kind of attention."""
    if kv_heads >= heads:  # multi-head: one for each query head
        return min(heads, HEADS)
    if heads < HEADS:  # too few query heads to form two groups
        return 1
    return min(kv_heads, 2)  # multi-query stays at one, and grouped-query keeps two groups


def _cut_layers(tiny: Json, context: StandInContext) -> None:
    real = next((tiny[name] for name in DEPTHS if is_count(tiny.get(name))), 0)
    # clip_skip counts back from the last layer.
    depth = min(real, 4 if context.script.uses("^clip_skip=") else 2)
    for name, value in tiny.items():
        if name in DEPTHS and is_count(value):
            tiny[name] = min(value, depth)
        elif "layer" in name and isinstance(value, list) and len(value) == real:
            # Keep each kind of layer, such as sliding and full attention.
            kinds = [kind for position, kind in enumerate(value) if kind not in value[:position]]
            tiny[name] = (kinds * depth)[:depth]


def _cut_rope(tiny: Json, head: int) -> None:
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
    """If the vocabulary is over `most`, cut it to VOCAB_SIZE, and renumber the special tokens."""
    if (tiny.get("vocab_size") or 0) <= most:
        return
    tiny["vocab_size"] = VOCAB_SIZE
    for number, name in enumerate(SPECIAL):
        if tiny.get(f"{name}_token_id") is not None:
            tiny[f"{name}_token_id"] = number


def install(context: StandInContext) -> None:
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
        load = functools.partial(loader, context)
        replace_loader(context, f"transformers.{module}", owner, "from_pretrained", load)


def tiny_config(context: StandInContext, cls: Any, real: Json, *, component: bool) -> Any:
    config = _parse(cls, real)
    return type(config).from_dict(shrink(config.to_dict(), context, component=component))


def tiny_checkpoint(cls: Any, model: str, config: Any) -> Path:
    return checkpoint(model, f"{cls.__name__} {config.to_json_string()}", lambda: _build(cls, config))


def _build(cls: Any, config: Any) -> Any:
    config = copy.deepcopy(config)
    return cls.from_config(config) if hasattr(cls, "_model_mapping") else cls(config)


def _parse(cls: Any, real: Json) -> Any:
    """Build a config object with the library's loader, which can take one tower out of CLIP's config."""
    parser = getattr(cls, "config_class", None) or (cls if getattr(cls, "model_type", None) else None)
    parser = parser or importlib.import_module("transformers").AutoConfig
    own = {name: value for name, value in real.items() if name != "auto_map"}
    return parser.from_pretrained(str(new_folder({"config.json": own})))


def _real_config(context: StandInContext, cls: Any, model: str, subfolder: str) -> tuple[Json, str]:
    config = hub_config(model, subfolder)
    if config:
        return config, "its config"
    is_general = library_name(cls).startswith(("Auto", "Pre"))
    if context.uses_diffusers or subfolder:
        part = part_for(None if is_general else library_name(cls), model, subfolder, context.script)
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
    named = [name for name in types if is_named(name_pattern(name), model)]
    if not named:
        raise NoStandInError(f"the hub gave no config for {model}, and its name tells no type of model")
    return str(max(named, key=lambda name: len(name_pattern(name))))


def _config_for(context: StandInContext, cls: Any, model: str, options: Json) -> tuple[Any, str]:
    real, origin = _real_config(context, cls, model, options.pop("subfolder", None) or "")
    if context.mode == "meta" and not context.uses_diffusers:
        return _parse(cls, real), origin
    return tiny_config(context, cls, real, component=context.uses_diffusers), origin


def _load_model(context: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    fit_to_this_machine(context, options)
    with making(model):
        config, origin = options.get("config"), "the script's config"
        if not hasattr(config, "to_dict"):
            options.pop("config", None)
            config, origin = _config_for(context, cls, model, options)
            # Apply options such as num_labels now, because they change the shape of the weights.
            changed = [name for name in options if hasattr(config, name) and "dtype" not in name]
            config.update({name: options[name] for name in changed})
        options.pop("subfolder", None)
        if context.mode == "meta" and not context.uses_diffusers:
            return meta.full_size(context, model, lambda: _build(cls, config), options)
        folder = tiny_checkpoint(cls, model, config)
    context.note(f"{cls.__name__} of {model} is a tiny model with random weights, from {origin}.")
    return load(folder, **options)


def _load_config(context: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    with making(model):
        config, origin = _config_for(context, cls, model, options)
        folder = new_folder({})
        config.save_pretrained(str(folder))
    size = "made tiny" if context.mode == "tiny" else "at full size"
    context.note(f"The options of {model} come from {origin}, {size}.")
    return load(folder, **options)


def _load_generation_config(context: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    name = "generation_config.json"
    return load(new_folder({name: hub_config(model, options.pop("subfolder", ""), name) or {}}), **options)


def _load_tokenizer(context: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    is_clip = "CLIP" in library_name(cls) or is_named("clip", model)
    if not is_clip and options.get("subfolder"):
        subfolder = options["subfolder"].replace("tokenizer", "text_encoder")
        encoder = part_for(None, model, subfolder, context.script)
        is_clip = bool(encoder and "CLIP" in encoder.classes)
    kept = {name: options[name] for name in TOKENIZER_OPTIONS if name in options}
    with making(f"the tokenizer of {model}"):
        return tokenizer_for(context, CLIP_TOKENS if is_clip else MOST_TOKENS, **kept)


def _load_processor(context: StandInContext, load: Load, cls: Any, model: str, options: Json) -> Any:
    name, subfolder = "preprocessor_config.json", options.pop("subfolder", None) or ""
    with making(f"the processor of {model}"):
        real = hub_config(model, subfolder, name)
        files = {name: {key: value for key, value in (real or {}).items() if key != "auto_map"}}
        if library_name(cls).startswith("Auto") or hasattr(cls, "get_processor_dict"):
            config, _ = _real_config(context, cls, model, subfolder)
            files["config.json"] = {"model_type": config["model_type"]}
        if not real:
            context.note(f"The processor of {model} has its class's defaults.")
        folder = new_folder(files)
        write_alphabet(folder)
        return load(folder, **options)
