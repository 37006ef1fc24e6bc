"""The files that a run leaves: its compiled calls, and a marker if it compiled without being recorded."""

from __future__ import annotations

import ctypes
import functools
import os
import pickle
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Callable, Dict

from repro_templates.harness.importing import when_imported

RECORDING = "calls.pickle"
# This file marks a run that compiled unrecorded. Any process can create a file, and it survives a kill.
MARKER = "compiled-unrecorded"
VARIABLE = "COMPILE_TRIAGE_MARKER"  # gives the marker's path to child processes
# Every entry point of the compiler traces under one of these modes.
TRACING_MODES = {
    "torch._subclasses.fake_tensor": "FakeTensorMode",
    "torch.fx.experimental.proxy_tensor": "ProxyTorchDispatchMode",
}
Values = Dict[str, Any]


@dataclass
class TensorCopy:
    """A copy of a tensor, a numpy array or a Python float."""

    dtype: str
    shape: tuple[int, ...]
    values: Any  # flattened; None for a tensor without data (meta, fake, nested)
    step: int = 1  # the distance between the sampled elements
    float64: Any = None  # the same elements in the float64 run


@dataclass
class Call:
    """The values of one compiled call. If `line` is None, it holds the gradients after a backward pass."""

    line: int | None
    inputs: Values = field(default_factory=dict)
    results: Values = field(default_factory=dict)  # the output, and the inputs afterwards
    raised: str | None = None
    state_before: Values = field(default_factory=dict)
    state_after: Values = field(default_factory=dict)
    generators_before: dict[str, int] = field(default_factory=dict)  # a checksum of each RNG's state
    generators_after: dict[str, int] = field(default_factory=dict)
    metadata: dict[str, Values] = field(default_factory=dict)  # the results' aliasing, strides and so on
    dtypes: set[str] = field(default_factory=set)  # the dtypes known to be in use by the end of the call
    asks_if_tracing: bool = False
    number: int | None = None  # counted from 0; gradients get the number of the last call before them

    @property
    def drew_from(self) -> set[str]:
        """The names of the random generators whose state the call changed."""
        return {
            name for name, state in self.generators_after.items() if self.generators_before.get(name) != state
        }


def checksum_of(calls: list[Call]) -> int:
    """Return a number that is the same for two runs whose calls gave the same values, bit for bit."""
    checksum = 0
    for result in (result for call in calls for result in call.results.values()):
        if not isinstance(result, TensorCopy):
            checksum = zlib.crc32(ascii(result).encode(), checksum)
        elif result.values is not None:
            flat = result.values.contiguous()
            checksum = zlib.crc32(
                ctypes.string_at(flat.data_ptr(), flat.numel() * flat.element_size()), checksum
            )
    return checksum


def save_calls(calls: list[Call], folder: Path) -> None:
    (folder / RECORDING).write_bytes(pickle.dumps(calls))


def load_calls(folder: Path) -> list[Call]:
    """Return the calls that a run saved, or none if it wasn't made or didn't reach its end."""
    # This pickle is written and read inside the sandbox, and never leaves it.
    path = folder / RECORDING
    return pickle.loads(path.read_bytes()) if path.exists() else []


def watch_run(folder: Path, is_recorded: Callable[[], bool]) -> None:
    """Create the marker file whenever torch starts tracing while `is_recorded()` is false.

    Also set the environment, so that a child interpreter creates it on importing Dynamo.
    """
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
    """Create the marker file, which says that this run compiled something that wasn't recorded."""
    Path(os.environ[VARIABLE]).touch()


def watch_child() -> None:
    """In a new interpreter, create the marker file if Dynamo is imported, as its calls aren't recorded."""
    if VARIABLE in os.environ:
        marker = Path(os.environ[VARIABLE])
        when_imported("torch._dynamo", lambda dynamo: marker.touch())


def _watch_mode(name: str, note: Callable[..., None], module: Any) -> None:
    before_calls(getattr(module, name), "__init__", note)


def before_calls(holder: Any, name: str, action: Callable[..., None]) -> None:
    """Patch `holder.name`, so that `action` first runs with the positional arguments of each call."""
    original = getattr(holder, name)

    @functools.wraps(original)
    def noting(*args: Any, **kwargs: Any) -> Any:
        action(*args)
        return original(*args, **kwargs)

    setattr(holder, name, noting)
