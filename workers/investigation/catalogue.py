"""The workarounds that we try, cheapest for the user first. A comment's code comes from here alone."""

from dataclasses import dataclass

from workers.messages import Kind, Layer, Override


@dataclass(frozen=True)
class Remedy:
    title: str
    override: Override
    layers: tuple[Layer, ...]  # where the bug must lie for this to be worth a trial
    kinds: tuple[Kind, ...] = ("error", "wrong-result", "crash", "hang")
    disables_compile: bool = False

    @property
    def code(self) -> str:
        lines = []
        for name, value in self.override.settings.items():
            lines += [f"import {name.rpartition('.')[0]}", f"{name} = {value!r}  # before torch.compile"]
        if self.override.arguments:
            lines.append(f"torch.compile(..., {self.override})")
        return "\n".join(lines)


def setting(name: str, value: bool | int, *layers: Layer) -> Remedy:
    return Remedy(f"set `{name} = {value}`", Override(settings={name: value}), layers)


def argument(name: str, value: bool, *layers: Layer) -> Remedy:
    kinds: tuple[Kind, ...] = ("error", "wrong-result", "crash", "hang", "recompile")
    return Remedy(f"pass `{name}={value}`", Override(arguments={name: value}), layers, kinds)


def backend(name: str, *layers: Layer) -> Remedy:
    override = Override(arguments={"backend": name})
    return Remedy(f'pass `backend="{name}"`', override, layers, disables_compile=True)


CAPTURE_SCALARS = Remedy(
    "set `torch._dynamo.config.capture_scalar_outputs = True`",
    Override(settings={"torch._dynamo.config.capture_scalar_outputs": True}),
    layers=("dynamo",),
    kinds=("error", "graph-break"),
)
ALLOW_GRAPH_BREAKS = argument("fullgraph", False, "dynamo")
CATALOGUE = [
    setting("torch._inductor.config.pattern_matcher", False, "inductor"),
    setting("torch._functorch.config.view_replay_for_aliased_outputs", False, "aot_autograd"),
    CAPTURE_SCALARS,
    argument("dynamic", False, "dynamo", "aot_autograd", "inductor"),
    ALLOW_GRAPH_BREAKS,
    setting("torch._inductor.config.layout_optimization", False, "inductor"),
    setting("torch._inductor.config.cpp.simdlen", 1, "inductor"),
    setting("torch._inductor.config.max_fusion_size", 1, "inductor"),
    argument("dynamic", True, "dynamo", "aot_autograd"),
    backend("aot_eager", "inductor"),
    backend("eager", "aot_autograd"),
]
