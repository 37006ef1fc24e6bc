"""Bytecode for a project and its wheels, which every trial would otherwise compile anew.

As a program this compiles one folder. It imports nothing from there, as its output outlives the sandbox.
"""

from __future__ import annotations

import contextlib
import os
import py_compile
import sys
import tempfile
import time
from pathlib import Path

from repro_templates.harness.request import BYTECODE

NEVER_IMPORTED = ("test", "tests", "docs", "examples", "benchmarks")


def compile_folder(folder: Path, target: Path, seconds: float) -> None:
    """Lay the bytecode out as under PYTHONPYCACHEPREFIX. What doesn't fit in the time is left out."""
    end = time.monotonic() + seconds
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if name.isidentifier() and name not in NEVER_IMPORTED)
        for source in (Path(parent, name) for name in files if name.endswith(".py")):
            if time.monotonic() > end:
                return
            compiled = target / source.relative_to(folder).with_suffix(f".{sys.implementation.cache_tag}.pyc")
            with contextlib.suppress(py_compile.PyCompileError, OSError):  # an import would report it
                py_compile.compile(str(source), str(compiled), doraise=True)


def use_bytecode(places: dict[Path, Path]) -> None:
    """Add to the environment's bytecode. Each key is where Python imports the files of that folder from."""
    if not sys.pycache_prefix:
        return
    prefix = Path(tempfile.gettempdir(), "bytecode")
    prefix.symlink_to(sys.pycache_prefix)
    for place, folder in places.items():
        bytecode = folder / BYTECODE.format("{}.{}".format(*sys.version_info))
        if bytecode.is_dir():
            link = prefix / place.relative_to("/")
            for parent in reversed(link.relative_to(prefix).parents):
                _make_writable(prefix / parent)
            link.symlink_to(bytecode)
    sys.pycache_prefix = os.environ["PYTHONPYCACHEPREFIX"] = str(prefix)


def _make_writable(folder: Path) -> None:
    """Replace a link to a folder by a folder of links."""
    entries = list(folder.resolve().iterdir()) if folder.is_symlink() else []
    if folder.is_symlink():
        folder.unlink()
    folder.mkdir(exist_ok=True)
    for entry in entries:
        (folder / entry.name).symlink_to(entry)


if __name__ == "__main__":
    compile_folder(Path(sys.argv[1]), Path(sys.argv[2]), float(sys.argv[3]))
