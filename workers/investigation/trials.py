"""Runs each trial once, side by side with others, and tells whoever is watching."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

from workers.investigation.bench import Bench, Experiment, Result
from workers.investigation.judging import Judge
from workers.messages import Cell, Outcome, Override, Progress, Trial
from workers.observation import Observation


@dataclass(frozen=True)
class Record:
    cell: Cell
    override: Override | None
    result: Future[Result] = field(default_factory=Future)


class Trials:
    """A context: on leaving it, trials that haven't begun are dropped and the others awaited."""

    def __init__(
        self,
        bench: Bench,
        script: str,
        variables: dict[str, str],
        judge: Judge,
        on_progress: Callable[[Progress], None],
        known: Sequence[Trial] = (),
    ) -> None:
        self.bench = bench
        self.script = script
        self.variables = variables
        self.judge = judge  # the report's at first, then that of the failure reproduced
        self.on_progress = on_progress
        self.failed_in_dynamo: Cell | None = None
        self.remaining: list[str] = []
        self.lock, self.telling = threading.Lock(), threading.Lock()
        # One more than the bench's width, so that an install goes on while trials run.
        self.threads = ThreadPoolExecutor(bench.width + 1)
        self.records = [Record(trial.cell, trial.override) for trial in known]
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

    def start(self, cell: Cell, override: Override | None = None, repeat: int = 0) -> Future[Result]:
        """The first repeat, and every third one after, gets a fresh process: forks share their addresses."""
        with self.lock:
            runs = [each for each in self.records if (each.cell, each.override) == (cell, override)]
            while len(runs) <= repeat:
                early = self.failed_in_dynamo not in (None, cell)
                experiment = Experiment(
                    self.script, self.variables, cell, override, len(runs) % 3 == 1, early
                )
                runs.append(Record(cell, override, self.threads.submit(self._run, experiment)))
                self.records.append(runs[-1])
            return runs[repeat].result

    def observe(self, cell: Cell, override: Override | None = None, repeat: int = 0) -> Observation:
        return self.start(cell, override, repeat).result().observation

    def outcome(self, cell: Cell, override: Override | None = None, repeat: int = 0) -> Outcome:
        return self.judge.outcome(self.observe(cell, override, repeat))[0]

    def judged(self) -> list[Trial]:
        ran = [record for record in self.records if not record.result.cancelled()]
        return [self._trial(record.cell, record.override, record.result.result()) for record in ran]

    def _run(self, experiment: Experiment) -> Result:
        cell, override = experiment.cell, experiment.override
        what = f"{cell} with {override}" if override else str(cell)
        result = self.bench.observe(experiment, lambda doing: self._tell(f"{doing} {what}"))
        self._tell(f"Ran {what}", self._trial(cell, override, result))
        return result

    def _tell(self, step: str, trial: Trial | None = None) -> None:
        with self.telling:
            self.on_progress(Progress(step=step, remaining=self.remaining, trial=trial))

    def _trial(self, cell: Cell, override: Override | None, result: Result) -> Trial:
        outcome, reason = self.judge.outcome(result.observation)
        return Trial(
            **dict(cell),
            override=override,
            outcome=outcome,
            reason=reason,
            seconds=round(result.seconds, 2),
            fresh=result.fresh,
            observation=result.observation,
        )
