"""The one rule of confirmation: every claim that something passes, or fails, is settled here."""

from collections.abc import Iterator, Sequence
from itertools import islice

from workers.schema.kinds import KINDS
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Outcome, Override
from workers.search.trials import VariantTrials
from workers.verdict import failure_rate
from workers.verdict.failure_rate import FailureRate


def settle(
    trials: VariantTrials, cell: Cell, override: Override | None = None
) -> tuple[Outcome, Reason | None]:
    """`bad` if any run shows the bug; `good` takes as many passes, with other seeds, as its rate needs."""
    first = trials.judge.outcome(trials.observe(cell, override))
    needed = trials.rate.passes_needed
    if first[0] != "good":
        return first
    if needed is None:
        return "other", Reason("too-rare")
    # A seed with which the script gives no answer is made up for by another.
    seeds, passes, doubt = iter(trials.rate.seeds_to_try(2 * needed)[1:]), 1, first
    while batch := list(islice(seeds, min(needed - passes, 2 * trials.pool.executor.width))):
        outcomes = [trials.judge.outcome(seen) for seen in trials.observe_all(cell, override, batch)]
        if bad := next((outcome for outcome in outcomes if outcome[0] == "bad"), None):
            return bad
        passes += sum(outcome == "good" for outcome, _ in outcomes)
        doubt = next((outcome for outcome in outcomes if outcome[0] == "other"), doubt)
    return first if passes >= needed else doubt


def settled(trials: VariantTrials, cell: Cell, override: Override | None = None) -> Outcome:
    return settle(trials, cell, override)[0]


def are_confirmed(trials: VariantTrials, *cells: Cell) -> bool:
    """Whether each cell's first outcome is also its settled one, and holds in a fresh process."""
    for cell in cells:
        trials.start(cell, seed=failure_rate.FRESH_SEED)
    results = [
        (trials.outcome(cell), settled(trials, cell), trials.outcome(cell, seed=failure_rate.FRESH_SEED))
        for cell in cells
    ]
    if trials.rate.is_steady:
        return all(first == outcome and fresh in (outcome, "other") for first, outcome, fresh in results)
    return all(outcome == "bad" or fresh != "bad" for _, outcome, fresh in results)


def has_stopped_working(trials: VariantTrials, cell: Cell, override: Override) -> bool:
    """For a workaround. Another failure must come twice, once in a fresh process; a limit of ours is none."""

    def fails(seed: int | None) -> bool:
        seen = trials.observe(cell, override, seed)
        raised = any(run and run.ended == "raised" for run in (seen.eager, seen.compiled))
        return raised or bool(seen.missing_setting or trials.judge.failures(seen))

    outcome = settled(trials, cell, override)
    return outcome == "bad" or (outcome == "other" and fails(None) and fails(failure_rate.FRESH_SEED))


def measure_rate(
    trials: VariantTrials, cell: Cell, failing_seed: int, *, in_doubt: bool = False
) -> FailureRate:
    """Runs a cell that has shown the bug with more seeds. `in_doubt`: some trial's repeats have disagreed."""
    fewest = KINDS[trials.judge.looking_for or "error"].baseline_runs
    outcomes = {failing_seed: trials.outcome(cell, seed=failing_seed)}
    for seeds in batches(trials, cell, range(failure_rate.MOST_RUNS), fewest, failure_rate.SECONDS):
        outcomes |= {seed: trials.outcome(cell, seed=seed) for seed in seeds}
        rate = rate_of(outcomes)
        is_measured = len(outcomes) >= failure_rate.FEWEST_RUNS and rate.bad >= failure_rate.FEWEST_FAILURES
        if is_measured or (rate.is_steady and rate.runs >= fewest and not in_doubt):
            break
    return rate_of(outcomes)


def rate_of(outcomes: dict[int, Outcome]) -> FailureRate:
    """By seed."""
    failing = tuple(seed for seed, outcome in outcomes.items() if outcome == "bad")
    return FailureRate(len(failing), sum(outcome != "other" for outcome in outcomes.values()), failing)


def batches(
    trials: VariantTrials, cell: Cell, seeds: Sequence[int], size: int, seconds: float
) -> Iterator[Sequence[int]]:
    """Runs the seeds side by side, `size` at a time, until the trials have taken so many seconds."""
    for start in range(0, len(seeds), size):
        batch = seeds[start : start + size]
        seconds -= sum(
            future.result().seconds for future in [trials.start(cell, seed=seed) for seed in batch]
        )
        yield batch
        if seconds <= 0:
            return
