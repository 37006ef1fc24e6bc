"""Runs the repeats and the plain runs that the gate asks for before it admits a claim."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from workers.schema.kinds import KINDS
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Outcome, Override
from workers.search.trials import VariantTrials
from workers.verdict import gate, witness
from workers.verdict.failure import Failure
from workers.verdict.witness import ASSUMED_RATE, FailureRate, are_deterministic


def settle(
    trials: VariantTrials, cell: Cell, override: Override | None = None
) -> tuple[Outcome, Reason | None]:
    """Repeat a passing trial with other seeds, and return the outcome of all its runs, with a reason.

    It is `bad` if any run shows the bug, and `good` after as many passes as the failure's rate calls for.
    """
    first = trials.judge.outcome(trials.observe(cell, override))
    needed = trials.rate.passes_needed
    if first[0] != "good":
        return first
    if needed is None:
        return "other", Reason("too-rare")
    # A seed with which the script gives no answer is made up for by another.
    first_seed, *others = trials.rate.seeds_to_try(2 * needed)
    if trials.variant.sources:  # every trial takes a new process, so the seed that confirms it serves twice
        others = list(dict.fromkeys([first_seed, witness.FRESH_SEED, *others]))[1:]
    seeds, passes, doubt = iter(others), 1, first
    while batch := list(islice(seeds, min(needed - passes, 2 * trials.pool.executor.width))):
        outcomes = [trials.judge.outcome(seen) for seen in trials.observe_all(cell, override, batch)]
        if bad := next((outcome for outcome in outcomes if outcome[0] == "bad"), None):
            return bad
        passes += sum(outcome == "good" for outcome, _ in outcomes)
        doubt = next((outcome for outcome in outcomes if outcome[0] == "other"), doubt)
    return first if passes >= needed else doubt


def settled(trials: VariantTrials, cell: Cell, override: Override | None = None) -> Outcome:
    """Return the outcome that `settle` gives, without the reason."""
    return settle(trials, cell, override)[0]


def start_proving(trials: VariantTrials, cell: Cell, failure: Failure) -> str | None:
    """Start the reproducer that `prove` will ask for first if the failure is steady, and return its text."""
    text = next(iter(trials.reproducers.for_failure(failure, trials.observe(cell), trials.rate)), None)
    if text:
        replace(trials, reproducer=text).start_plain_run(cell)
    return text


def prove(trials: VariantTrials, cell: Cell, failure: Failure) -> None:
    """Run each candidate reproducer until one fails in this cell, and leave it in `trials.reproducer`."""
    for text in trials.reproducers.for_failure(failure, trials.observe(cell), trials.rate):
        trials.reproducer = text
        trials.start_plain_run(cell)
        if gate.is_proved_bad(trials.evidence([cell]), cell):
            return


def are_confirmed(trials: VariantTrials, *cells: Cell) -> bool:
    """Tell whether each cell's first outcome holds up in its repeats and in a new process."""
    if trials.variant.sources or not trials.reproducer:
        return all(_holds_in_a_fresh_trial(trials, cell) for cell in cells)
    for cell in cells:
        trials.start_plain_run(cell)
    outcomes = [(trials.outcome(cell), settled(trials, cell)) for cell in cells]
    if trials.rate.is_steady and any(first != outcome for first, outcome in outcomes):
        return False
    evidence = trials.evidence(cells)
    return all(
        outcome == "other" or gate.is_confirmed(evidence, cell)
        for cell, (_, outcome) in zip(cells, outcomes, strict=True)
    )


def _holds_in_a_fresh_trial(trials: VariantTrials, cell: Cell) -> bool:
    """Confirm a commit by a trial in a new process. A plain run can't lay its files over a wheel."""
    fresh = trials.outcome(cell, seed=witness.FRESH_SEED)
    return trials.outcome(cell) == settled(trials, cell) and fresh in (trials.outcome(cell), "other")


def has_stopped_working(trials: VariantTrials, cell: Cell, override: Override) -> bool:
    """Tell whether a workaround no longer works: the bug is back, or another failure shows twice."""

    def fails(seed: int | None) -> bool:
        seen = trials.observe(cell, override, seed)
        raised = any(run and run.ended == "raised" for run in (seen.eager, seen.compiled))
        return raised or bool(seen.missing_setting or trials.judge.failures(seen))

    outcome = settled(trials, cell, override)
    return outcome == "bad" or (outcome == "other" and fails(None) and fails(witness.FRESH_SEED))


def deterministic_rate(trials: VariantTrials, cell: Cell) -> FailureRate | None:
    """Return the failure's rate after only a few runs if nothing in it is random, and else None."""
    kind = trials.judge.looking_for
    if not are_deterministic([trials.observe(cell)], kind):
        return None
    seeds = trials.rate.seeds_to_try(witness.DETERMINISTIC_RUNS)
    if not are_deterministic(trials.observe_all(cell, None, seeds), kind):
        return None
    rate = rate_of({seed: trials.outcome(cell, seed=seed) for seed in seeds})
    return replace(rate, is_deterministic=True) if rate.bad == len(seeds) else None


def measure_rate(
    trials: VariantTrials, cell: Cell, failing_seed: int, *, in_doubt: bool = False
) -> FailureRate:
    """Run a failing cell with more seeds, and return how often it fails.

    With `in_doubt`, keep going even if the first runs all fail, as some other trial's repeats have disagreed.
    """
    fewest = KINDS[trials.judge.looking_for or "error"].baseline_runs
    outcomes = {failing_seed: trials.outcome(cell, seed=failing_seed)}
    # The plain run is the repeat in a new process, so a failure that looks steady is spared another.
    first = ASSUMED_RATE.seeds_to_try(fewest)
    all_seeds = list(dict.fromkeys([*first, *range(witness.MOST_RUNS)]))
    for seeds in batches(trials, cell, all_seeds, fewest, witness.SECONDS):
        outcomes |= {seed: trials.outcome(cell, seed=seed) for seed in seeds}
        rate = rate_of(outcomes)
        is_measured = len(outcomes) >= witness.FEWEST_RUNS and rate.bad >= witness.FEWEST_FAILURES
        if is_measured or (rate.is_steady and rate.runs >= fewest and not in_doubt):
            break
    return rate_of(outcomes)


def rate_of(outcomes: dict[int, Outcome]) -> FailureRate:
    """Return the failure rate of these outcomes, which are keyed by seed."""
    failing = tuple(seed for seed, outcome in outcomes.items() if outcome == "bad")
    return FailureRate(len(failing), sum(outcome != "other" for outcome in outcomes.values()), failing)


def batches(
    trials: VariantTrials, cell: Cell, seeds: Sequence[int], size: int, seconds: float
) -> Iterator[Sequence[int]]:
    """Run the seeds `size` at a time and yield each batch, until the trials have taken `seconds` in all."""
    for start in range(0, len(seeds), size):
        batch = seeds[start : start + size]
        seconds -= sum(
            future.result().seconds for future in [trials.start(cell, seed=seed) for seed in batch]
        )
        yield batch
        if seconds <= 0:
            return
