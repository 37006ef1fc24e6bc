"""The evidence that the gate reads, and the witnesses that it builds from that.

A witness is a typed record of the trials that prove one claim. How many trials that takes depends on how
often the failure shows: see `FailureRate`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from workers.schema.kinds import KINDS, Kind
from workers.schema.observation import BrokenContract, Error, Observation
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Diagnosis, History, Measurement, Outcome, Override, Trial, Workaround
from workers.script.variants import ScriptVariant
from workers.verdict.failure import Failure
from workers.verdict.judge import FALLS_BACK, Judge
from workers.verdict.tie import Tie

# The accepted chance that all passes were luck. A flaky bug's job makes many such bets, so each is stricter.
RISK, RISK_IF_INTERMITTENT = 0.001, 0.0002
FEWEST_REPEATS, MOST_PASSES = 2, 100
# Runs of the baseline before a failure is taken to be steady. Each run of a hang costs the whole time limit.
STEADY_RUNS = KINDS["error"].baseline_runs
# A script that draws no random numbers needs only so many runs that agree in every respect. The plain run
# is its repeat in a new process.
DETERMINISTIC_RUNS, DETERMINISTIC_PASSES = 3, 2
# These often come from corrupted memory or from races, so they never count as deterministic.
CHANCY_KINDS: tuple[Kind, ...] = ("crash", "hang")
# An intermittent failure is repeated until both minimums are met, or the maximum is.
FEWEST_RUNS, FEWEST_FAILURES, MOST_RUNS = 24, 12, 96
# The most trial time that may be spent on one failure rate or on one claim.
SECONDS = 900
# Forks share their memory addresses, which may hide a bug, so every eighth seed gets a new process.
FRESH_SEED, FRESH_EVERY = 1, 8


def is_fresh(seed: int) -> bool:
    """Tell whether the trial with this seed runs in a new process, not in a fork of a warm one."""
    return seed % FRESH_EVERY == FRESH_SEED


def are_deterministic(observations: Sequence[Observation], kind: Kind | None) -> bool:
    """Tell whether these repeats of one trial drew no random numbers, and all saw the same."""
    if kind in CHANCY_KINDS or not all(map(_leaves_nothing_to_chance, observations)):
        return False
    return all(_what_it_saw(each) == _what_it_saw(observations[0]) for each in observations[1:])


def _leaves_nothing_to_chance(seen: Observation) -> bool:
    if not (seen.eager and seen.eager.is_deterministic and seen.compiled):
        return False
    has_unsteady_values = seen.comparison is not None and seen.comparison.result == "shapes-only"
    # Autotuning picks its kernels by the clock.
    return not (has_unsteady_values or seen.compiled.autotunes or seen.compiled.ended == "crashed")


def _what_it_saw(seen: Observation) -> list[object]:
    runs = [run for run in (seen.eager, seen.compiled) if run]
    courses = [(run.ended, run.calls, run.graphs, run.error and run.error.user_line) for run in runs]
    return [*courses, seen.comparison, seen.side_effects]


@dataclass(frozen=True)
class FailureRate:
    """How often the failure showed in the baseline's trials."""

    bad: int
    runs: int  # not counting runs whose outcome was `other`
    seeds: tuple[int, ...] = (0,)  # the seeds with which it has failed
    is_deterministic: bool = False  # see `are_deterministic`

    @property
    def is_steady(self) -> bool:
        return self.bad == self.runs

    @property
    def share(self) -> float:
        return self.bad / self.runs

    @property
    def passes_needed(self) -> int | None:
        """Return how many passes prove that the failure is gone, or None if it is too rare for any proof."""
        if self.is_deterministic:
            return DETERMINISTIC_PASSES
        # Each pass lowers the estimate of the rate. The prior, Beta(1, 1/2), holds that most bugs are steady.
        luck, risk = 1.0, RISK if self.is_steady else RISK_IF_INTERMITTENT
        for passes in range(MOST_PASSES):
            luck *= (self.runs - self.bad + passes + 0.5) / (self.runs + passes + 1.5)
            if luck <= risk:
                return passes + 1
        return None

    def seeds_to_try(self, count: int) -> list[int]:
        """Return `count` seeds, beginning with those that have shown the failure.

        For a failure that shows in every run, leave out the seeds that would cost a new process.
        """
        seeds = dict.fromkeys([*self.seeds, *range(2 * count + 1)])
        wanted = [seed for seed in seeds if seed == self.seeds[0] or not (self.is_steady and is_fresh(seed))]
        return wanted[:count]


