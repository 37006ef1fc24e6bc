"""Runs each trial once, keeps what it saw, and tells whoever is watching."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from workers.investigation.bench import Bench, Experiment
from workers.investigation.judging import Judge
from workers.messages import Cell, Outcome, Override, Progress, Trial
from workers.observation import Observation


@dataclass(frozen=True)
class Record:
    cell: Cell
    override: Override | None
    observation: Observation
    seconds: float


class Trials:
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
        self.remaining: list[str] = []
        self.records = [
            Record(trial.cell, trial.override, trial.observation, trial.seconds) for trial in known
        ]

    def observe(self, cell: Cell, override: Override | None = None, repeat: int = 0) -> Observation:
        while len(self._runs(cell, override)) <= repeat:
            self._run(cell, override)
        return self._runs(cell, override)[repeat].observation

    def outcome(self, cell: Cell, override: Override | None = None, repeat: int = 0) -> Outcome:
        return self.judge.outcome(self.observe(cell, override, repeat))[0]

    def judged(self) -> list[Trial]:
        return [self._trial(record) for record in self.records]

    def _runs(self, cell: Cell, override: Override | None) -> list[Record]:
        return [record for record in self.records if (record.cell, record.override) == (cell, override)]

    def _run(self, cell: Cell, override: Override | None) -> None:
        step = f"Running on {cell}" + (f" with {override}" if override else "")
        self._tell(step)
        experiment = Experiment(self.script, self.variables, cell, override)
        record = Record(
            cell, override, *self.bench.observe(experiment, lambda: self._tell(f"Installing {cell}"))
        )
        self.records.append(record)
        self._tell(step, self._trial(record))

    def _tell(self, step: str, trial: Trial | None = None) -> None:
        self.on_progress(Progress(step=step, remaining=self.remaining, trial=trial))

    def _trial(self, record: Record) -> Trial:
        outcome, reason = self.judge.outcome(record.observation)
        return Trial(
            **dict(record.cell),
            override=record.override,
            outcome=outcome,
            reason=reason,
            seconds=round(record.seconds, 2),
            observation=record.observation,
        )
