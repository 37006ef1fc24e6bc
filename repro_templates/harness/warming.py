"""The slow start that all trials have in common."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import threading

from repro_templates.harness.probes import answer_probes_by_forking, keep_built_probes


def import_torch() -> None:
    # The collector takes a quarter of the import's time, and would copy every page in each fork.
    gc.disable()
    if "torch._dynamo" not in sys.modules:
        answer_probes_by_forking()
        keep_built_probes()
    importlib.import_module("torch._dynamo")
    gc.freeze()
    gc.enable()


def try_cuda_in_a_fork() -> dict[str, bool]:
    """A fork can't follow CUDA's start, which importing Dynamo brings about in some builds."""
    import_torch()
    pid = os.fork()
    if pid == 0:
        try:
            sys.modules["torch"].empty(1, device="cuda")
            os._exit(0)
        finally:
            os._exit(1)
    return {"works": os.waitpid(pid, 0)[1] == 0}


def compile_once(backend: str) -> None:
    """Load all that compiling loads, then forget what was compiled."""
    import torch
    from torch._dynamo.utils import counters

    gc.disable()
    _calm_tqdm()
    # Too small to start OpenMP's threads, which a fork would wait for in vain.
    torch.compile(lambda x: (x + 1).relu(), backend=backend)(torch.ones(32))
    # sympy imports this when Inductor first simplifies an index, which takes longer than most codegen.
    importlib.import_module("sympy.physics.units")
    torch._dynamo.reset()
    counters.clear()
    gc.freeze()
    gc.enable()


def _calm_tqdm() -> None:
    """Inductor makes a progress bar, whose lock in shared memory and whose thread no fork may inherit."""
    if "tqdm" in sys.modules:
        bar = sys.modules["tqdm"].tqdm
        bar.monitor_interval = 0
        bar.set_lock(threading.RLock())
