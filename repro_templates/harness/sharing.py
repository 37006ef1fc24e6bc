"""Lets a trial reuse earlier work: a seed of Inductor's caches, and the job's kernels and uncompiled runs.

No script has touched the seed, and each trial gets its own copy. Kernels and runs pass only between the
trials of one job and cell, as base64 text that the runner keeps in memory and never decodes.
"""

from __future__ import annotations

import base64
import functools
import json
import shutil
import tempfile
from pathlib import Path

from repro_templates.harness.processes import STREAMS
from repro_templates.harness.recording import RECORDING
from repro_templates.harness.request import ROOT, SHARED_BYTES, Json

# Inductor names a C++ kernel by a hash of its source and build command. This pattern misses its graph caches.
KERNELS = "torchinductor_*/??/c*.so"
RUN_FILES = (*STREAMS, RECORDING)
SEED = Path(f"{ROOT}/seed")
LINKED_FROM_BYTES = 1 << 20  # larger files in the seed are precompiled headers, which are only read


class SharedWork:
    def __init__(self, kernels: dict[str, str] | None, runs: dict[str, str] | None) -> None:
        """Take the work of earlier trials. None means that this trial doesn't share that kind of work."""
        self.scratch = Path(tempfile.gettempdir())
        self.kernels, self.runs = kernels, runs
        self.old_kernels: set[Path] = set()
        self.new: dict[str, dict[str, str]] = {"kernels": {}, "runs": {}}
        self.room = SHARED_BYTES

    def restore_kernels(self) -> None:
        """Put the earlier trials' kernels where Inductor looks before it builds one."""
        for name, content in (self.kernels or {}).items():
            path = self.scratch / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(base64.b64decode(content))
        self.old_kernels = set(self.scratch.glob(KERNELS))

    def keep_new_kernels(self) -> None:
        if self.kernels is None:
            return
        for path in sorted(set(self.scratch.glob(KERNELS)) - self.old_kernels):
            if self._has_room_for([path]):
                self._keep("kernels", str(path.relative_to(self.scratch)), _encoded(path))

    def earlier_run(self, name: str, folder: Path) -> Json | None:
        """Return the result of a run that an earlier trial has made, and put its files into the folder."""
        if not self.runs or name not in self.runs:
            return None
        saved = json.loads(self.runs[name])
        folder.mkdir()
        for file in RUN_FILES:
            (folder / file).write_bytes(base64.b64decode(saved[file]))
        result: Json = saved["result"]
        return result

    def keep_run(self, name: str, folder: Path, result: Json) -> None:
        if self.runs is not None and self._has_room_for([folder / file for file in RUN_FILES]):
            files = {file: _encoded(folder / file) for file in RUN_FILES}
            self._keep("runs", name, json.dumps({"result": result, **files}))

    def _has_room_for(self, files: list[Path]) -> bool:
        return all(map(Path.is_file, files)) and sum(file.stat().st_size for file in files) <= self.room

    def _keep(self, kind: str, name: str, content: str) -> None:
        size = len(json.dumps({name: content}))
        if size <= self.room:
            self.new[kind][name] = content
            self.room -= size


def _encoded(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def copy_seed(*, with_our_headers: bool = True) -> None:
    """Copy the cache seed into this trial's temporary folder.

    Leave out the headers that we precompiled when timing compilation, as they would flatter old releases.
    """

    def ours(folder: str, names: list[str]) -> list[str]:
        is_kept = with_our_headers or "precompiled_headers" in folder
        return [] if is_kept else [name for name in names if name.endswith(".gch")]

    for folder in SEED.iterdir() if SEED.is_dir() else ():
        target = Path(tempfile.gettempdir(), folder.name)
        copy = functools.partial(copy_or_link, link_from=LINKED_FROM_BYTES)
        shutil.copytree(folder, target, ignore=ours, copy_function=copy, dirs_exist_ok=True)


def save_seed() -> None:
    scratch = Path(tempfile.gettempdir())  # which is also the home, where Triton may keep its cache
    for folder in [*scratch.glob("torchinductor_*"), *scratch.glob(".triton")]:
        # Leave out the graph caches, so that a warm process really compiles, and loads all that this needs.
        shutil.copytree(folder, SEED / folder.name, ignore=shutil.ignore_patterns("fxgraph", "aotautograd"))


def copy_or_link(source: str, target: str, link_from: int) -> None:
    """Copy a file, or link to it if it has at least `link_from` bytes."""
    if Path(source).stat().st_size >= link_from:
        Path(target).symlink_to(source)
    else:
        shutil.copy2(source, target)  # keeps the modification time, which bytecode is checked against
