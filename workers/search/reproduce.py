"""Looks for the reported failure, and runs the trials that the gate needs to decide on it."""

from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

from workers.schema.reasons import Reason
from workers.schema.triage import Cell, Job, Override
from workers.script.editing import line_of, without_patches
from workers.script.variants import ScriptVariant
from workers.search import boundaries
from workers.search.confirm import batches, deterministic_rate, measure_rate, prove, settled, start_proving
from workers.search.executor import TrialResult
from workers.search.plan import Plan
from workers.search.trials import VariantTrials
from workers.verdict import gate, observations, reporter
from workers.verdict.failure import Failure
from workers.verdict.judge import Judge
from workers.verdict.layers import BELOW_INDUCTOR
from workers.verdict.tie import fits, reported_failures
from workers.verdict.witness import (
    DETERMINISTIC_RUNS,
    FRESH_SEED,
    CandidateFailure,
    FailureRate,
    NoVerdict,
    SearchScope,
    Verdict,
    are_deterministic,
    is_fresh,
)

# No more seeds are tried once their trials have taken this long in all.
HUNT_SECONDS, HUNT_SECONDS_IF_INTERMITTENT = 60, 900
RUNS_FOR_BLAME = 4


def judge_for(job: Job, variant: ScriptVariant) -> Judge:
    """Return a judge that takes any failure for the bug, unless the report contradicts it."""

    def is_the_bug(failure: Failure) -> bool:
        return any(map(partial(fits, failure, variant=variant), reported_failures(job)))

    kind = job.failure.kind if job.failure else None
    return Judge(kind, is_the_bug, bool(variant.template and variant.template.of_setup))


def scope_of(plan: Plan, cells: list[Cell]) -> SearchScope:
    own, near = (
        [plan.start(version) for version in versions] for versions in (plan.reported_versions, plan.near)
    )
    return SearchScope(cells, own, near)


