"""What the search hands to the gate: the trials of one variant of the script, and where it looked."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from workers.schema.observation import Observation
from workers.schema.triage import Cell, Diagnosis, History, Measurement, Override, Trial, Workaround
from workers.script.variants import ScriptVariant
from workers.verdict.failure import Failure
from workers.verdict.failure_rate import ASSUMED_RATE, FailureRate
from workers.verdict.judge import Judge


@dataclass(frozen=True)
class Evidence:
    variant: ScriptVariant
    judge: Judge
    trials: Sequence[Trial]
    rate: FailureRate = ASSUMED_RATE
    reproducer: str | None = None
    plain_runs: Sequence[Trial] = ()  # of that very text

    def trials_in(self, cell: Cell, override: Override | None = None) -> list[Trial]:
        """Return the trials of one experiment, the first that was asked for first."""
        return [trial for trial in self.trials if trial.override == override and trial.cell == cell]

    def first_in(self, cell: Cell) -> Observation:
        return next((trial.observation for trial in self.trials_in(cell)), Observation())

    def plain_run_in(self, cell: Cell) -> Trial | None:
        return next((run for run in self.plain_runs if run.cell == cell), None)


@dataclass(frozen=True)
class SearchScope:
    """The cells in which the failure was looked for, and how near each is to the reporter's."""

    cells: list[Cell]  # the likeliest first
    own: list[Cell] = field(default_factory=list)  # exactly the reporter's releases
    near: list[Cell] = field(default_factory=list)  # theirs, a nightly's neighbours, or those of the date
    unreached_line: str | None = None  # the traceback's line, if the script has it and doesn't run it


@dataclass(frozen=True)
class CandidateFailure:
    """A failure that the search takes for the reported one."""

    cell: Cell
    seed: int
    failure: Failure
    observation: Observation
    baseline: Cell  # the same releases, perhaps on a Python that runs more of the matrix
    measurement: Measurement | None = None  # for a cost


@dataclass(frozen=True)
class Fix:
    """A workaround that the search proposes. Without `tried_as`, it is advice that wasn't tried."""

    workaround: Workaround
    tried_as: Override | None = None


@dataclass(frozen=True)
class Proposal:
    """What the search would say of a reproduced failure. The gate drops each part that has no witness."""

    histories: Sequence[History] = ()  # the package to blame first
    fixes: Sequence[Fix] = ()
    known: Diagnosis | None = None
    is_located: bool = False  # whether the layer was looked for
