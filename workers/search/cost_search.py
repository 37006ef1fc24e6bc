"""Investigates a complaint about run time, compile time or memory. Its trials run one at a time."""

import math
from dataclasses import dataclass, replace

from workers.schema.kinds import CostKind
from workers.schema.observation import Observation
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Findings, Job, Measurement, Outcome
from workers.search import workarounds
from workers.search.boundaries import VersionSearch
from workers.search.plan import Plan
from workers.search.reproduce import scope_of
from workers.search.trials import VariantTrials
from workers.verdict import gate, observations
from workers.verdict.bisect import Boundary
from workers.verdict.costs import CLEARLY_MORE, LONG_COMPILE_SECONDS, NO_MORE, CostJudge, amount_in
from workers.verdict.failure import Failure
from workers.verdict.witness import ASSUMED_RATE, CandidateFailure, NoVerdict, Proposal

ROUNDS = 5
# Trials that take longer than this get fewer rounds: they are also the least noisy.
SLOW_TRIAL_SECONDS, ROUNDS_IF_SLOW = 30, 3
SEEDS = ASSUMED_RATE.seeds_to_try(3 * ROUNDS)


@dataclass(frozen=True)
class CostSearch(VersionSearch):
    """Searches releases by their measured cost."""

    def start(self, version: str) -> None:
        """Start nothing early, as it would disturb the trial that is being timed."""

    def test(self, version: str) -> Outcome:
        """Return a release's outcome. Noise only adds time, so one good trial counts, but `bad` takes two."""
        outcomes: list[Outcome] = []
        for seed in SEEDS[:ROUNDS_IF_SLOW]:
            outcomes.append(self.trials.outcome(self.cell(version), seed=seed))
            if "good" in outcomes or outcomes.count("bad") == 2:
                return outcomes[-1]
        return "other"

    def in_turns(self, bad: str, good: str) -> list[tuple[Observation, Observation]]:
        """Time both releases alternately, so that a change in the machine's load hits both alike."""
        seeds = SEEDS[ROUNDS:][: _rounds(self.trials, self.baseline)]
        cells = self.cell(bad), self.cell(good)
        return [
            (self.trials.observe(cells[0], seed=seed), self.trials.observe(cells[1], seed=seed))
            for seed in seeds
        ]

    def _is_confirmed(self, boundary: Boundary) -> bool:
        judge = self.trials.judge
        assert isinstance(judge, CostJudge) and boundary.good
        pairs = self.in_turns(boundary.bad, boundary.good)
        if any(judge.why_unmeasured(seen) for pair in pairs for seen in pair):
            return False
        amounts = [[amount_in(seen.compiled, judge.looking_for) or 0 for seen in pair] for pair in pairs]
        passes = sum(judge.outcome(good)[0] == "good" for _, good in pairs)
        return 2 * passes > len(pairs) and all(judge.exceeds(bad, good, NO_MORE) for bad, good in amounts)

    def _is_its_doing(self, bad: str, good: str) -> bool:
        return self.cell(good).with_release(self.plan.package, bad) == self.cell(bad)


