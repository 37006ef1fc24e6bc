"""Investigates a complaint of cost. Trials run alone and in turns, and one that is noisy proves nothing."""

from dataclasses import dataclass, replace

from workers.schema.kinds import CostKind
from workers.schema.observation import Observation
from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Findings, History, Job, Measurement, Outcome
from workers.search import workarounds
from workers.search.bisect import Boundary
from workers.search.boundaries import VersionSearch
from workers.search.plan import Plan
from workers.search.reproduce import in_doubt
from workers.search.trials import VariantTrials
from workers.verdict.costs import LONG_COMPILE_SECONDS, NO_MORE, CostJudge, amount_in
from workers.verdict.failure import Failure
from workers.verdict.failure_rate import ASSUMED_RATE

ROUNDS = 5
# Trials that take longer than this get fewer rounds: they are also the least noisy.
SLOW_TRIAL_SECONDS, ROUNDS_IF_SLOW = 30, 3
SEEDS = ASSUMED_RATE.seeds_to_try(3 * ROUNDS)


@dataclass(frozen=True)
class CostSearch(VersionSearch):
    def start(self, version: str) -> None:
        """Nothing is prepared while a trial is timed."""

    def test(self, version: str) -> Outcome:
        """Noise only adds to a cost, so one good trial counts, and a bad one must come twice."""
        outcomes: list[Outcome] = []
        for seed in SEEDS[:ROUNDS_IF_SLOW]:
            outcomes.append(self.trials.outcome(self.cell(version), seed=seed))
            if "good" in outcomes or outcomes.count("bad") == 2:
                return outcomes[-1]
        return "other"

    def in_turns(self, bad: str, good: str) -> list[tuple[Observation, Observation]]:
        """New trials of both, so that a change in the machine's load hits both alike."""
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
    trials.judge = against_eager = CostJudge.of_kind(kind)
    cell = plan.start(plan.starts[0])
    first = trials.observe(cell)
    if why := against_eager.why_unmeasured(first):
        return in_doubt(cell, first, why, trials)
    if trials.form.lacks_gpu:
        return Findings(status="needs-gpu", why=Reason("cost-on-cpu"), baseline=cell)
    if trials.form.has_stand_ins:
        return Findings(status="inconclusive", why=Reason("cost-of-stand-ins"), baseline=cell)
    seen = [trials.observe(cell, seed=seed) for seed in SEEDS[: _rounds(trials, cell)]]
    if why := next(filter(None, map(against_eager.why_unmeasured, seen)), None):
        return Findings(status="inconclusive", why=why, baseline=cell)
    amounts = [amount_in(observation.compiled, kind) or 0 for observation in seen]
    if kind == "compile-time":
        measured, is_costly = _measurement(kind, seen), min(amounts) >= LONG_COMPILE_SECONDS
    else:
        measured = _measurement(kind, seen, seen, "eager")
        is_costly = all(against_eager.outcome(observation)[0] == "bad" for observation in seen)
    found = Findings(status="reproduced", kind=kind, baseline=cell, measurement=measured)
    search = CostSearch(plan.varying(plan.package, cell), cell, trials)
    # Whoever compares with eager alone isn't helped by a release that is merely less bad.
    if kind == "compile-time" or not is_costly or plan.package in job.environment.works_on:
        trials.judge = CostJudge.of_kind(kind, min(amounts))
        before = search.earlier()
        if before.good:
            bad, good = zip(*search.in_turns(before.bad, before.good), strict=True)
            measured = _measurement(kind, list(bad), list(good), before.good, before.bad)
            found = found.model_copy(update={"measurement": measured})
        if before.good or (is_costly and kind == "compile-time"):
            return _with_history(found, kind, search, before, job)
    if not is_costly:
        # Their machine isn't ours, so this clears nothing.
        trials.judge = replace(against_eager, is_a_yardstick=False)
        return Findings(
            status="inconclusive", why=Reason("cost-not-seen"), baseline=cell, measurement=measured
        )
    trials.judge = against_eager
    return _with_history(found, kind, search, search.earlier(), job)


def _with_history(
    found: Findings, kind: CostKind, search: CostSearch, before: Boundary, job: Job
) -> Findings:
    history: History = search.history(before, search.later())
    cell, trials = search.baseline, search.trials
    fixes = workarounds.in_place(cell, Failure(kind, ""), None, trials)
    ranked = workarounds.ranked([history], cell, fixes, job, trials.pool.executor)
    run = trials.observe(cell).compiled
    layer = "dynamo" if history.last_good and run and run.backends == ["eager"] else None
    return found.model_copy(update={**dict(history), "workarounds": ranked, "layer": layer})


def _rounds(trials: VariantTrials, cell: Cell) -> int:
    """By the second trial, as the first also waits for its warm process."""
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