ASSUMED_RATE = FailureRate(STEADY_RUNS, STEADY_RUNS)


@dataclass(frozen=True)
class Evidence:
    """All trials of one variant of the script, as the search hands them to the gate."""

    variant: ScriptVariant
    judge: Judge
    trials: Sequence[Trial]
    rate: FailureRate = ASSUMED_RATE
    reproducer: str | None = None
    plain_runs: Sequence[Trial] = ()  # runs of `reproducer`

    def trials_in(self, cell: Cell, override: Override | None = None) -> list[Trial]:
        """Return the trials with this cell and override, in the order in which they were asked for."""
        return [trial for trial in self.trials if trial.override == override and trial.cell == cell]

    def first_in(self, cell: Cell) -> Observation:
        return next((trial.observation for trial in self.trials_in(cell)), Observation())

    def plain_run_in(self, cell: Cell) -> Trial | None:
        return next((run for run in self.plain_runs if run.cell == cell), None)


@dataclass(frozen=True)
class SearchScope:
    """The cells in which the failure was looked for, and which of them match the reporter's versions."""

    cells: list[Cell]  # the likeliest first
    own: list[Cell] = field(default_factory=list)  # exactly the reporter's releases
    near: list[Cell] = field(default_factory=list)  # also those beside their nightly, or of the date


@dataclass(frozen=True)
class CandidateFailure:
    """A failure that the search believes to be the reported one. The gate has yet to accept it."""

    cell: Cell
    seed: int
    failure: Failure
    observation: Observation
    baseline: Cell  # the same releases, perhaps on a Python that runs more of the matrix
    measurement: Measurement | None = None  # only for a complaint about time or memory
    # Code of the script that may be the cause, and that no control has cleared.
    own_code: Reason | None = None


@dataclass(frozen=True)
class Fix:
    """A workaround that the search proposes. `tried_as` is its trials' override, or None if untested."""

    workaround: Workaround
    tried_as: Override | None = None


@dataclass(frozen=True)
class Proposal:
    """What the search wants to claim about a reproduced failure. The gate drops what isn't proved."""

    histories: Sequence[History] = ()  # the package to blame first
    fixes: Sequence[Fix] = ()
    known: Diagnosis | None = None
    is_located: bool = False  # whether the layer was looked for


@dataclass(frozen=True)
class Repeated:
    """At least two trials with the same cell, override and outcome."""

    trials: list[Trial]

    def __post_init__(self) -> None:
        if len(self.trials) < FEWEST_REPEATS or len({trial.outcome for trial in self.trials}) > 1:
            raise ValueError("a witness takes two trials that agree")


@dataclass(frozen=True)
class PlainRun:
    """A run of the reproducer, in a new process with no harness, that agrees with the harness's trials."""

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
    """The unchanged script fails without the compiler, or its custom op breaks its own schema."""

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
    account: str | None = None  # a traceback or other text that shows what was seen instead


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
    """Return the outcome of all repeats: `bad` if any shows the bug, and `good` if enough have passed."""
    trials = evidence.trials_in(cell, override)
    outcomes = [trial.outcome for trial in trials]
    if evidence.judge.is_noisy:  # one timing may be wrong, so the majority decides
        majorities: list[Outcome] = [each for each in outcomes if 2 * outcomes.count(each) > len(outcomes)]
        return majorities[0] if majorities else "other"
    if "bad" in outcomes:
        return "bad"
    needed = evidence.rate.passes_needed
    return "good" if needed and repeated(trials, "good", needed) else "other"


def falls_back(evidence: Evidence, cell: Cell, override: Override | None) -> bool:
    """Tell whether, under this change, Dynamo gives up at a graph break and compiles nothing."""
    return any(trial.why == FALLS_BACK for trial in evidence.trials_in(cell, override))


def is_proved_good(evidence: Evidence, cell: Cell) -> bool:
    """Tell whether a release may be named as good: its trials pass, and so does the reproducer."""
    return settled_outcome(evidence, cell) == "good" and plain_run(evidence, cell, "good") is not None


def is_still_bad(evidence: Evidence, cell: Cell) -> bool:
    """Tell whether a release may be named as bad: a trial shows the bug, and the reproducer doesn't pass.

    The reproducer need not fail there, as it may not recognise an error that the release has reworded.
    """
    return settled_outcome(evidence, cell) == "bad" and plain_run(evidence, cell, "good") is None
