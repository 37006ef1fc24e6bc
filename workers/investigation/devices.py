"""A script for a GPU on a runner that has none. Many such bugs show on a CPU too."""

import re

from workers.messages import ReportedFailure

# Each keeps the script's line numbers.
MOVES = [
    (r"""(["'])cuda(:\d+)?\1""", r"\1cpu\1", 'changed the device "cuda" to "cpu"'),
    (r"\.cuda\(\d*\)", ".cpu()", "changed .cuda() to .cpu()"),
    (r"torch\.cuda\.synchronize\(\)", "None", "took out torch.cuda.synchronize()"),
]
GPU_CODE = re.compile(
    r"""^[^#\n]*?(["'](cuda|mps|xpu)\b|\.(cuda|xpu)\(|torch\.cuda\.(?!manual_seed|is_available)|\btriton\b)""",
    re.MULTILINE,
)
GPU_FAILURE = re.compile(r"cuda|triton|cublas|cudnn|nccl|\bptx|\bgpu|\bhip\b", re.IGNORECASE)


def wants_gpu(script: str) -> bool:
    return bool(GPU_CODE.search(script))


def is_a_gpus(failure: ReportedFailure | None) -> bool:
    return bool(failure and GPU_FAILURE.search(f"{failure.type} {failure.message}"))


def move_to_cpu(script: str) -> tuple[str, list[str]]:
    """The moved script, and each change made to it."""
    changes = []
    for pattern, replacement, change in MOVES:
        script, count = re.subn(pattern, replacement, script)
        changes += [change] if count else []
    return script, changes
