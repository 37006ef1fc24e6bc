"""Does the slow setup that all trials share, such as importing torch, in a way that is safe to fork."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import hashlib
import importlib
import os
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any, Callable, Iterator

# Inductor probes each vector instruction set by building a library and loading it, which takes seconds.
PROBE = re.compile(r'\s*import torch\s+from ctypes import cdll\s+cdll\.LoadLibrary\("[^"]+"\)\s*')
HUGE_PAGE = 2 << 20
MADV_COLLAPSE = 25


def answer_probes_by_forking() -> None:
    """Make Inductor load its probe libraries in a fork, where many releases start a new interpreter."""
    original = subprocess.check_call

    def check_call(*arguments: Any, **options: Any) -> int:
        command = arguments[0] if arguments else None
        if not (isinstance(command, list) and command[1:2] == ["-c"] and PROBE.fullmatch(command[-1])):
            return original(*arguments, **options)
        pid = os.fork()
        if pid == 0:
            try:
                exec(command[-1], {})
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(pid, 0)[1]:
            raise subprocess.CalledProcessError(1, command)
        return 0

    subprocess.check_call = check_call


def keep_built_probes() -> None:
    """Make Inductor reuse a probe library built by the same command. Before 2.4, each process rebuilds it."""
    original = subprocess.check_output

    def check_output(*arguments: Any, **options: Any) -> Any:
        command = arguments[0] if arguments else None
        if not (isinstance(command, list) and _builds_a_probe([str(word) for word in command])):
            return original(*arguments, **options)
        built = Path(command[-1])
        kept = built.with_suffix(f".{hashlib.sha256(repr(command).encode()).hexdigest()[:16]}")
        if kept.exists():
            shutil.copy(kept, built)
            return b""
        output = original(*arguments, **options)
        shutil.copy(built, kept)
        return output

    subprocess.check_output = check_output


def _builds_a_probe(command: list[str]) -> bool:
    sources = [Path(word) for word in command if word.endswith(".cpp") and command[-2:-1] == ["-o"]]
    return any(source.is_file() and b"__avx_chk_kernel" in source.read_bytes() for source in sources)


def import_torch() -> None:
    # The garbage collector takes a quarter of the import's time, and would copy every page in each fork.
    gc.disable()
    if "torch._dynamo" not in sys.modules:
        answer_probes_by_forking()
        keep_built_probes()
    with _without_asking_cuda():
        importlib.import_module("torch._dynamo")
    _hide_vendored_packages()
    gc.freeze()
    gc.enable()


@contextlib.contextmanager
def _without_asking_cuda() -> Iterator[None]:
    """On a machine without a GPU, make torch report none without calling into CUDA.

    After such a call, a fork gets "Cannot re-initialize CUDA" instead of the error that a new process gets.
    """
    bindings = importlib.import_module("torch")._C
    if not hasattr(bindings, "_cuda_init") or Path("/dev/nvidiactl").exists():
        yield
        return

    def refuse() -> None:
        raise RuntimeError("Found no NVIDIA driver on your system.")

    real = bindings._cuda_getDeviceCount, bindings._cuda_init
    bindings._cuda_getDeviceCount, bindings._cuda_init = lambda: 0, refuse
    try:
        yield
    finally:
        bindings._cuda_getDeviceCount, bindings._cuda_init = real


def can_fork_for_cuda(prepare: Callable[[], object] = import_torch) -> bool:
    """Return whether a fork can still use CUDA after `prepare`. It can't if `prepare` starts the driver."""
    reader, writer = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            prepare()
            if os.fork() == 0:
                sys.modules["torch"].empty(1, device="cuda")
                os.write(writer, b".")
            else:
                os.wait()
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as answer:
        works = bool(answer.read())
    os.waitpid(pid, 0)
    return works


def import_up_to_cuda(isolate: Callable[[], None]) -> None:
    """Import torch, and Dynamo too if an isolated fork can still use CUDA then. Exit if no fork can."""
    importlib.import_module("torch")
    if can_fork_for_cuda(lambda: [step() for step in (import_torch, isolate)]):
        import_torch()
    elif not can_fork_for_cuda(isolate):
        sys.exit("a fork can't use CUDA")
    if any("/dev/nvidia" in os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()):
        sys.exit("forks would share this process's hold on the GPU")


def compile_once(backend: str, device: str = "cpu") -> None:
    """Compile a tiny function to load all the code that compiling needs, then reset Dynamo."""
    import torch
    from torch._dynamo.utils import counters

    gc.disable()
    _make_tqdm_fork_safe()
    # The input is too small to start OpenMP's threads, which a fork would wait for forever.
    with _without_asking_cuda():
        torch.compile(lambda x: (x + 1).relu(), backend=backend)(torch.ones(32, device=device))
    # sympy imports this when Inductor first simplifies an index, which takes longer than most codegen.
    importlib.import_module("sympy.physics.units")
    torch._dynamo.reset()
    counters.clear()
    _hide_vendored_packages()
    gc.freeze()
    gc.enable()


def use_huge_pages() -> None:
    """Move the heap to huge pages, which makes forks cheaper. Before Linux 6.1, this does nothing."""
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, access, _, _, _, *name = line.split()
        if access == "rw-p" and name in ([], ["[heap]"]):
            start, end = (int(address, 16) for address in span.split("-"))
            # Go page by page, because the kernel stops at the first that it can't collapse.
            for page in range(start + -start % HUGE_PAGE, end - HUGE_PAGE + 1, HUGE_PAGE):
                libc.madvise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE), MADV_COLLAPSE)


def _hide_vendored_packages() -> None:
    """Remove setuptools' vendored packages from the path and from sys.modules, as a new process has none."""
    vendored = tuple(folder for folder in sys.path if Path(folder).name == "_vendor")
    if not vendored:
        return
    for name in [name for name, module in list(sys.modules.items()) if _is_under(vendored, module)]:
        del sys.modules[name]
    sys.path[:] = [folder for folder in sys.path if folder not in vendored]


def _is_under(folders: tuple[str, ...], module: object) -> bool:
    spec: Any = getattr(module, "__dict__", {}).get("__spec__")  # `module.__spec__` would load a lazy module
    return bool(spec) and any(
        place.startswith(folders) for place in (spec.origin or "", *(spec.submodule_search_locations or ()))
    )


def _make_tqdm_fork_safe() -> None:
    """Keep Inductor's progress bar from making a thread or a lock in shared memory, which forks inherit."""
    if "tqdm" in sys.modules:
        bar = sys.modules["tqdm"].tqdm
        bar.monitor_interval = 0
        bar.set_lock(threading.RLock())