@dataclass
class Reproduction:
    """The search for the reported failure in one variant of the script."""

    job: Job
    plan: Plan
    trials: VariantTrials
    scope: SearchScope = field(init=False)
    candidate: CandidateFailure | None = None

    def __post_init__(self) -> None:
        self.scope = scope_of(self.plan, [])

    def run(self) -> Verdict:
        self._look()
        if self.candidate:
            self._repeat(self.candidate)
        return self.verdict()

    def verdict(self) -> Verdict:
        cells = [*self.scope.cells, *([self.candidate.baseline] if self.candidate else [])]
        return gate.decide(self.job, self.trials.evidence(cells), self.scope, self.candidate)

    def _look(self) -> None:
        """Try the likeliest releases in turn until one fails. If none does, try for `not-reproduced`."""
        job, plan, trials = self.job, self.plan, self.trials
        cells = [plan.start(version) for version in plan.starts]
        # The newest release is always tried, so start it at once.
        for cell in cells:
            if cell is cells[0] or cell == plan.cell(plan.versions[-1], cells[0].python):
                trials.start(cell)
        for place, cell in enumerate(cells):
            # Once the likeliest have passed, the search may be long: keep the other cores busy.
            for coming in cells[place : place + trials.pool.executor.width] if place > 1 else []:
                trials.start(coming)
            self.scope.cells.append(cell)
            if self._is_blamed(cell) or self._finds_it(cell, seed=0):
                return
            if observations.obstacle_in(cell, job, trials.evidence([cell])):
                return
            # Try other seeds before other releases, where a lucky failure would look like a regression.
            if job.intermittent and place == 0 and self._hunt(cell):
                return
        if trials.variant.is_the_original:
            self._try_to_prove_a_pass()

    def _finds_it(self, cell: Cell, seed: int) -> bool:
        """Tell whether this trial shows a failure with a tie to the report, and keep it as the candidate."""
        seen = self.trials.observe(cell, seed=seed)
        for failure in filter(self.trials.judge.is_the_bug, self.trials.judge.failures(seen)):
            candidate = CandidateFailure(cell, seed, failure, seen, baseline=cell)
            if gate.tie_for(self.job, self.trials.evidence(self.scope.cells), self.scope, candidate):
                self.candidate = candidate
                return True
        return False

    def _is_blamed(self, cell: Cell) -> bool:
        """Repeat a trial that looks like the reporter's mistake, and tell whether the gate agrees."""
        seen = self.trials.observe(cell)
        bug = self.trials.judge.bug_in(seen)
        if not (reporter.own_mistake(seen, self.job.failure, bug) or reporter.broken_contract(seen, bug)):
            return False
        seeds = self.trials.rate.seeds_to_try(RUNS_FOR_BLAME)
        self.trials.observe_all(cell, None, seeds)
        return not isinstance(self.verdict(), NoVerdict)

    def _hunt(self, cell: Cell) -> bool:
        """Try other seeds in this cell, and tell whether one of them shows the failure."""
        trials, is_intermittent = self.trials, self.job.intermittent
        seen = trials.observe(cell)
        eager = seen.compiled if seen.test else seen.eager
        if not eager or not (eager.calls or eager.ended == "finished"):
            return False
        compiled = seen.compiled
        if compiled and compiled.error and compiled.error.stage in ("dynamo", "backend"):
            return False  # it fails to compile in another way, which no seed changes
        seeds = range(reporter.SEEDS_IF_INTERMITTENT) if is_intermittent else self._seeds_for_a_pass(cell)
        # A changed script's passes prove nothing, and several may be tried, so each gets the shorter time.
        is_long = is_intermittent and trials.variant.is_the_original
        seconds = HUNT_SECONDS_IF_INTERMITTENT if is_long else HUNT_SECONDS
        runs = batches(trials, cell, seeds, max(2, trials.pool.executor.width), seconds)
        return any(self._finds_it(cell, seed) for batch in runs for seed in batch)

    def _seeds_for_a_pass(self, cell: Cell) -> list[int]:
        """Run a few seeds in the cell, and return all that must pass: fewer if those were deterministic."""
        trials, kind = self.trials, self.trials.judge.looking_for
        seeds = trials.rate.seeds_to_try(reporter.SEEDS)
        few = seeds[:DETERMINISTIC_RUNS]
        if are_deterministic([trials.observe(cell)], kind) and are_deterministic(
            trials.observe_all(cell, None, few), kind
        ):
            seeds = few
        # The plain run repeats the script in a new process, but it sees only how the script ends.
        has_a_plain_repeat = kind in ("error", "crash") and cell in self.scope.own[:1]
        return seeds if has_a_plain_repeat else [seeds[0], FRESH_SEED, *seeds[1 : reporter.SEEDS - 1]]

    def _try_to_prove_a_pass(self) -> None:
        """Run the repeats and the plain run that the gate needs in order to say `not-reproduced`."""
        trials = self.trials
        for cell in self.scope.own or self.scope.cells[:1]:
            is_clear = not reporter.doubt_about(trials.observe(cell), trials.judge)
            if is_clear and self.scope.own == [cell] and not self.job.intermittent:
                self._start_as_posted(cell)  # now, so that it runs beside the other seeds
            if (is_clear or self.job.intermittent) and self._hunt(cell):
                return
            if not is_clear:
                return
        for cell in self.scope.own[:1]:
            ending = self._start_as_posted(cell).result().observation.reproducer
            if ending and ending.exit_status == 1:
                self._hunt_in_new_processes(cell)

    def _hunt_in_new_processes(self, cell: Cell) -> None:
        """Look for a failure that the plain run had, and that no fork has shown."""
        for seed in filter(is_fresh, range(reporter.SEEDS)):
            if self._finds_it(cell, seed):
                return

    def _start_as_posted(self, cell: Cell) -> Future[TrialResult]:
        """Start the plain run of a script that passes, with another hash seed than the forks have."""
        self.trials.reproducer = self.trials.reproducers.as_posted()
        return self.trials.start_plain_run(cell, FRESH_SEED)

    def _own_patch(self, cell: Cell) -> Reason | None:
        """Return the script's patches to torch, if it passes without them."""
        variant = self.trials.variant
        if variant.test or variant.template:
            return None
        script, patches = without_patches(variant.script)
        if not patches:
            return None
        outcome = self.trials.edited(script).outcome(cell, Override(edit="without its patches to torch"))
        return Reason("own-patch", "; ".join(patches)) if outcome == "good" else None

    def _own_path(self, cell: Cell, failure: Failure) -> Reason | None:
        """Return the line where eager and the compiler part, unless a simpler backend is wrong too."""
        trials, compiled = self.trials, self.trials.observe(cell).compiled
        is_located_anyway = failure.on_the_wrapper or (compiled and "custom" in compiled.backends)
        if failure.kind != "wrong-result" or trials.variant.test or is_located_anyway:
            return None

        def line_apart(override: Override | None) -> int | None:
            experiment = replace(trials.experiment(cell, override, trials.rate.seeds[0]), compares_paths=True)
            return trials.pool.executor.observe(experiment, lambda activity: None).observation.line_apart

        line = line_apart(None)
        if not line or any(
            trials.outcome(cell, rung) == "bad" and not line_apart(rung) for rung in BELOW_INDUCTOR
        ):
            return None
        return Reason("own-path", line_of(trials.variant.script, line))

    def _repeat(self, candidate: CandidateFailure) -> None:
        """Measure how often the candidate fails, and run its reproducer."""
        trials, failure = self.trials, candidate.failure
        if not trials.judge.of_setup:
            trials.judge = Judge.of(failure)
        trials.reproducer = None  # it may be left from the attempt to prove a pass
        trials.rate = replace(trials.rate, seeds=(candidate.seed,))
        suspects, _ = boundaries.suspects(self.plan, failure, trials)
        baseline = self._with_widest_python(candidate.cell, suspects)
        self.candidate = replace(candidate, baseline=baseline)
        trials.failed_in_dynamo = baseline if failure.error and failure.error.stage == "dynamo" else None
        reproducer = None if self.job.intermittent else start_proving(trials, baseline, failure)

        own_code = self._own_patch(baseline) or self._own_path(baseline, failure)
        newest = self.plan.cell(self.plan.versions[-1], baseline.python)
        if own_code and settled(trials, newest) != "good":  # a release that passes shows the code innocent
            self.candidate = replace(self.candidate, own_code=own_code)
            return

        def prove_at(rate: FailureRate) -> bool:
            trials.rate = rate
            if reproducer and suspects and rate.is_steady:
                plan = self.plan.varying(suspects[0], baseline)
                boundaries.HeadStart(plan, baseline, replace(trials, reproducer=reproducer)).run()
            prove(trials, baseline, failure)
            return gate.is_proved_bad(trials.evidence([baseline]), baseline)

        rate = None if self.job.intermittent else deterministic_rate(trials, baseline)
        if not (rate and prove_at(rate)):
            prove_at(measure_rate(trials, baseline, candidate.seed))

    def _with_widest_python(self, cell: Cell, packages: list[str]) -> Cell:
        """Return the cell with the Python that runs the most releases, if the failure shows there too."""
        plans = [self.plan.varying(package, cell) for package in packages]
        python = max(
            self.plan.pythons_for(cell.packages[self.plan.package]),
            key=lambda python: sorted(plan.reach(python) for plan in plans),
        )
        wider = cell.model_copy(update={"python": python})
        return wider if self.trials.outcome(wider) == "bad" else cell
