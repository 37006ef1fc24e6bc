"""The witnesses that claims rest on. Each refuses to be built from too little."""

from dataclasses import dataclass

from workers.schema.observation import BrokenContract, Error
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Outcome, Override, Trial
from workers.verdict.evidence import CandidateFailure, Evidence
from workers.verdict.judge import FALLS_BACK
from workers.verdict.tie import Tie

FEWEST_REPEATS = 2


@dataclass(frozen=True)
class Repeated:
    """Trials of one experiment that agree."""

    trials: list[Trial]

    def __post_init__(self) -> None:
        if len(self.trials) < FEWEST_REPEATS or len({trial.outcome for trial in self.trials}) > 1:
            raise ValueError("a witness takes two trials that agree")


@dataclass(frozen=True)
class PlainRun:
    """A run of the reproducer, in a new process with no harness, that ended as the harness's trials did."""

    reproducer: str
    trial: Trial


@dataclass(frozen=True)
class Reproduced:
    candidate: CandidateFailure
    tie: Tie
    bad: Repeated
    plain: PlainRun


@dataclass(frozen=True)
class UserError:
    """The script as posted fails without the compiler, or its own custom op breaks its contract."""

    cause: Error | BrokenContract
    runs: Repeated
    candidate: CandidateFailure | None = None  # the failure that a broken contract leads to


@dataclass(frozen=True)
class Passed:
    runs: list[Repeated]  # for each release that the reporter may have


@dataclass(frozen=True)
class NoVerdict:
    why: Reason | None
    cell: Cell
    account: str | None = None  # of what was seen instead


Verdict = Reproduced | UserError | Passed | NoVerdict


def repeated(trials: list[Trial], outcome: Outcome, fewest: int = FEWEST_REPEATS) -> Repeated | None:
    agreeing = [trial for trial in trials if trial.outcome == outcome]
    return Repeated(agreeing) if len(agreeing) >= max(fewest, FEWEST_REPEATS) else None


def plain_run(evidence: Evidence, cell: Cell, outcome: Outcome) -> PlainRun | None:
    trial = evidence.plain_run_in(cell)
    if evidence.reproducer and trial and trial.outcome == outcome:
        return PlainRun(evidence.reproducer, trial)
    return None


def settled_outcome(evidence: Evidence, cell: Cell, override: Override | None = None) -> Outcome:
    """Return `bad` if any trial shows the bug, and `good` for as many passes as the bug's rate asks for."""
    trials = evidence.trials_in(cell, override)
    outcomes = [trial.outcome for trial in trials]
    if evidence.judge.is_noisy:  # noise only adds to a cost, so most trials decide
        majorities: list[Outcome] = [each for each in outcomes if 2 * outcomes.count(each) > len(outcomes)]
        return majorities[0] if majorities else "other"
    if "bad" in outcomes:
        return "bad"
    needed = evidence.rate.passes_needed
    return "good" if needed and repeated(trials, "good", needed) else "other"


def is_a_cure(evidence: Evidence, cell: Cell, override: Override) -> bool:
    """Tell whether a change may be offered as a workaround: it passes, and something is still compiled."""
    falls_back = any(trial.why == FALLS_BACK for trial in evidence.trials_in(cell, override))
    return settled_outcome(evidence, cell, override) == "good" and not falls_back


def is_proved_good(evidence: Evidence, cell: Cell) -> bool:
    """Tell whether a release may be named as good: its trials pass, and so does the reproducer."""
    return settled_outcome(evidence, cell) == "good" and plain_run(evidence, cell, "good") is not None


def is_still_bad(evidence: Evidence, cell: Cell) -> bool:
    """Tell whether a release may be named as bad. Its reproducer may miss a reworded error, but not pass."""
    return settled_outcome(evidence, cell) == "bad" and plain_run(evidence, cell, "good") is None
