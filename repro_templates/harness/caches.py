"""Inductor's caches. A trial has its own, copied from a seed that no script has touched."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from repro_templates.harness.request import ROOT

SEED = Path(f"{ROOT}/seed")
# Precompiled headers are large and only ever read.
LINKED_FROM_BYTES = 1 << 20


def copy_seed(*, with_our_headers: bool = True) -> None:
    """We precompile a header for the releases that don't, which would flatter their compile times."""

    def ours(folder: str, names: list[str]) -> list[str]:
        is_kept = with_our_headers or "precompiled_headers" in folder
        return [] if is_kept else [name for name in names if name.endswith(".gch")]

    for folder in SEED.iterdir() if SEED.is_dir() else ():
        target = Path(tempfile.gettempdir(), folder.name)
        shutil.copytree(folder, target, ignore=ours, copy_function=_copy_or_link, dirs_exist_ok=True)


def save_seed() -> None:
    scratch = Path(tempfile.gettempdir())  # which is also the home, where Triton may keep its cache
    for folder in [*scratch.glob("torchinductor_*"), *scratch.glob(".triton")]:
        # Without the graph caches, a warm process does compile, and so loads all that compiling needs.
        shutil.copytree(folder, SEED / folder.name, ignore=shutil.ignore_patterns("fxgraph", "aotautograd"))


def _copy_or_link(source: str, target: str) -> None:
    if Path(source).stat().st_size >= LINKED_FROM_BYTES:
        Path(target).symlink_to(source)
    else:
        shutil.copy2(source, target)
