"""Reads a script, without running it, to find which models it loads and which libraries they need."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from repro_templates.models.families import FAMILIES, is_named
from repro_templates.models.live_code import LiveCode

MOST_MODELS = 8
# An id has no part that starts with a dot, and no "..", so it can't escape its place in a URL or a path.
PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
MODEL_ID = re.compile(rf"(?!.*(--|\.\.))(?:{PART}/)?{PART}")
FILE = re.compile(r"\.(safetensors|ckpt|bin|pt|pth|gguf|json|git)$")
MODEL_LOADERS = {"from_pretrained", "from_single_file", "load_config"}
ADAPTER_LOADERS = {"load_lora_weights", "load_lora_adapter", "load_attn_procs"}
SOURCE_NAMES = {"pretrained_model_name_or_path", "pretrained_model_or_path", "model", "model_id", "repo_id"}
LIBRARIES = {"diffusers", "transformers", "peft"}
PIPELINE = re.compile(r"(diffusers\b.*)?\.\w*Pipeline")
WITHOUT_TEXT_ENCODER = re.compile(r"(DDPM|DDIM|PNDM|DiT|LDM|ConsistencyModel|ScoreSdeVe|RePaint)Pipeline")
NEEDS_ACCELERATE = r"cpu_offload|group_offload|device_map|^low_cpu_mem_usage="
NEEDS_PEFT = r"\.(load_lora_\w+|load_attn_procs|add_adapter|load_adapter|enable_lora_hotswap)$"


def loads_models(script: str) -> bool:
    return any(_loading_calls(_read(script)))


def model_ids(script: str) -> list[str]:
    """Return the first MOST_MODELS hub ids that the script loads by a literal, except those of LoRAs."""
    code = _read(script)
    sources = (
        source
        for call in _loading_calls(code)
        if _name(call.func) not in ADAPTER_LOADERS
        for argument in _source_arguments(call)
        for source in _strings(argument, code)
    )
    valid = (source for source in sources if MODEL_ID.fullmatch(source) and not FILE.search(source))
    return list(dict.fromkeys(valid))[:MOST_MODELS]


def extra_libraries(script: str) -> list[str]:
    """Return the libraries that the script needs but doesn't import, such as peft for loading a LoRA."""
    code = _read(script)
    imported = _imported(code)
    if not imported & LIBRARIES:
        return []
    loads = any(_loading_calls(code))
    pipelines = [
        name for name in code.names if PIPELINE.match(name) and not WITHOUT_TEXT_ENCODER.search(name)
    ]
    # Wan keeps some layers in float32, for which diffusers needs accelerate.
    wan = code.uses(r"\.Wan[A-Z]") or any(is_named(FAMILIES["wan"].ids, model) for model in model_ids(script))
    peft = code.uses(NEEDS_PEFT)
    needed = {
        "transformers": peft or (loads and bool(pipelines)),
        "accelerate": peft or (loads and (wan or code.uses(NEEDS_ACCELERATE))),
        "peft": peft,
    }
    return [name for name, needs in needed.items() if needs and name not in imported]


@lru_cache(maxsize=16)
def _read(script: str) -> LiveCode:
    try:
        return LiveCode(script)
    except (SyntaxError, ValueError, RecursionError):
        return LiveCode("")


def _imported(code: LiveCode) -> set[str]:
    return {module.partition(".")[0] for module in code.imports}


def _loading_calls(code: LiveCode) -> Iterator[ast.Call]:
    # torch.nn.Embedding has a from_pretrained too.
    if not _imported(code) & LIBRARIES:
        return
    calls = [node for node in code.nodes if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
        called = code.dotted(call.func)
        if called == "transformers.pipeline" or (
            _name(call.func) in MODEL_LOADERS | ADAPTER_LOADERS
            and not called.endswith(".Embedding.from_pretrained")
        ):
            yield call


def _source_arguments(call: ast.Call) -> list[ast.expr]:
    named = [keyword.value for keyword in call.keywords if keyword.arg in SOURCE_NAMES]
    # transformers' pipeline() takes the task first.
    return named or (call.args[:1] if _name(call.func) in MODEL_LOADERS else call.args[1:2])


def _strings(node: ast.expr, code: LiveCode) -> list[str]:
    """Return the node's string literal, or each string literal that the script assigns to the node's name."""
    values = [node] if isinstance(node, ast.Constant) else _values_of(_name(node), code)
    return [
        value.value for value in values if isinstance(value, ast.Constant) and isinstance(value.value, str)
    ]


def _values_of(name: str | None, code: LiveCode) -> Iterator[ast.expr | None]:
    for node in code.nodes if name else ():
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (node.value for target in targets if _name(target) == name)
        elif isinstance(node, ast.For) and _name(node.target) == name:
            yield from getattr(node.iter, "elts", [])
        elif isinstance(node, ast.arguments):
            defaults = zip(reversed(node.args), reversed(node.defaults), strict=False)
            yield from (default for argument, default in defaults if argument.arg == name)
        elif isinstance(node, ast.Call) and _name(node.func) == "add_argument":
            flags = [str(argument.value) for argument in node.args if isinstance(argument, ast.Constant)]
            if name in [flag.lstrip("-").replace("-", "_") for flag in flags]:
                yield from (keyword.value for keyword in node.keywords if keyword.arg == "default")


def _name(node: ast.expr) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)
