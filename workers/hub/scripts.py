"""Reads from a script's text which models it loads, and what they need."""

import ast
import re
from collections.abc import Iterator

MOST_MODELS = 8
# No part begins with a dot or holds two, so an id can't leave its place in a URL or a folder.
PART = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
MODEL_ID = re.compile(rf"(?!.*(--|\.\.))(?:{PART}/)?{PART}")
FILE = re.compile(r"\.(safetensors|ckpt|bin|pt|pth|gguf|json|git)$")
MODEL_LOADERS = {"from_pretrained", "from_single_file", "load_config"}
ADAPTER_LOADERS = {"load_lora_weights", "load_lora_adapter", "load_attn_procs"}
SOURCE_NAMES = {"pretrained_model_name_or_path", "pretrained_model_or_path", "model", "model_id", "repo_id"}
LIBRARIES = {"diffusers", "transformers", "peft"}
WITHOUT_TEXT_ENCODER = re.compile(r"(DDPM|DDIM|PNDM|DiT|LDM|ConsistencyModel|ScoreSdeVe|RePaint)Pipeline")
NEEDS_ACCELERATE = re.compile(
    r"cpu_offload|group_offload|device_map|low_cpu_mem_usage\s*=\s*True"
    # These keep some layers in float32, which diffusers does through accelerate alone.
    r"|Wan(?:[A-Z]|\d)"
)
NEEDS_PEFT = re.compile(r"\.(load_lora_\w+|load_attn_procs|add_adapter|load_adapter|enable_lora_hotswap)\(")


def loads_models(script: str) -> bool:
    return any(_loading_calls(_parse(script)))


def model_ids(script: str) -> list[str]:
    """Without adapters, which are always stood in for."""
    tree = _parse(script)
    sources = (
        source
        for call in _loading_calls(tree)
        if _name(call.func) not in ADAPTER_LOADERS
        for argument in _source_arguments(call)
        for source in _strings(argument, tree)
    )
    valid = (source for source in sources if MODEL_ID.fullmatch(source) and not FILE.search(source))
    return list(dict.fromkeys(valid))[:MOST_MODELS]


def extra_libraries(script: str) -> list[str]:
    tree = _parse(script)
    imported = _imported(tree)
    if not imported & LIBRARIES:
        return []
    loaders = [ast.unparse(call.func) for call in _loading_calls(tree)]
    pipelines = [name for name in loaders if "Pipeline" in name and not WITHOUT_TEXT_ENCODER.search(name)]
    code = ast.unparse(tree)  # without comments
    peft = bool(NEEDS_PEFT.search(code))
    needed = {
        "transformers": peft or bool(pipelines),
        "accelerate": peft or bool(loaders and NEEDS_ACCELERATE.search(code)),
        "peft": peft,
    }
    return [name for name, needs in needed.items() if needs and name not in imported]


def _parse(script: str) -> ast.Module:
    try:
        return ast.parse(script)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def _imported(tree: ast.Module) -> set[str]:
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules}


def _loading_calls(tree: ast.Module) -> Iterator[ast.Call]:
    # torch.nn.Embedding has a from_pretrained too.
    if not _imported(tree) & LIBRARIES:
        return
    loaders = MODEL_LOADERS | ADAPTER_LOADERS
    aliases = {
        alias.asname or alias.name
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module == "transformers"
        for alias in node.names
        if alias.name == "pipeline"
    }
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    for call in sorted(calls, key=lambda each: (each.lineno, each.col_offset)):
        called = ast.unparse(call.func)
        if called in {*aliases, "transformers.pipeline"} or (
            _name(call.func) in loaders and not called.endswith("Embedding.from_pretrained")
        ):
            yield call


def _source_arguments(call: ast.Call) -> list[ast.expr]:
    named = [keyword.value for keyword in call.keywords if keyword.arg in SOURCE_NAMES]
    # transformers' pipeline() takes the task first.
    return named or (call.args[:1] if _name(call.func) in MODEL_LOADERS else call.args[1:2])


def _strings(node: ast.expr, tree: ast.Module) -> list[str]:
    """The literal, or each literal that the script gives to that name."""
    values = [node] if isinstance(node, ast.Constant) else _values_of(_name(node), tree)
    return [each.value for each in values if isinstance(each, ast.Constant) and isinstance(each.value, str)]


def _values_of(name: str | None, tree: ast.Module) -> Iterator[ast.expr | None]:
    for node in ast.walk(tree) if name else ():
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (node.value for target in targets if _name(target) == name)
        elif isinstance(node, ast.For) and _name(node.target) == name:
            yield from getattr(node.iter, "elts", [])
        elif isinstance(node, ast.arguments):
            defaults = zip(reversed(node.args), reversed(node.defaults), strict=False)
            yield from (default for argument, default in defaults if argument.arg == name)
        elif isinstance(node, ast.Call) and _name(node.func) == "add_argument":
            flags = [str(each.value) for each in node.args if isinstance(each, ast.Constant)]
            if name in [flag.lstrip("-").replace("-", "_") for flag in flags]:
                yield from (keyword.value for keyword in node.keywords if keyword.arg == "default")


def _name(node: ast.expr) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)
