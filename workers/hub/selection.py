"""Chooses which of a repository's files are fetched. Never code, and never a pickle."""

import re
from collections.abc import Mapping

from workers.hub.client import RefusedError

MOST_CONFIGS = 40
CONFIG_BYTES = 10**6
CONFIG = re.compile(r"(.+/)?(model_index|config|(scheduler|preprocessor|processor|generation)_config)\.json")
VOCABULARY = re.compile(
    r"(.+/)?((tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|normalizer)\.json"
    r"|(vocab|merges)\.txt)"
)
# Without variants such as model.fp16.safetensors, and without checkpoints of a whole pipeline.
WEIGHTS = re.compile(r"(.+/)?(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def configs(sizes: Mapping[str, int]) -> list[str]:
    names = [name for name, size in sizes.items() if CONFIG.fullmatch(name) and size <= CONFIG_BYTES]
    if not names:
        raise RefusedError("it has no config")
    return sorted(names, key=lambda name: "/" in name)[:MOST_CONFIGS]


def with_weights(sizes: Mapping[str, int], most_bytes: float) -> list[str]:
    if not any(map(WEIGHTS.fullmatch, sizes)):
        raise RefusedError("it has no safetensors")
    names = configs(sizes) + [name for name in sizes if WEIGHTS.fullmatch(name) or VOCABULARY.fullmatch(name)]
    if sum(sizes[name] for name in names) > most_bytes:
        raise RefusedError("it is over the size cap")
    return names
