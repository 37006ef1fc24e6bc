"""Keeps the files that one run of a script leaves from the next, whose failure they could cause."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from pathlib import Path
from typing import Iterator

from repro_templates.harness.request import TRACE_FOLDER

# Compile caches, which the runs of a trial share.
KEPT = (".cache", ".triton", "torchinductor_", Path(TRACE_FOLDER).name)


@contextlib.contextmanager
def removing_new_files(script: Path) -> Iterator[None]:
    before = _files(script)
    yield
    for path in _files(script) - before:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)  # a script may have locked it, or still write there
        else:
            path.unlink(missing_ok=True)


def _files(script: Path) -> set[Path]:
    scratch = Path(tempfile.gettempdir())
    # Only a sandbox has its home in /tmp. Without one, /tmp and /dev/shm are the machine's.
    own = [scratch, Path("/dev/shm")] if Path.home() == Path("/tmp") else [scratch]
    places = [script.parent, *own] if Path.home() == scratch else []
    return {path for place in places for path in place.glob("*") if not path.name.startswith(KEPT)}
