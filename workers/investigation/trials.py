"""Runs each trial once, side by side with others, and tells whoever is watching."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from typing import Any, Self

from workers.investigation.bench import Bench, Experiment, Result
from workers.investigation.forms import Form
from workers.investigation.judging import Judge
from workers.messages import Cell, Outcome, Override, Progress, Trial
from workers.observation import Observation


@dataclass
class Record:
    key: tuple[str, Cell, Override | None]
    result: Future[Result] = field(default_factory=Future)
    wanted_by: "Trials | None" = None
    earlier: Trial | None = None  # as an earlier attempt at the job judged it


class Ledger:
    """All the trials of a job. On leaving it, those that haven't begun are dropped and the others awaited."""

    def __init__(
        self, bench: Bench, on_progress: Callable[[Progress], None], known: Sequence[Trial] = ()
    ) -> None:
        self.bench = bench
        self.on_progress = on_progress
        self.remaining: list[str] = []
        self.lock, self.telling = threading.Lock(), threading.Lock()
        # One more than the bench's width, so that an install goes on while trials run.
        self.threads = ThreadPoolExecutor(bench.width + 1)
        self.records = [Record((trial.form, trial.cell, trial.override), earlier=trial) for trial in known]
        for record, trial in zip(self.records, known, strict=True):
            record.result.set_result(Result(trial.observation, trial.seconds, trial.fresh))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception: type[BaseException] | None, *details: object) -> None:
        if exception:
            self.abandon()
        self.threads.shutdown(cancel_futures=True)

    def abandon(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        self.bench.interrupt()

    def side_by_side(self, steps: Mapping[str, Callable[[], Any]]) -> dict[str, Any]:
        """Each step's result, by its name."""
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

    def start(self, trials: "Trials", cell: Cell, override: Override | None, repeat: int) -> Future[Result]:
        """The first repeat, and every third one after, gets a fresh process: forks share their addresses."""
        key = trials.form.name, cell, override
        with self.lock:
            runs = [record for record in self.records if record.key == key]
            while len(runs) <= repeat:
                experiment = trials.experiment(cell, override, fresh=len(runs) % 3 == 1)
                runs.append(Record(key, self.threads.submit(self._run, trials, experiment)))
                self.records.append(runs[-1])
            for record in runs:
                record.wanted_by = trials
            return runs[repeat].result

    def judged(self) -> list[Trial]:
        trials = [
            each.wanted_by.trial(*each.key[1:], each.result.result()) if each.wanted_by else each.earlier
            for each in self.records
            if not each.result.cancelled()
        ]
        return list(filter(None, trials))

    def _run(self, trials: "Trials", experiment: Experiment) -> Result:
        cell, override = experiment.cell, experiment.override
        what = f"{cell} with {override}" if override else str(cell)
        result = self.bench.observe(experiment, lambda doing: self._tell(f"{doing} {what}"))
        self._tell(f"Ran {what}", trials.trial(cell, override, result))
        return result

    def _tell(self, step: str, trial: Trial | None = None) -> None:
        with self.telling:
            self.on_progress(Progress(step=step, remaining=self.remaining, trial=trial))


@dataclass
class Trials:
    """Those of one form of the script."""

    ledger: Ledger
    form: Form
    variables: dict[str, str]
    judge: Judge  # the report's at first, then that of the failure reproduced
    failed_in_dynamo: Cell | None = None

    def edited(self, script: str) -> Self:
        """For trials whose override names the edit."""
        return replace(self, form=replace(self.form, script=script))

    def start(self, cell: Cell, override: Override | None = None, repeat: int = 0) -> Future[Result]:
        return self.ledger.start(self, cell, override, repeat)

    def has_run(self, cell: Cell) -> bool:
        key = self.form.name, cell, None
        return any(record.key == key and record.result.done() for record in self.ledger.records)

    def observe(self, cell: Cell, override: Override | None = None, repeat: int = 0) -> Observation:
        return self.start(cell, override, repeat).result().observation

    def outcome(self, cell: Cell, override: Override | None = None, repeat: int = 0) -> Outcome:
        return self.judge.outcome(self.observe(cell, override, repeat))[0]

    def experiment(self, cell: Cell, override: Override | None, *, fresh: bool) -> Experiment:
        return Experiment(
            self.form.script,
            self.variables,
            cell,
            override,
            fresh=fresh,
            ends_in_dynamo=self.failed_in_dynamo not in (None, cell),
            models=self.form.models,
            backend=self.form.backend,
            any_python=self.judge.of_setup,
        )

    def trial(self, cell: Cell, override: Override | None, result: Result) -> Trial:
        outcome, reason = self.judge.outcome(result.observation)
        return Trial(
            **dict(cell),
            form=self.form.name,
            override=override,
            outcome=outcome,
            reason=reason,
            seconds=round(result.seconds, 2),
            fresh=result.fresh,
            observation=result.observation,
        )
