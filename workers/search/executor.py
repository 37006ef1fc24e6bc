"""The interface between the search and the machine that runs its trials."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from workers.environments.releases import Release
from workers.schema.kinds import CostKind
from workers.schema.observation import Observation
from workers.schema.triage import Activity, Cell, Models, Override, ProjectTest, SurveyScope

MOST_BYTES = 128 << 20


class JobCache:
    """Holds what one job's trials share, such as built kernels. Only the sandbox ever reads it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, dict[str, str]] = {}
        self._room = MOST_BYTES

    def get(self, key: str) -> dict[str, str]:
        with self._lock:
            return dict(self._entries.get(key, {}))

    def add(self, key: str, texts: Mapping[str, str]) -> None:
        """Keep the texts whose names are new, as far as there is room."""
        with self._lock:
            entries = self._entries.setdefault(key, {})
            for name, text in texts.items():
                if name not in entries and len(name) + len(text) <= self._room:
                    entries[name] = text
                    self._room -= len(name) + len(text)


@dataclass(frozen=True)
class Swap:
    """A function or other definition that replaces one in a module, even if that is already imported."""

    module: str
    owner: str  # its class, if any
    name: str
    source: str  # empty to delete it
    lines: tuple[int, int] | None  # the first and last of the one that it replaces


@dataclass(frozen=True)
class Experiment:
    """Everything that the executor needs in order to run one trial."""

    script: str
    variables: dict[str, str]
    cell: Cell
    override: Override | None = None
    fresh: bool = False  # in a new process, never a fork of a warm one
    ends_in_dynamo: bool = False  # it will probably fail in Dynamo, so Inductor need not be warmed up
    models: Models | None = None
    backend: str | None = None  # in place of the script's, unless the override names one
    any_python: bool = False  # run even on a Python that this torch refuses to compile on
    seed: int = 0
    side_effects: bool = True  # whether more than values is compared: aliasing, state, prints
    sources: Mapping[str, str] = field(default_factory=dict)  # by path from site-packages; needs `fresh`
    swaps: Sequence[Swap] = ()
    covers: str | None = None  # the package whose lines are recorded
    compares_paths: bool = False  # it only looks for code that the compiler runs and eager doesn't
    seconds: float | None = None  # for each run, if less than the runner's limit
    trace: bool = False  # with TORCH_TRACE
    ranks: int = 0  # how many processes run the whole script, as under torchrun
    measure: CostKind | None = None  # it is timed, with the machine to itself
    is_reproducer: bool = False  # the script is run once, as `python repro.py`
    shares_imports: bool = True  # False if each run must import torch itself
    test: ProjectTest | None = None  # the script is then its file's text, or its reproducer
    survey: SurveyScope | None = None  # all the tests that `test` selects are run once, under plain pytest
    setup: Mapping[str, object] = field(default_factory=dict)  # of the test's project; the runner fills it in
    cache: JobCache | None = field(default=None, compare=False)  # through which the job's trials share work


@dataclass(frozen=True)
class TrialResult:
    observation: Observation
    seconds: float  # without the install
    fresh: bool = False


class TrialExecutor(Protocol):
    """Runs trials, and tells the search which releases and Pythons there are."""

    width: int  # how many trials it can run side by side
    keeps_traces: bool  # whether to record TORCH_TRACE for each verdict's baseline

    def releases(self, package: str) -> list[Release]: ...

    def nightlies(self) -> list[Release]: ...

    def pythons(self) -> list[str]: ...

    def source_of(self, package: str, version: str, file: str) -> str | None:
        """Return the text of a file such as torch/fx/graph.py, or None if the release isn't installed."""

    def has_weights_for(self, script: str) -> bool:
        """Tell whether the real weights of the script's models are allowed and available."""

    def matching_releases(self, cell: Cell, packages: Sequence[str]) -> dict[str, str]:
        """Return the releases of torchvision or torchaudio that go with the cell's torch, where known."""

    def find_wheel(self, name: str, version: str | None, date: datetime | None, python: str) -> str | None:
        """Return `name==version` for a package outside the allow-list: that version, or one of that date."""

    def interrupt(self) -> None:
        """End the trials that are running: nobody waits for them any more."""

    def observe(self, experiment: Experiment, on_work: Callable[[Activity], None]) -> TrialResult:
        """Run one trial, and tell `on_work` of each stage. Several threads may call this at once."""
