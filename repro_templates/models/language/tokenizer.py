"""A tokenizer with a token for any word, so that a prompt has about its real number of tokens."""

from __future__ import annotations

import importlib
import json
import string
from pathlib import Path
from typing import Any

from repro_templates.models.context import StandInContext

SIZE = 1000
SPECIAL = {name: f"<{name}>" for name in ("pad", "bos", "eos", "unk", "mask")}
CHAT = "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }} {% endfor %}"


def write_alphabet(folder: Path) -> None:
    """For a processor, which insists on a tokenizer of its own class: a token for each character."""
    letters = [letter + end for letter in string.ascii_letters + string.digits for end in ("", "</w>")]
    words = ["[UNK]", "<|startoftext|>", "<|endoftext|>", *letters]
    (folder / "vocab.json").write_text(json.dumps({word: number for number, word in enumerate(words)}))
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / "merges.txt").write_text("#version: 0.2\n")


def tokenizer_for(session: StandInContext, length: int, **options: Any) -> Any:
    tokenizers, transformers = map(importlib.import_module, ("tokenizers", "transformers"))
    words = [*SPECIAL.values(), *string.punctuation]
    for alphabet in (string.ascii_lowercase, string.digits):
        words += [first + second for first in alphabet for second in ("", *alphabet)]
    # Filled up, so that what a random model generates can be read back.
    words = [*words, *(f"word{number}" for number in range(SIZE))][:SIZE]
    numbers = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token=SPECIAL["unk"]))
    # A word is known by its first two letters, so that the vocabulary is the same for every script.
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
    session.note("Tokenizers are replaced by one that gives a token for each word.")
    defaults = {
        **{f"{name}_token": word for name, word in SPECIAL.items()},
        "model_max_length": length,
        "model_input_names": ["input_ids", "attention_mask"],
        "chat_template": CHAT,
    }
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **{**defaults, **options})
    if not hasattr(tokenizer, "added_tokens_encoder"):
        tokenizer.added_tokens_encoder = {}  # pipelines ask for it, and only slow tokenizers had it at first
    return tokenizer
