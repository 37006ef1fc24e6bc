"""Runs a job's trials side by side, each only once, and reports their progress."""

import itertools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from typing import Any, Self

from workers.schema.kinds import COSTS
from workers.schema.observation import Observation
from workers.schema.triage import Activity, Cell, Outcome, Override, Progress, Trial, form_of_reproducer
from workers.script.editing import with_arguments
from workers.script.variants import ScriptVariant
from workers.search.executor import Experiment, JobCache, TrialExecutor, TrialResult
from workers.verdict.judge import Judge, PlainJudge
from workers.verdict.reproducer import Reproducers, ReproducersOfTest
from workers.verdict.witness import ASSUMED_RATE, Evidence, FailureRate, is_fresh

log = logging.getLogger(__name__)

Key = tuple[str, Cell, Override | None]
# The limit of a plain run's first attempt is this, for its imports, plus twice the cell's longest trial.
# The runner gives a whole trial several such limits.
PLAIN_RUN_SECONDS = 15


@dataclass
class PooledTrial:
    key: Key
    seed: int
    result: Future[TrialResult] = field(default_factory=Future)
    wanted_by: "VariantTrials | None" = None
    earlier: Trial | None = None  # as an earlier attempt at the job judged it


class TrialPool:
    """Runs all trials of a job. On exit it drops those that haven't begun, and waits for the others."""

    def __init__(
        self, executor: TrialExecutor, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
    ) -> None:
        self.executor = executor
        self.on_progress = on_progress
        self.remaining: list[str] = []
        self.cache = JobCache()
        self.lock, self.telling = threading.Lock(), threading.Lock()
        # One more than the executor's width, so that an install goes on while trials run.
        self.threads = ThreadPoolExecutor(executor.width + 1)
        self.records: list[PooledTrial] = []
        for trial in known:
            key = trial.form, trial.cell, trial.override
            taken = {record.seed for record in self.records if record.key == key}
            # Repeats that name no seed count as successive ones.
            seed = next(seed for seed in itertools.count(trial.seed) if seed not in taken)
            self.records.append(PooledTrial(key, seed, earlier=trial))
            self.records[-1].result.set_result(TrialResult(trial.observation, trial.seconds, trial.fresh))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception: type[BaseException] | None, *details: object) -> None:
        if exception:
            self.abandon()
        self.threads.shutdown(cancel_futures=True)

    def abandon(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.executor.interrupt()

    def side_by_side(self, steps: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Run each step in a thread of its own, and return their results by name."""
        self.remaining = list(steps)
        with ThreadPoolExecutor(max(1, len(steps))) as threads:
            names = {threads.submit(step): name for name, step in steps.items()}
            try:
                for done in as_completed(names):
                    done.result()
                    self.remaining = [name for name in self.remaining if name != names[done]]
            except BaseException:
                self.abandon()  # or the other steps would go on to their ends
                raise
        return {name: future.result() for future, name in names.items()}

    def start(
        self, trials: "VariantTrials", cell: Cell, override: Override | None, seed: int
    ) -> Future[TrialResult]:
        """Start a trial unless the same one was started before, and return its future."""
        key = trials.variant.name, cell, override
        with self.lock:
            record = next(
                (record for record in self.records if record.seed == seed and record.key == key), None
            )
            if record is None:
                experiment = trials.experiment(cell, override, seed)
                record = PooledTrial(key, seed, self.threads.submit(self._run, trials, experiment))
                self.records.append(record)
            record.wanted_by = trials
            return record.result

    def judged(self) -> list[Trial]:
        """Return all trials, each with its outcome from the judge of whoever last asked for it."""
        trials = [
            record.wanted_by.trial(*record.key[1:], record.result.result(), record.seed)
            if record.wanted_by
            else record.earlier
            for record in self.records
            if not record.result.cancelled()
        ]
        return list(filter(None, trials))

    def _run(self, trials: "VariantTrials", experiment: Experiment) -> TrialResult:
        cell, override = experiment.cell, experiment.override
        what = f"{cell} with {override}" if override else str(cell)

        def on_work(activity: Activity) -> None:
            self.tell(f"{activity} {what}", is_building=activity != Activity.RUNNING)

        result = self.executor.observe(experiment, on_work)
        ending = result.observation.reproducer
        if experiment.seconds and ending and ending.exit_status is None:
            log.warning("The reproducer hung on %s, so it is run again with the full time limit.", cell)
            result = self.executor.observe(replace(experiment, seconds=None), on_work)
        self.tell(f"Ran {what}", trials.trial(cell, override, result, experiment.seed))
        return result

    def tell(self, step: str, trial: Trial | None = None, *, is_building: bool = False) -> None:
        with self.telling:
            self.on_progress(
                Progress(step=step, is_building=is_building, remaining=self.remaining, trial=trial)
            )


@dataclass
class VariantTrials:
    """Starts and judges the trials of one variant of the script."""

    pool: TrialPool
    variant: ScriptVariant
    variables: dict[str, str]
    judge: Judge  # it goes by the report at first, and by the failure once that is reproduced
    failed_in_dynamo: Cell | None = None
    rate: FailureRate = ASSUMED_RATE
    reproducer: str | None = None

    @property
    def reproducers(self) -> Reproducers:
        return (ReproducersOfTest if self.variant.test else Reproducers)(self.variant, self.variables)

    def start_plain_run(self, cell: Cell, seed: int | None = None) -> Future[TrialResult]:
        """Start a run of the reproducer in a new process, with no harness."""
        judge = PlainJudge(self.judge.looking_for, lambda failure: False, self.judge.of_setup)
        variant = replace(
            self.variant, script=self.reproducer or "", name=self._plain_name, is_reproducer=True
        )
        return replace(self, variant=variant, judge=judge).start(cell, seed=seed)

    def evidence(self, cells: Sequence[Cell] | None = None) -> Evidence:
        """Wait for the trials that were asked for, in these cells or in all, and return them for the gate."""
        trials: dict[str, list[Trial]] = {self.variant.name: [], self._plain_name: []}
        for record in list(self.pool.records):
            name, cell, override = record.key
            if record.wanted_by and name in trials and (cells is None or cell in cells):
                trials[name].append(
                    record.wanted_by.trial(cell, override, record.result.result(), record.seed)
                )
        own, plain = trials.values()
        return Evidence(self.variant, self.judge, own, self.rate, self.reproducer, plain)

    @property
    def _plain_name(self) -> str:
        return form_of_reproducer(self.reproducer or "")

    def edited(self, script: str) -> Self:
        """Return a copy that runs another script. Give its trials an override that names the edit."""
        return replace(self, variant=replace(self.variant, script=script))

    def start(
        self, cell: Cell, override: Override | None = None, seed: int | None = None
    ) -> Future[TrialResult]:
        """Start a trial, by default with the seed that first showed the failure."""
        return self.pool.start(self, cell, override, self.rate.seeds[0] if seed is None else seed)

    def has_run(self, cell: Cell) -> bool:
        key = self.variant.name, cell, None
        return any(record.key == key and record.result.done() for record in self.pool.records)

    def observe(self, cell: Cell, override: Override | None = None, seed: int | None = None) -> Observation:
        return self.start(cell, override, seed).result().observation

    def observe_all(self, cell: Cell, override: Override | None, seeds: Sequence[int]) -> list[Observation]:
        return [
            future.result().observation for future in [self.start(cell, override, seed) for seed in seeds]
        ]

    def outcome(self, cell: Cell, override: Override | None = None, seed: int | None = None) -> Outcome:
        """Return the outcome of one trial. A claim needs repeats: see `confirm.settled`."""
        return self.judge.outcome(self.observe(cell, override, seed))[0]

    def disagreeing(self) -> list[tuple[Cell, Override | None, int]]:
        """Return each cell and override that has both passed and failed, with a seed that failed."""
        seen: list[tuple[Key, int, Outcome]] = [
            (record.key, record.seed, record.wanted_by.judge.outcome(record.result.result().observation)[0])
            for record in list(self.pool.records)
            if record.key[0] == self.variant.name and record.wanted_by
        ]
        passed = [key for key, _, outcome in seen if outcome == "good"]
        mixed = [(key, seed) for key, seed, outcome in seen if outcome == "bad" and key in passed]
        return [(*key[1:], seed) for key, seed in mixed if seed == min(s for k, s in mixed if k == key)]

    def experiment(self, cell: Cell, override: Override | None, seed: int) -> Experiment:
        return Experiment(
            # A project may compile anywhere in its files, so the harness forces the arguments.
            with_arguments(
                self.variant.script, override.arguments if override and not self.variant.test else {}
            ),
            self.variables,
            cell,
            override,
            fresh=is_fresh(seed)
            or self.variant.trace
            or bool(self.variant.sources)
            or self.variant.is_reproducer,
            ends_in_dynamo=self.failed_in_dynamo not in (None, cell),
            models=self.variant.models,
            backend=self.variant.backend,
            any_python=self.judge.of_setup,
            seed=seed,
            side_effects=self.judge.looking_for in (None, "wrong-result"),
            sources=self.variant.sources,
            trace=self.variant.trace,
            ranks=self.variant.ranks,
            measure=COSTS.get(self.judge.looking_for),
            is_reproducer=self.variant.is_reproducer,
            shares_imports=self.variant.shares_imports,
            test=self.variant.test,
            survey=self.variant.survey,
            # Building kernels may be what takes too long.
            cache=None if self.judge.looking_for == "hang" else self.pool.cache,
            seconds=self._first_limit_of_plain_run(cell),
        )

    def _first_limit_of_plain_run(self, cell: Cell) -> float | None:
        """Return a short time limit, so that a rare deadlock, such as gloo's at exit, costs little."""
        is_long = self.judge.looking_for in ("hang", *COSTS) or not self.rate.is_steady
        if is_long or not self.variant.is_reproducer:
            return None
        results = [record.result for record in list(self.pool.records) if record.key[1] == cell]
        seconds = [result.result().seconds for result in results if result.done()]
        return PLAIN_RUN_SECONDS + 2 * max(seconds) if seconds else None

    def trial(self, cell: Cell, override: Override | None, result: TrialResult, seed: int = 0) -> Trial:
        outcome, why = self.judge.outcome(result.observation)
        return Trial(
            **dict(cell),
            form=self.variant.name,
            override=override,
            outcome=outcome,
            why=why,
            seconds=round(result.seconds, 2),
            seed=seed,
            fresh=result.fresh,
            observation=result.observation,
        )
