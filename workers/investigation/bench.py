"""All that an investigation asks of the machine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from workers.environments.index import Release
from workers.messages import Cell, Override
from workers.observation import Observation


@dataclass(frozen=True)
class Experiment:
    script: str
    variables: dict[str, str]
    cell: Cell
    override: Override | None = None


class Bench(Protocol):
    def releases(self, package: str) -> list[Release]: ...

    def pythons(self) -> list[str]: ...

    def observe(self, experiment: Experiment, on_install: Callable[[], None]) -> tuple[Observation, float]:
        """What happened, and the seconds that it took without the install."""
