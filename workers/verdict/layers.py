"""Finds the layer of the compiler that has the bug, by trying backends, and then Inductor's pass or operator.

The search calls `locate` to run the trials. The gate calls it again on their records to make the claim.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from packaging.version import Version

from workers.schema.observation import Run
from workers.schema.triage import Cell, History, Layer, Outcome, Override, Place
from workers.verdict.bisect import GOOD_IS_LOW, bisect

# Each backend adds one layer to the one before.
LADDER: dict[str, Layer] = {"eager": "dynamo", "aot_eager": "aot_autograd", "inductor": "inductor"}
FASTEST_BACKENDS: dict[Layer | None, str] = {"dynamo": "eager", "aot_autograd": "aot_eager"}  # for each layer
# What torch's compiler bisector can switch off, from 2.6 on. A pass comes before the operators that it hides.
SUBSYSTEMS: dict[str, Place] = {
    "pre_grad_passes": "pre-grad pass",
    "joint_graph_passes": "joint-graph pass",
    "post_grad_passes": "post-grad pass",
    "decomposition": "decomposition",
    "lowerings": "lowering",
}
# The harness's names for the entry points to the compiler other than torch.compile.
TRACERS = {"export", "aoti", "make_fx", "aot_function", "onnx", "compiled autograd"}
BELOW_INDUCTOR = [Override(arguments={"backend": backend}) for backend in ("eager", "aot_eager")]
DEFAULT_MODE = Override(arguments={"mode": "default"})
AUTOTUNING_ALONE = Override(arguments={"mode": "max-autotune-no-cudagraphs"})
WITHOUT_CODE_GENERATION = Override(arguments={"backend": "aot_eager_decomp_partition"})


@dataclass(frozen=True)
class CompilerLocation:
    layer: Layer | None
    part: Place | None = None
    culprit: str | None = None
    lacks_bisector: bool = False  # the release can't switch off Inductor's parts
    seen_in: str | None = None  # the later release of torch that showed the part, if the baseline couldn't


class Experimenter(Protocol):
    """Gives the outcomes of trials in one cell, either by running them or from their records."""

    def settled(self, override: Override | None) -> Outcome: ...

    def first_outcome(self, override: Override) -> Outcome: ...

    def compiled_run(self, override: Override | None) -> Run | None: ...


def locate(trials: Experimenter, *, on_gpu: bool) -> CompilerLocation:
    """Return the layer that has the bug and, for Inductor, the part of it that could be singled out."""
    run = trials.compiled_run(None)
    used = run.backends if run else []
    layer = _exported_layer(used, trials) if TRACERS & set(used) else _layer(used, trials)
    if not layer and used == ["custom"] and _passes_below_inductor(trials):
        return CompilerLocation(None, "custom backend")
    if layer != "inductor":
        return CompilerLocation(layer)
    if part := run and _part_of_mode(run, trials, on_gpu=on_gpu):
        return CompilerLocation(layer, part)
    if found := _subsystem(trials):
        return found
    lacks_bisector = not _has_bisector(trials)
    if on_gpu and trials.settled(WITHOUT_CODE_GENERATION) == "good":
        return CompilerLocation(layer, "passes or Triton kernels", lacks_bisector=lacks_bisector)
    return CompilerLocation(layer, lacks_bisector=lacks_bisector)


def locate_in_later_releases(
    location: CompilerLocation,
    baseline: Cell,
    histories: Sequence[History],
    trials_in: Callable[[Cell], Experimenter],
) -> CompilerLocation:
    """If the baseline is too old for torch's compiler bisector, use the nearest later bad release's."""
    for cell in _later_in_the_bad_run(baseline, histories) if location.lacks_bisector else ():
        trials = trials_in(cell)
        if trials.settled(None) == "bad" and _has_bisector(trials):
            found = _subsystem(trials)
            return replace(found, seen_in=cell.packages["torch"]) if found else location
    return location


def _later_in_the_bad_run(baseline: Cell, histories: Sequence[History]) -> list[Cell]:
    """Return the cells with a later torch, up to the first good one. A relapse may have another cause."""
    start = Version(baseline.packages["torch"])
    return [
        cell
        for history in histories
        if history.package == "torch"
        for cell in history.cells
        if start < (version := Version(cell.packages["torch"]))
        if not history.next_good or version < Version(history.next_good)
    ]


def _has_bisector(trials: Experimenter) -> bool:
    return trials.compiled_run(Override(subsystem=next(iter(SUBSYSTEMS)))) is not None


def _part_of_mode(run: Run, trials: Experimenter, *, on_gpu: bool) -> Place | None:
    """Tell whether the bug needs CUDA graphs or autotuning, by switching them off one after the other."""
    if run.cudagraphs and on_gpu:
        outcome = trials.settled(AUTOTUNING_ALONE if run.autotunes else DEFAULT_MODE)
        if outcome != "bad":
            return "CUDA graphs" if outcome == "good" else None
    return "max-autotune" if run.autotunes and trials.settled(DEFAULT_MODE) == "good" else None


def _passes_below_inductor(trials: Experimenter) -> bool:
    return all(trials.settled(rung) == "good" for rung in BELOW_INDUCTOR)


def _layer(used: list[str], trials: Experimenter) -> Layer | None:
    """Return the layer of the simplest backend that fails. `used` lists the script's own backends."""
    for backend, layer in LADDER.items():
        # A crash leaves no record of its backend, so then Inductor is tried by name.
        if backend == "inductor" and used:
            return layer if backend in used and set(used) <= LADDER.keys() else None
        outcome = trials.settled(None if used == [backend] else Override(arguments={"backend": backend}))
        if outcome != "good":
            return layer if outcome == "bad" else None
    return None


def _exported_layer(used: list[str], trials: Experimenter) -> Layer | None:
    """Return the layer for a script that exports. For AOTInductor, the harness tries simpler backends."""
    if set(used) == {"export"}:
        return "export"
    if not set(used) <= {"export", "aoti"}:
        return None
    layer = _layer(["inductor"], trials)
    return "export" if layer == "dynamo" else layer


def _subsystem(trials: Experimenter) -> CompilerLocation | None:
    """Return the first part of Inductor whose switching off cures the bug."""
    for subsystem, part in SUBSYSTEMS.items():
        without = Override(subsystem=subsystem)
        run = trials.compiled_run(without)
        if not run:
            return None
        if run.applications and trials.settled(without) == "good":
            return CompilerLocation("inductor", part, _application(subsystem, len(run.applications), trials))
    return None


def _application(subsystem: str, count: int, trials: Experimenter) -> str | None:
    """Bisect the subsystem's passes or operators, and return the name of the one that brings the bug."""
    good, bad = bisect(
        0, count, lambda keep: GOOD_IS_LOW[trials.first_outcome(Override(subsystem=subsystem, keep=keep))]
    )
    if bad - good > 1 or trials.settled(Override(subsystem=subsystem, keep=good)) != "good":
        return None
    guilty = Override(subsystem=subsystem, keep=bad)
    run = trials.compiled_run(guilty)
    named = run and len(run.applications) >= bad and trials.settled(guilty) == "bad"
    return run.applications[bad - 1] if run and named else None
