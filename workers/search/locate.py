"""Where in the compiler a bug lies: the layer by the ladder of backends, then Inductor's pass or operator."""

from dataclasses import dataclass

from workers.schema.observation import Run
from workers.schema.triage import Cell, Layer, Override, Place
from workers.search.bisect import GOOD_IS_LOW, bisect
from workers.search.confirm import settled
from workers.search.trials import VariantTrials

# Each backend adds one layer to the one before.
LADDER: dict[str, Layer] = {"eager": "dynamo", "aot_eager": "aot_autograd", "inductor": "inductor"}
# What torch's compiler bisector can switch off, from 2.6 on. A pass comes before the operators that it hides.
SUBSYSTEMS: dict[str, Place] = {
    "pre_grad_passes": "pre-grad pass",
    "joint_graph_passes": "joint-graph pass",
    "post_grad_passes": "post-grad pass",
    "decomposition": "decomposition",
    "lowerings": "lowering",
}
TRACERS = {
    "export",
    "aoti",
    "make_fx",
    "aot_function",
    "onnx",
    "compiled autograd",
}  # as the harness names the ways beside torch.compile
DEFAULT_MODE = Override(arguments={"mode": "default"})
AUTOTUNING_ALONE = Override(arguments={"mode": "max-autotune-no-cudagraphs"})
WITHOUT_CODE_GENERATION = Override(arguments={"backend": "aot_eager_decomp_partition"})


@dataclass(frozen=True)
class CompilerLocation:
    layer: Layer | None
    part: Place | None = None
    culprit: str | None = None


def locate(cell: Cell, trials: VariantTrials) -> CompilerLocation:
    run = trials.observe(cell).compiled
    used = run.backends if run else []
    layer = _exported_layer(cell, used, trials) if TRACERS & set(used) else _layer(cell, used, trials)
    if not layer and used == ["custom"] and _passes_below_inductor(cell, trials):
        return CompilerLocation(None, "custom backend")
    if layer != "inductor":
        return CompilerLocation(layer)
    on_gpu = cell.device == "cuda"
    if part := run and _part_of_mode(cell, run, trials):
        return CompilerLocation(layer, part)
    if found := _subsystem(cell, trials):
        return found
    if on_gpu and settled(trials, cell, WITHOUT_CODE_GENERATION) == "good":
        return CompilerLocation(layer, "passes or Triton kernels")
    return CompilerLocation(layer)


def _part_of_mode(cell: Cell, run: Run, trials: VariantTrials) -> Place | None:
    """`max-autotune` turns on two things, which are taken away one after the other."""
    if run.cudagraphs and cell.device == "cuda":
        outcome = settled(trials, cell, AUTOTUNING_ALONE if run.autotunes else DEFAULT_MODE)
        if outcome != "bad":
            return "CUDA graphs" if outcome == "good" else None
    return "max-autotune" if run.autotunes and settled(trials, cell, DEFAULT_MODE) == "good" else None


def _passes_below_inductor(cell: Cell, trials: VariantTrials) -> bool:
    rungs = [Override(arguments={"backend": backend}) for backend in ("eager", "aot_eager")]
    return all(settled(trials, cell, rung) == "good" for rung in rungs)


def _layer(cell: Cell, used: list[str], trials: VariantTrials) -> Layer | None:
    """The lowest rung that is bad, if all below it are good. `used` are the script's own backends."""
    for backend, layer in LADDER.items():
        # A crash leaves no record of its backend, so then Inductor is tried by name.
        if backend == "inductor" and used:
            return layer if backend in used and set(used) <= LADDER.keys() else None
        outcome = settled(
            trials, cell, None if used == [backend] else Override(arguments={"backend": backend})
        )
        if outcome != "good":
            return layer if outcome == "bad" else None
    return None


def _exported_layer(cell: Cell, used: list[str], trials: VariantTrials) -> Layer | None:
    """The harness runs AOTInductor's input under the ladder's backends. Nothing else takes a backend."""
    if set(used) == {"export"}:
        return "export"
    if not set(used) <= {"export", "aoti"}:
        return None
    layer = _layer(cell, ["inductor"], trials)
    return "export" if layer == "dynamo" else layer


def _subsystem(cell: Cell, trials: VariantTrials) -> CompilerLocation | None:
    for subsystem, part in SUBSYSTEMS.items():
        without = Override(subsystem=subsystem)
        run = trials.observe(cell, without).compiled
        if not run:
            return None
        if run.applications and settled(trials, cell, without) == "good":
            return CompilerLocation(
                "inductor", part, _application(cell, subsystem, len(run.applications), trials)
            )
    return None


def _application(cell: Cell, subsystem: str, count: int, trials: VariantTrials) -> str | None:
    """The application with which the bug appears, all later ones being off."""
    good, bad = bisect(
        0, count, lambda keep: GOOD_IS_LOW[trials.outcome(cell, Override(subsystem=subsystem, keep=keep))]
    )
    if bad - good > 1 or settled(trials, cell, Override(subsystem=subsystem, keep=good)) != "good":
        return None
    guilty = Override(subsystem=subsystem, keep=bad)
    run = trials.observe(cell, guilty).compiled
    named = run and len(run.applications) >= bad and settled(trials, cell, guilty) == "bad"
    return run.applications[bad - 1] if run and named else None
