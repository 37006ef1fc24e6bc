"""Seeds a run, and detects whether another seed or mere chance could have changed what it did."""

from __future__ import annotations

import functools
import os
import random
import threading
from typing import Any, Callable

from repro_templates.harness.importing import when_imported
from repro_templates.harness.recording import before_calls


def seed_generators(seed: int) -> None:
    when_imported("torch", lambda torch: torch.manual_seed(seed))
    when_imported("numpy.random", lambda numpy_random: numpy_random.seed(seed))
    random.seed(seed)


class RandomnessWatcher:
    """A detector of randomness in an eager run. Numbers drawn from the script's own seed don't count."""

    def __init__(self) -> None:
        self.may_vary = False
        # For each generator that still has our seed, a test of whether the script has drawn from it.
        self.has_drawn: dict[str, Callable[[], bool]] = {}

    def install(self) -> None:
        """Start watching. Call this after `seed_generators`."""
        self._watch_generator(random, random.getstate, "seed", "setstate")
        when_imported("torch", self._watch_torch)
        when_imported("numpy.random", self._watch_numpy)
        # Generators without a seed take one from the system.
        before_calls(os, "urandom", self._note_chance)
        before_calls(random, "_urandom", self._note_chance)
        before_calls(random.Random, "seed", lambda generator, *seed: self._note_seed(*seed))
        # Threads race, and another process draws numbers that we don't see.
        before_calls(threading.Thread, "start", self._note_chance)
        os.register_at_fork(before=self._note_chance)

    def is_deterministic(self) -> bool:
        return not (self.may_vary or any(has_drawn() for has_drawn in self.has_drawn.values()))

    def _watch_torch(self, torch: Any) -> None:
        from torch.utils._mode_utils import no_dispatch

        def state() -> object:
            # The script's own modes must not see this.
            with torch._C.DisableTorchFunction(), no_dispatch():
                return torch.get_rng_state().tolist()

        self._watch_generator(torch, state, "manual_seed", "set_rng_state")
        before_calls(torch, "seed", self._note_chance)

    def _watch_numpy(self, numpy_random: Any) -> None:
        def state() -> object:
            _, keys, *position = numpy_random.get_state()
            return keys.tolist(), position

        self._watch_generator(numpy_random, state, "seed", "set_state")

    def _watch_generator(
        self, module: Any, state: Callable[[], object], seeding: str, restoring: str
    ) -> None:
        seeded = state()
        self.has_drawn[module.__name__] = lambda: state() != seeded
        before_calls(module, seeding, functools.partial(self._before_seeding, module.__name__))
        # Restoring an earlier state, as `fork_rng` does, would hide the draws since.
        before_calls(module, restoring, lambda *_: self._note_draws())

    def _before_seeding(self, generator: str, *seed: object) -> None:
        self._note_draws()
        self._note_seed(*seed)
        self.has_drawn.pop(generator, None)

    def _note_draws(self) -> None:
        self.may_vary = not self.is_deterministic()

    def _note_seed(self, seed: object = None, *_: object) -> None:
        self.may_vary |= seed is None

    def _note_chance(self, *_: object) -> None:
        self.may_vary = True