def examine_cost(kind: CostKind, job: Job, plan: Plan, trials: VariantTrials) -> Findings:
    """Measure the cost against eager and against other releases, and return the gate's findings."""
    trials.judge = against_eager = CostJudge.of_kind(kind)
    cell = plan.start(plan.starts[0])
    first = trials.observe(cell)

    def without_a_verdict(why: Reason, measured: Measurement | None = None) -> Findings:
        evidence = trials.evidence()
        seen = observations.observed(why, cell, first, evidence)
        verdict = seen if against_eager.why_unmeasured(first) else NoVerdict(why, cell)
        return gate.findings_of(verdict, evidence).model_copy(update={"measurement": measured})

    if why := against_eager.why_unmeasured(first):
        return without_a_verdict(why)
    if trials.variant.lacks_gpu or trials.variant.has_stand_ins:
        return without_a_verdict(Reason("cost-on-cpu" if trials.variant.lacks_gpu else "cost-of-stand-ins"))
    seen = [trials.observe(cell, seed=seed) for seed in SEEDS[: _rounds(trials, cell)]]
    if why := next(filter(None, map(against_eager.why_unmeasured, seen)), None):
        return without_a_verdict(why)
    amounts = [amount_in(observation.compiled, kind) or 0 for observation in seen]
    if kind == "compile-time":
        measured, is_costly = _measurement(kind, seen), min(amounts) >= LONG_COMPILE_SECONDS
    else:
        measured = _measurement(kind, seen, seen, "eager")
        is_costly = all(against_eager.outcome(observation)[0] == "bad" for observation in seen)
    search = CostSearch(plan.varying(plan.package, cell), cell, trials)
    # Whoever compares with eager alone isn't helped by a release that is merely less bad.
    if kind == "compile-time" or not is_costly or plan.package in job.environment.works_on:
        trials.judge = CostJudge.of_kind(kind, min(amounts))
        before = search.earlier()
        if before.good:
            bad, good = zip(*search.in_turns(before.bad, before.good), strict=True)
            measured = _measurement(kind, list(bad), list(good), before.good, before.bad)
        if before.good or (is_costly and kind == "compile-time"):
            return _through_the_gate(measured, seen, search, before, job, plan)
    if not is_costly:
        # Their machine isn't ours, so this is no `not-reproduced`.
        trials.judge = replace(against_eager, is_a_yardstick=False)
        return without_a_verdict(Reason("cost-not-seen"), measured)
    trials.judge = against_eager
    return _through_the_gate(measured, seen, search, search.earlier(), job, plan)


def _through_the_gate(
    measured: Measurement, seen: list[Observation], search: CostSearch, before: Boundary, job: Job, plan: Plan
) -> Findings:
    cell, trials, failure = search.baseline, search.trials, Failure(measured.kind, "")
    history = search.history(before, search.later())
    fixes = workarounds.in_place(cell, failure, None, trials)
    assert seen[0].compiled
    trials.reproducer = trials.reproducers.for_cost(measured.kind, _limit(measured, seen), seen[0].compiled)
    for release in (search.origin, *history.good_releases):
        trials.start_plain_run(search.cell(release)).result()
    evidence, candidate = trials.evidence(), CandidateFailure(cell, 0, failure, seen[0], cell, measured)
    verdict = gate.decide(job, evidence, scope_of(plan, [cell]), candidate)
    tied_to = workarounds.tied_releases(job, cell, trials.pool.executor)
    return gate.findings_of(verdict, evidence, Proposal([history], fixes), tied_to)


def _limit(measured: Measurement, seen: list[Observation]) -> float:
    """Return a cost midway between the bad one and a good one. For `slow`, it is a multiple of eager's."""
    bad = min(measured.amounts)
    good = max(min(measured.other_amounts, default=bad / CLEARLY_MORE**2), bad / 10)
    eager = min(amount_in(each.eager, measured.kind) or 1 for each in seen) if measured.kind == "slow" else 1
    return math.sqrt(bad * good) / eager


def _rounds(trials: VariantTrials, cell: Cell) -> int:
    """Return how often to time a cell. Go by its second trial, as the first waits for a warm process."""
    is_slow = trials.start(cell, seed=SEEDS[1]).result().seconds > SLOW_TRIAL_SECONDS
    return ROUNDS_IF_SLOW if is_slow else ROUNDS


def _measurement(
    kind: CostKind,
    seen: list[Observation],
    others: list[Observation] | None = None,
    against: str | None = None,
    release: str | None = None,
) -> Measurement:
    runs = [observation.compiled for observation in seen]
    other_runs = [other.eager if against == "eager" else other.compiled for other in others or ()]
    counted = [runs[0], *([] if against == "eager" else other_runs[:1])]
    return Measurement(
        kind=kind,
        release=release,
        amounts=[amount_in(run, kind) or 0 for run in runs],
        against=against,
        other_amounts=[amount_in(run, kind) or 0 for run in other_runs],
        is_at_least=any(run and run.ended == "timed-out" for run in runs),
        counts=[run.counts for run in counted if run],
    )
