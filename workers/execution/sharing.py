"""Decides what a trial shares with the others of its job: built kernels, and runs that compile nothing."""

import json
import logging
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, ValidationError

from workers.search.executor import Experiment
from workers.search.job_cache import JobCache

log = logging.getLogger(__name__)

MOST_KERNELS, MOST_RUNS = 2000, 20
# These parts of a request take effect only in a compiled run.
ONLY_FOR_COMPILING = ("settings", "subsystem", "keep", "uncompiled")
KernelPath = Annotated[str, Field(max_length=300, pattern=r"^torchinductor_[^/]*/\w\w/c[\w.]*\.so$")]
RunName = Annotated[str, Field(max_length=100)]


class NewWork(BaseModel):
    """The second line of a trial's report."""

    kernels: dict[KernelPath, str] = Field(max_length=MOST_KERNELS)
    runs: dict[RunName, str] = Field(max_length=MOST_RUNS)


@dataclass(frozen=True)
class Sharing:
    cache: JobCache
    keys: dict[str, str]  # in the cache, for each field of `NewWork` that the trial shares

    @classmethod
    def of(cls, experiment: Experiment, request: dict[str, Any]) -> Self:
        # A plain run is the independent witness, and patched files may be another stranger's.
        must_stand_alone = experiment.is_reproducer or experiment.sources
        # Work that is skipped would be missing from the time, the trace or the coverage.
        is_watched = experiment.measure or experiment.trace or experiment.covers
        if experiment.cache is None or must_stand_alone or is_watched:
            return cls(JobCache(), {})
        cell = experiment.cell.model_dump_json()
        keys = {"kernels": cell}
        if not (experiment.fresh or experiment.swaps):
            uncompiled = {name: value for name, value in request.items() if name not in ONLY_FOR_COMPILING}
            keys["runs"] = json.dumps([cell, experiment.variables, uncompiled])
        return cls(experiment.cache, keys)

    def earlier_work(self) -> dict[str, dict[str, str]]:
        """Return the fields of the request that hand over what earlier trials have left."""
        return {kind: self.cache.get(key) for kind, key in self.keys.items()}

    def keep(self, line: bytes) -> None:
        if not (self.keys and line):
            return
        try:
            work = NewWork.model_validate_json(line)
        except ValidationError:
            log.warning("A trial's kernels and runs are not passed on, as its report of them is malformed")
            return
        for kind, key in self.keys.items():
            self.cache.add(key, getattr(work, kind))
