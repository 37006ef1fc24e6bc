"""The workarounds that we try, cheapest for the user first."""

from dataclasses import dataclass
from typing import Literal

from workers.schema.kinds import COSTS, Kind
from workers.schema.triage import Layer, Override

FAILURES: tuple[Kind, ...] = ("error", "wrong-result", "crash")
# Each remedy that fails to fix a hang costs the whole time limit, so only the likeliest are tried.
WITH_HANGS: tuple[Kind, ...] = (*FAILURES, "hang")
# What must hold of the script or its run before a change can matter.
Fact = Literal[
    "cpu",
    "cuda",
    "fullgraph",
    "cudagraphs and autotuning",
    "mode",
    "numpy",
    "data-dependent",
    "symbolic shapes",
    "modules",
    "hooks",
    "low precision",
    "autocast",
]


@dataclass(frozen=True)
class CatalogueEntry:
    """One workaround to try, with the conditions under which it is worth a trial."""

    override: Override
    layers: tuple[Layer, ...]  # where the bug must lie for this to be worth a trial
    kinds: tuple[Kind, ...] = FAILURES
    needs: Fact | None = None

    @property
    def disables_compile(self) -> bool:
        return "backend" in self.override.arguments


def setting(name: str, value: bool | int | str) -> Override:
    return Override(settings={f"torch.{name}": value})


def argument(name: str, value: bool | str) -> Override:
    return Override(arguments={name: value})


DYNAMO: tuple[Layer, ...] = ("dynamo",)
AOT_AUTOGRAD: tuple[Layer, ...] = ("aot_autograd",)
INDUCTOR: tuple[Layer, ...] = ("inductor",)
EXPORT: tuple[Layer, ...] = ("export",)
NARROW = [
    CatalogueEntry(argument("strict", False), EXPORT),
    CatalogueEntry(argument("strict", True), EXPORT),
    CatalogueEntry(
        argument("mode", "max-autotune-no-cudagraphs"),
        INDUCTOR,
        WITH_HANGS,
        needs="cudagraphs and autotuning",
    ),
    CatalogueEntry(argument("mode", "default"), INDUCTOR, (*WITH_HANGS, *COSTS.values()), needs="mode"),
    CatalogueEntry(
        setting("_dynamo.config.use_numpy_random_stream", True), DYNAMO, ("wrong-result",), needs="numpy"
    ),
    CatalogueEntry(
        setting("_inductor.config.emulate_precision_casts", True),
        INDUCTOR,
        ("wrong-result",),
        "low precision",
    ),
    CatalogueEntry(
        setting("_functorch.config.backward_pass_autocast", "off"), AOT_AUTOGRAD, needs="autocast"
    ),
    CatalogueEntry(setting("_inductor.config.pattern_matcher", False), INDUCTOR),
    CatalogueEntry(
        setting("_functorch.config.view_replay_for_aliased_outputs", False), AOT_AUTOGRAD, (*FAILURES, "slow")
    ),
    CatalogueEntry(
        setting("_dynamo.config.capture_scalar_outputs", True),
        DYNAMO,
        ("error", "graph-break"),
        "data-dependent",
    ),
    CatalogueEntry(
        setting("_dynamo.config.capture_dynamic_output_shape_ops", True),
        DYNAMO,
        ("error", "graph-break"),
        "data-dependent",
    ),
    CatalogueEntry(
        argument("dynamic", False), DYNAMO + AOT_AUTOGRAD + INDUCTOR, (*WITH_HANGS, "slow"), "symbolic shapes"
    ),
    CatalogueEntry(
        setting("fx.experimental._config.backed_size_oblivious", True),
        DYNAMO + EXPORT + AOT_AUTOGRAD,
        ("error", "recompile"),
        "symbolic shapes",
    ),
    CatalogueEntry(setting("_inductor.config.layout_optimization", False), INDUCTOR),
    CatalogueEntry(setting("_inductor.config.joint_graph_constant_folding", False), INDUCTOR),
    CatalogueEntry(setting("_inductor.config.inplace_buffers", False), INDUCTOR),
    CatalogueEntry(setting("_inductor.config.allow_buffer_reuse", False), INDUCTOR),
    CatalogueEntry(setting("_inductor.config.triton.persistent_reductions", False), INDUCTOR, needs="cuda"),
    CatalogueEntry(setting("_inductor.config.split_reductions", False), INDUCTOR, needs="cuda"),
    CatalogueEntry(setting("_inductor.config.cpp.simdlen", 1), INDUCTOR, needs="cpu"),
    CatalogueEntry(setting("_inductor.config.max_fusion_size", 1), INDUCTOR),
    CatalogueEntry(setting("_functorch.config.cse", False), AOT_AUTOGRAD),
    CatalogueEntry(
        setting("_dynamo.config.skip_nnmodule_hook_guards", False), DYNAMO, ("wrong-result",), "hooks"
    ),
    CatalogueEntry(
        setting("_dynamo.config.inline_inbuilt_nn_modules", False),
        DYNAMO,
        (*FAILURES, "slow", "compile-time"),
        "modules",
    ),
    CatalogueEntry(
        argument("dynamic", True), DYNAMO + AOT_AUTOGRAD + INDUCTOR, (*FAILURES, "recompile", "compile-time")
    ),
    CatalogueEntry(argument("fullgraph", False), DYNAMO, needs="fullgraph"),
]
GIVING_UP = [
    CatalogueEntry(argument("backend", "aot_eager"), INDUCTOR, WITH_HANGS),
    CatalogueEntry(argument("backend", "eager"), AOT_AUTOGRAD + INDUCTOR, WITH_HANGS),
]


def keeping_out(function: str) -> CatalogueEntry:
    return CatalogueEntry(Override(uncompiled=function), DYNAMO + AOT_AUTOGRAD + INDUCTOR)
