"""The parts of the harness that only a GPU run needs. Nothing here starts CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
from typing import Any, Callable

from repro_templates.harness.importing import when_imported

GARBAGE = 0x4A  # the byte that M_PERTURB puts into new memory on the CPU
FUNCTIONS = ("empty", "empty_like", "empty_strided", "empty_permuted")
METHODS = ("new_empty", "new_empty_strided")


def has_driver_started() -> bool:
    """Return whether cuInit has run, after which no fork can use CUDA.

    torch's `is_initialized()` doesn't tell: it stays False when `is_available()` starts the driver.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def is_capturing() -> bool:
    """Return whether the script is capturing a CUDA graph, which any copy to the CPU would break."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def fill_new_tensors(torch: Any, device: str = "cuda") -> None:
    """Make `torch.empty` and its relatives fill GPU tensors with garbage, as M_PERTURB does on the CPU.

    A dispatch mode would catch more, but it also changes which kernels eager picks, and so its rounding.
    """

    def filling(make: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(make)
        def make_and_fill(*args: Any, **kwargs: Any) -> Any:
            tensor = make(*args, **kwargs)
            if type(tensor) is torch.Tensor and tensor.device.type == device and kwargs.get("out") is None:
                with contextlib.suppress(RuntimeError):  # a sparse tensor, or one under vmap, has no storage
                    tensor.untyped_storage().fill_(GARBAGE)
            return tensor

        return make_and_fill

    for holder, names in ((torch, FUNCTIONS), (torch.Tensor, METHODS)):
        for name in filter(functools.partial(hasattr, holder), names):
            setattr(holder, name, filling(getattr(holder, name)))


def watch_what_is_skipped(skipped: set[str]) -> None:
    """Patch Inductor to add "templates" or "frame" to `skipped` if this GPU lacks autotuning or bfloat16."""
    when_imported("torch._inductor.utils", functools.partial(_watch_templates, skipped))
    when_imported("torch._inductor.compile_fx", functools.partial(_watch_bfloat16, skipped))


def _watch_templates(skipped: set[str], utils: Any) -> None:
    original = getattr(utils, "is_big_gpu", None)
    if original is None:
        return

    @functools.wraps(original)
    def is_big_gpu(*args: Any, **kwargs: Any) -> Any:
        is_big = original(*args, **kwargs)
        config = sys.modules["torch._inductor.config"]
        # Inductor also checks the GPU's size when it wouldn't autotune anyway.
        if not is_big and (config.max_autotune or getattr(config, "max_autotune_gemm", False)):
            skipped.add("templates")
        return is_big

    if hasattr(original, "cache_clear"):
        is_big_gpu.cache_clear = original.cache_clear  # type: ignore[attr-defined]
    utils.is_big_gpu = is_big_gpu


def _watch_bfloat16(skipped: set[str], compile_fx: Any) -> None:
    original = getattr(compile_fx, "_check_triton_bf16_support", None)
    if original is None:
        return

    @functools.wraps(original)
    def check(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except sys.modules["torch._dynamo.exc"].SkipFrame:
            skipped.add("frame")
            raise

    compile_fx._check_triton_bf16_support = check
