"""Judges complaints about run time, compile time and memory, from trials that measure them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from workers.schema.kinds import CostKind, Kind
from workers.schema.observation import Cost, Observation, Run
from workers.schema.reasons import Reason, ReasonCode
from workers.schema.triage import Outcome
from workers.verdict.failure import Failure, failures_in, is_own_check
from workers.verdict.judge import Judge

# A cost is clearly higher than another from 1.5 times on, and counts as equal up to 1.2 times.
CLEARLY_MORE, NO_MORE = 1.5, 1.2
# Compiling for so long is worth a report, whatever earlier releases take.
LONG_COMPILE_SECONDS = 15


@dataclass(frozen=True)
class Measure:
    read: Callable[[Cost], float | None]
    least_difference: float  # below which nobody complains, whatever the ratio


MEASURES: dict[Kind | None, Measure] = {
    "slow": Measure(lambda cost: cost.call_seconds, 0),
    "compile-time": Measure(lambda cost: cost.compile_seconds, 0.5),
    # The compiler's own objects take tens of megabytes.
    "memory": Measure(lambda cost: cost.peak_bytes, 150e6),
}


def amount_in(run: Run | None, kind: Kind | None) -> float | None:
    """Return the run's cost in seconds or bytes. For a compilation that timed out, return the time limit."""
    if run and run.ended == "timed-out" and kind == "compile-time" and "/torch/_" in run.stack:
        return run.limit
    return MEASURES[kind].read(run.cost) if run and run.cost else None


@dataclass(frozen=True, kw_only=True)
class CostJudge(Judge):
    """Compares a trial's compiled cost with `baseline`, or with eager's in the same trial if that is None."""

    baseline: float | None = None
    is_noisy: ClassVar[bool] = True
    is_a_yardstick: bool = True  # False if no cost was found to be too high, so no trial is good or bad

    @classmethod
    def of_kind(cls, kind: CostKind, baseline: float | None = None) -> "CostJudge":
        return cls(kind, lambda failure: False, baseline=baseline)

    def outcome(self, observation: Observation) -> tuple[Outcome, Reason | None]:
        if unmeasured := self.why_unmeasured(observation):
            return "other", unmeasured
        if not self.is_a_yardstick:
            return "other", Reason("cost-measured")
        compiled = amount_in(observation.compiled, self.looking_for) or 0
        if self.baseline is None:
            eager = amount_in(observation.eager, self.looking_for) or 0
            is_bad, is_good = self.exceeds(compiled, eager), not self.exceeds(compiled, eager, NO_MORE)
        else:
            is_bad = not self.exceeds(self.baseline, compiled, NO_MORE)
            is_good = self.exceeds(self.baseline, compiled) and observation.comparison is not None
        if is_bad:
            return "bad", Reason("the-bug", self.looking_for or "")
        return ("good", None) if is_good else ("other", Reason("cost-between"))

    def exceeds(self, amount: float, other: float, ratio: float = CLEARLY_MORE) -> bool:
        return amount >= ratio * other and amount - other >= MEASURES[self.looking_for].least_difference

    def failures(self, observation: Observation) -> list[Failure]:
        """Return the trial's failures, without the script's assertions on time: we measure that."""
        found = failures_in(observation, None)
        return [
            failure
            for failure in found
            if not failure.incidental and not (failure.aspect == "check" and is_own_check(failure.error))
        ]

    def why_unmeasured(self, observation: Observation) -> Reason | None:
        if failures := self.failures(observation):
            return Reason("another-failure", failures[0].kind)
        code = self._lack(observation)
        return Reason(code, observation.missing_setting or "") if code else None

    def _lack(self, observation: Observation) -> ReasonCode | None:
        """Return why the trial gives no usable measurement, or None if it gives one."""
        eager, compiled = observation.eager, observation.compiled
        if not (eager and compiled and _got_through(eager)):
            return self._doubt(observation)
        amount = amount_in(compiled, self.looking_for)
        if compiled.ended == "timed-out" and amount:
            return None
        if not (_got_through(compiled) and compiled.calls and compiled.graphs):
            return self._doubt(observation) or "never-called"
        has_a_reference = self.baseline or amount_in(eager, self.looking_for) is not None
        return None if amount and has_a_reference else "untimed"


def _got_through(run: Run) -> bool:
    return run.ended == "finished" or is_own_check(run.error)
