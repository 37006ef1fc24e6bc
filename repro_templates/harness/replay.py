"""An eager run that is handed the compiled run's numbers, to see what those alone do to the script."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from repro_templates.harness.closeness import difference
from repro_templates.harness.leaves import Invocation, Leaves, leaves
from repro_templates.harness.recording import Call, TensorCopy, Values
from repro_templates.harness.snapshots import MOST_STATE, SUMMED, Snapshotter


class Replayer(Snapshotter):
    """Where Inductor drew other random numbers, so does this run, but from torch's own generator."""

    def __init__(self, eager: list[Call], compiled: list[Call], *, same_random_stream: bool) -> None:
        super().__init__()
        self.pairs = list(zip(eager, compiled))
        self.same_random_stream = same_random_stream
        self.has_other_numbers = False
        # Before torch 2.3 gradients are seen only at the end, too late to be handed to the script.
        learns = any(True in call.metadata.get("requires_grad", {}).values() for call in eager)
        self.is_whole = hasattr(torch.autograd, "_engine_run_backward") or not learns

    def before(self, line: int | None, number: int, invocation: Invocation) -> None:
        super().before(line, number, invocation)
        pair = self._pair()
        if pair and "torch" in pair[0].drew_from and not self.same_random_stream:
            self.has_other_numbers = True
            torch.manual_seed(torch.initial_seed() + len(self.calls))

    def after(self, result: Any, invocation: Invocation) -> None:
        if not (pair := self._pair()):
            return
        eager, compiled = pair
        # Other numbers from Python's or numpy's generator are the compiler's doing, and no rounding.
        drawn = eager.drew_from - {"torch"}
        self.has_other_numbers |= any(
            eager.generators_after[n] != compiled.generators_after.get(n) for n in drawn
        )
        self._write(
            itertools.chain(leaves("result", result), invocation.inputs()), eager.results, compiled.results
        )
        rounded = {
            name: copy
            for name, copy in compiled.state_after.items()
            if difference(eager.state_after.get(name), copy, eager.dtypes).result == "rounding"
        }
        self._write(itertools.islice(invocation.state(), MOST_STATE), eager.state_after, rounded)

    def after_backward(self, returned: Any) -> None:
        super().after_backward(returned)
        if pair := self._pair():
            self._write(self.gradients(returned), *(call.results for call in pair))

    def _pair(self) -> tuple[Call, Call] | None:
        return (
            self.pairs[len(self.calls) - 1] if self.current and len(self.calls) <= len(self.pairs) else None
        )

    def _write(self, found: Leaves, eager: Values, compiled: Values) -> None:
        for name, value in () if self.has_other_numbers else found:
            copy = compiled.get(name)
            if not isinstance(copy, TensorCopy) or not isinstance(eager.get(name), TensorCopy):
                continue
            parts = [part for part in (name, name + SUMMED) if part in eager and part in compiled]
            if not any(difference(eager[part], compiled[part], ()).aspect == "value" for part in parts):
                continue
            self.is_whole &= isinstance(value, torch.Tensor) and copy.step == 1
            if isinstance(value, torch.Tensor) and tuple(value.shape) == copy.shape:
                flat = value.detach().reshape(-1).clone()
                flat[:: copy.step] = copy.values
                first = tuple(slice(None) if stride else slice(1) for stride in value.stride())
                value.data[first] = flat.view(value.shape)[first]
