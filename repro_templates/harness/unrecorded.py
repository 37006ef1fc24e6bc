"""Notices compiling that isn't recorded: in a process that is no rank, or by another entry point."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any, Callable

from repro_templates.harness.importing import when_imported

# A file, since any process may have to tell of it, and may be killed afterwards.
MARKER = "compiled-unrecorded"
VARIABLE = "COMPILE_TRIAGE_MARKER"
# Every way into the compiler traces under one of these.
TRACING_MODES = {
    "torch._subclasses.fake_tensor": "FakeTensorMode",
    "torch.fx.experimental.proxy_tensor": "ProxyTorchDispatchMode",
}


def watch_run(folder: Path, is_recorded: Callable[[], bool]) -> None:
    marker = folder / MARKER
    os.environ[VARIABLE] = str(marker)
    paths = [str(Path(__file__).with_name("child")), os.environ.get("PYTHONPATH", "")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def note(*_: object) -> None:
        if not is_recorded():
            marker.touch()

    for module, mode in TRACING_MODES.items():
        when_imported(module, functools.partial(_watch_mode, mode, note))


def note_unrecorded() -> None:
    Path(os.environ[VARIABLE]).touch()


def watch_child() -> None:
    """Nothing is taken out of a new interpreter, so one that loads the compiler may have used it."""
    if VARIABLE in os.environ:
        marker = Path(os.environ[VARIABLE])
        when_imported("torch._dynamo", lambda dynamo: marker.touch())


def _watch_mode(name: str, note: Callable[..., None], module: Any) -> None:
    before_calls(getattr(module, name), "__init__", note)


def before_calls(holder: Any, name: str, action: Callable[..., None]) -> None:
    """`action` gets the call's positional arguments."""
    original = getattr(holder, name)

    @functools.wraps(original)
    def noting(*args: Any, **kwargs: Any) -> Any:
        action(*args)
        return original(*args, **kwargs)

    setattr(holder, name, noting)
