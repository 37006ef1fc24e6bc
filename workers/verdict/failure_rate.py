"""How many passes it takes to believe that a failure is gone, given how often it shows."""

from dataclasses import dataclass

from workers.schema.kinds import KINDS

# The chance that a claim rests on luck. An intermittent failure gives luck many more openings in one job.
RISK, RISK_IF_INTERMITTENT = 0.001, 0.0002
MOST_PASSES = 100
# Runs of the baseline before a failure is taken to be steady. Each run of a hang costs the whole time limit.
STEADY_RUNS = KINDS["error"].baseline_runs
# An intermittent failure's rate is measured until it rests on so many runs, and so many failures.
FEWEST_RUNS, FEWEST_FAILURES, MOST_RUNS = 24, 12, 96
# Of trials, for one measurement or one claim.
SECONDS = 900
# Forks share their addresses, so one seed in so many gets a new process.
FRESH_SEED, FRESH_EVERY = 1, 8


def is_fresh(seed: int) -> bool:
    return seed % FRESH_EVERY == FRESH_SEED


@dataclass(frozen=True)
class FailureRate:
    bad: int
    runs: int  # those that gave an answer
    seeds: tuple[int, ...] = (0,)  # with which it has failed

    @property
    def is_steady(self) -> bool:
        return self.bad == self.runs

    @property
    def share(self) -> float:
        return self.bad / self.runs

    @property
    def passes_needed(self) -> int | None:
        """None if the failure is too rare to tell its absence from luck."""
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
