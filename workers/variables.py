"""The environment variables that a stranger may choose for a process of the sandbox."""

import re

ALLOWED = re.compile(
    r"TORCH(?:DYNAMO|INDUCTOR)_[A-Z0-9_]+|ACCELERATE_(?:DYNAMO_[A-Z_]+|MIXED_PRECISION)|TORCH_LOGS"
    r"|ATEN_CPU_CAPABILITY|(?:OMP|MKL)_NUM_THREADS|CUDA_LAUNCH_BLOCKING|CUBLAS_WORKSPACE_CONFIG"
    r"|PYTORCH_(?:CUDA_)?ALLOC_CONF|NVIDIA_TF32_OVERRIDE|PYTHONHASHSEED"
)
# These name a place or a program, hide the failure, or put the minifier's failure in its stead.
REFUSED = re.compile(
    r"_(?:DIR|PATH|FILE|ROOT|OUTPUT|CXX|CC|URL|HOST)\b|REMOTE|REPRO_|SUPPRESS_ERRORS|TORCHDYNAMO_DISABLE$"
)
VALUE = re.compile(r"[\w+,:.-]{1,100}", re.ASCII)


def is_allowed(name: str, value: str) -> bool:
    return bool(ALLOWED.fullmatch(name) and not REFUSED.search(name) and VALUE.fullmatch(value))
