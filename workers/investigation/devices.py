"""A script for a GPU on a runner that has none. Many such bugs show on a CPU too."""

import ast
import re

from repro_templates.models.live_code import LiveCode
from workers.investigation.imports import missing_package
from workers.schema.observation import Run
from workers.schema.triage import ReportedFailure

ARGUMENTS = r"\((?:[^()\n]|\([^()\n]*\))*\)"
HOUSEKEEPING = r"synchronize|empty_cache|set_device|ipc_collect|reset_(?:peak|max)_memory_\w+"
# Each keeps the script's line numbers.
MOVES = [
    (r"""device\((["'])cuda\1, *\w+\)""", r"device(\1cpu\1)", 'changed the device "cuda" to "cpu"'),
    (r"""(["'])cuda(:\d+|:\{\w+\})?\1""", r"\1cpu\1", 'changed the device "cuda" to "cpu"'),
    (r"(\.to\(|\bdevice ?= ?)0(?=[,)])", r'\1"cpu"', 'changed the device 0 to "cpu"'),
    (r"\.cuda\(\d*\)", ".cpu()", "changed .cuda() to .cpu()"),
    (r"(?<=assert )torch\.cuda\.is_available\(\)", "True", "took out the check for a GPU"),
    (r"\bnot torch\.cuda\.is_available\(\)", "False", "took out the check for a GPU"),
    (r"torch\.cuda\.amp\.autocast\b", "torch.cpu.amp.autocast", "changed CUDA's autocast to the CPU's"),
    (rf"torch\.cuda\.(?:{HOUSEKEEPING}){ARGUMENTS}", "None", "took out calls that only manage the GPU"),
    (
        rf"torch\.cuda\.(?:max_)?memory_(?:allocated|reserved){ARGUMENTS}",
        "0",
        "took the GPU's memory to be 0",
    ),
]
HALF = [
    (r"\btorch\.(float16|half)\b", "torch.bfloat16", "changed float16 to bfloat16"),
    (r"\.half\(\)", ".bfloat16()", "changed float16 to bfloat16"),
    (r"""(mixed_precision ?= ?["'])fp16""", r"\1bf16", "changed float16 to bfloat16"),
]
GPU_CODE = re.compile(
    r"""^[^#\n]*?(["'](cuda|mps|xpu)\b|\.(cuda|xpu)\(|torch\.cuda\.(?!manual_seed|is_available)|\btriton\b"""
    r"""|(\.to\(|\bdevice ?= ?)0[,)]|mixed_precision ?= ?["']fp16)""",
    re.MULTILINE,
)
NO_SUCH_DEVICE = re.compile(r"\b(CUDA|NVIDIA|MPS|XPU|NCCL|GPU)\b|\b(cuda|mps|xpu) device")
GPU_FAILURE = re.compile(r"cuda|triton|cublas|cudnn|nccl|\bptx|\bgpu|\bhip\b", re.IGNORECASE)


def wants_gpu(script: str) -> bool:
    """Whether a line that can run names one. Only a run tells whether it is needed."""
    reached = {node.lineno for node in LiveCode(script).nodes if isinstance(node, ast.FunctionDef)}
    lines = script.split("\n")
    for node in ast.walk(ast.parse(script)):
        if isinstance(node, ast.FunctionDef) and node.lineno not in reached:
            lines[node.lineno - 1 : node.end_lineno] = [""] * ((node.end_lineno or 0) - node.lineno + 1)
    return bool(GPU_CODE.search("\n".join(lines)))


def missed_a_gpu(run: Run) -> bool:
    """For an eager run on a CPU."""
    complaint = run.error.message if run.error else ""
    return run.used_gpu or missing_package(run) == "triton" or bool(NO_SUCH_DEVICE.search(complaint))


def is_a_gpus(failure: ReportedFailure | None) -> bool:
    return bool(failure and GPU_FAILURE.search(f"{failure.type} {failure.message}"))


def move_to_cpu(script: str) -> tuple[str, list[str]]:
    """The moved script, and each change made to it."""
    return _changed(script, MOVES)


def to_bfloat16(script: str) -> tuple[str, list[str]]:
    """A CPU lacks many kernels for float16, and libraries skip their mixed precision for it there."""
    return _changed(script, HALF)


def _changed(script: str, edits: list[tuple[str, str, str]]) -> tuple[str, list[str]]:
    changes = []
    for pattern, replacement, change in edits:
        script, count = re.subn(pattern, replacement, script)
        changes += [change] if count else []
    return script, list(dict.fromkeys(changes))
