"""How many passes it takes to believe that a failure is gone, given how often it shows."""

from collections.abc import Sequence
from dataclasses import dataclass

from workers.schema.kinds import KINDS, Kind
from workers.schema.observation import Observation

# The chance that a claim rests on luck. An intermittent failure gives luck many more openings in one job.
RISK, RISK_IF_INTERMITTENT = 0.001, 0.0002
MOST_PASSES = 100
# Runs of the baseline before a failure is taken to be steady. Each run of a hang costs the whole time limit.
STEADY_RUNS = KINDS["error"].baseline_runs
# A script that draws no random numbers needs only so many runs that agree in every respect. The plain run
# is its repeat in a new process.
DETERMINISTIC_RUNS, DETERMINISTIC_PASSES = 3, 2
# These come of corrupted memory or of races so often that no run looks deterministic.
CHANCY_KINDS: tuple[Kind, ...] = ("crash", "hang")
# An intermittent failure's rate is measured until it rests on so many runs, and so many failures.
FEWEST_RUNS, FEWEST_FAILURES, MOST_RUNS = 24, 12, 96
# Of trials, for one measurement or one claim.
SECONDS = 900
# Forks share their addresses, so one seed in so many gets a new process.
FRESH_SEED, FRESH_EVERY = 1, 8


def is_fresh(seed: int) -> bool:
    return seed % FRESH_EVERY == FRESH_SEED


def are_deterministic(observations: Sequence[Observation], kind: Kind | None) -> bool:
    """Tell whether these trials of one experiment left nothing to chance, and all saw the same."""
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
    bad: int
    runs: int  # those that gave an answer
    seeds: tuple[int, ...] = (0,)  # with which it has failed
    is_deterministic: bool = False  # see `are_deterministic`

    @property
    def is_steady(self) -> bool:
        return self.bad == self.runs

    @property
    def share(self) -> float:
        return self.bad / self.runs

    @property
    def passes_needed(self) -> int | None:
        """None if the failure is too rare to tell its absence from luck."""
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
        """Those that have shown the failure come first. A steady one is spared the cost of a new process."""
        seeds = dict.fromkeys([*self.seeds, *range(2 * count + 1)])
        return [seed for seed in seeds if seed == self.seeds[0] or not (self.is_steady and is_fresh(seed))][
            :count
        ]


ASSUMED_RATE = FailureRate(STEADY_RUNS, STEADY_RUNS)
