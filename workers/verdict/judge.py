"""Gives a trial its outcome: `bad` if it shows the bug, `good` if it proves a pass, and else `other`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

from repro_templates.harness.request import MOST_ERRORS
from workers.schema.kinds import Kind
from workers.schema.observation import Error, Observation, Run
from workers.schema.reasons import Reason, ReasonCode
from workers.schema.triage import Outcome
from workers.verdict import own_result
from workers.verdict.failure import (
    Failure,
    checks_a_count,
    failures_in,
    is_explained_check,
    is_refused_by_export,
    is_runner_trouble,
    is_something_missing,
    setup_failures,
)
from workers.verdict.same_failure import is_alike, message_contains, same_bug

OUTCOME_OF_STATUS: dict[int, Outcome] = {0: "good", 1: "bad"}
# Dynamo gave up at a graph break and ran the call in eager. That is a pass, but one with nothing compiled.
FALLS_BACK = Reason("falls-back")


@dataclass(frozen=True)
class Judge:
    """Gives trials their outcomes with respect to one bug."""

    looking_for: Kind | None
    is_the_bug: Callable[[Failure], bool]
    of_setup: bool = False  # True if the bug is an error of the machine's set-up, which is otherwise ignored
    must_raise: bool = False  # True if the bug is that compiled code doesn't raise eager's exception
    needs_calls: bool = True  # False for a bug in the wrapper that torch.compile returns
    reported: Error | None = None  # the bug, if a call raises it; a release is judged at that call
    is_alike: Callable[[Failure], bool] = lambda failure: False  # whether it is the bug at another call
    may_fall_back: bool = False  # whether a release passes where Dynamo gives the call up at a graph break
    is_noisy: ClassVar[bool] = False  # whether a single trial may be wrong

    @classmethod
    def of(cls, failure: Failure) -> Self:
        """Return the judge for which the bug is this very failure."""
        return cls(
            failure.kind,
            partial(same_bug, failure),
            must_raise=failure.aspect == "exception",
            needs_calls=not failure.on_the_wrapper,
            reported=failure.error if failure.kind == "error" else None,
            is_alike=partial(is_alike, failure),
            may_fall_back=failure.kind in ("error", "crash", "wrong-result"),
        )

    def failures(self, observation: Observation) -> list[Failure]:
        return failures_in(observation, self.looking_for) + (
            setup_failures(observation) if self.of_setup else []
        )

    def bug_in(self, observation: Observation) -> Failure | None:
        return next(filter(self.is_the_bug, self.failures(observation)), None)

    def outcome(self, observation: Observation) -> tuple[Outcome, Reason | None]:
        failures = self.failures(observation)
        if bug := next(filter(self.is_the_bug, failures), None):
            return "bad", Reason("the-bug", bug.kind)
        if observation.test:
            return own_result.outcome_of(observation, failures)
        if self._fails_only_elsewhere(observation, failures):
            return "good", Reason("fails-later")
        if others := [failure for failure in failures if not failure.incidental]:
            return "other", Reason("another-failure", others[0].kind)
        if doubt := self._doubt(observation):
            return "other", Reason(doubt, observation.missing_setting or "")
        if not (observation.compiled and observation.compiled.graph_breaks):
            return "good", None
        return "good", Reason("graph-break") if observation.compiled.graphs else FALLS_BACK

    def _fails_only_elsewhere(self, observation: Observation, failures: list[Failure]) -> bool:
        """Tell whether the reported call runs and matches eager, and other calls raise other errors."""
        eager, compiled, comparison = observation.eager, observation.compiled, observation.comparison
        if not (self.reported and self.reported.call is not None and eager and compiled and comparison):
            return False
        call, line = self.reported.call, self.reported.calling_line

        def is_elsewhere(error: Error) -> bool:
            if error.call is None or error.call == call:
                return False
            if error.stage == "runtime" and compiled.graphs == 1:
                return False  # it is the reported call's own graph that fails
            # A release that gets further in an earlier `try` gives the reported call another number.
            return error.call > call or error.calling_line != line

        errors = [*compiled.call_errors, *filter(None, [compiled.error])]
        return (
            any(failure.kind == "error" for failure in failures)
            and 0 < len(compiled.call_errors) < MOST_ERRORS
            and all(map(is_elsewhere, [*eager.call_errors, *errors]))
            and min(eager.calls, compiled.calls) > call
            and not any(map(self.is_alike, failures))
            and not compiled.swallowed
            and "frame" not in compiled.skipped_for_gpu
            and compiled.graphs > 0
            and comparison.result in ("identical", "rounding", "shapes-only")
        )

    def _doubt(self, observation: Observation) -> ReasonCode | None:
        """Return why a trial that shows no failure still doesn't prove a pass."""
        eager, compiled = observation.eager, observation.compiled
        if observation.not_run or not eager:
            return observation.not_run or "no-report"
        if self.must_raise and compiled and _raises_alike(eager, compiled):
            return None
        doubt: ReasonCode | None
        if eager.ended != "finished" or not compiled:
            doubt = _no_reference(observation, eager)
        else:
            doubt = _unfinished(observation, compiled) or self._unproved(observation, compiled)
        return "not-as-traced" if doubt and eager.uncovered_call is not None else doubt

    def _unproved(self, observation: Observation, compiled: Run) -> ReasonCode | None:
        """Return why a finished run doesn't prove a pass, such as that no graph was compiled."""
        result = observation.comparison.result if observation.comparison else None
        if not compiled.calls and compiles_unrecorded(observation):
            return "unrecorded"
        if not compiled.calls:
            return "never-called" if self.needs_calls else None
        if "frame" in compiled.skipped_for_gpu:
            return "gpu-skips-frame"
        needs_no_graph = self.may_fall_back if compiled.graph_breaks else compiled.traced_whole
        if not (compiled.graphs or needs_no_graph):
            return "fails-in-eager" if observation.eager and observation.eager.call_errors else "no-graph"
        if result in ("unclear", "different"):
            return "borderline"
        if result is None or (result == "shapes-only" and self.looking_for == "wrong-result"):
            return "incomparable"
        return None


def _raises_alike(eager: Run, compiled: Run) -> bool:
    """Tell whether the compiled run raises the same exceptions as eager, in the same calls."""
    expected, got = eager.call_errors, compiled.call_errors
    return 0 < len(expected) == len(got) and all(map(_is_passed_on, expected, got))


def _is_passed_on(in_eager: Error, compiled: Error) -> bool:
    """Tell whether the compiled call raises eager's error, at run time or already on fake tensors."""
    if compiled.stage == "runtime":
        return (compiled.call, compiled.type) == (in_eager.call, in_eager.type)
    has_the_class = compiled.type.removeprefix("Torch") == in_eager.type  # as in TorchRuntimeError
    return (
        compiled.call == in_eager.call
        and has_the_class
        and message_contains(compiled.message, in_eager.message)
    )


def compiles_unrecorded(observation: Observation) -> bool:
    """Tell whether the script compiled something that the harness couldn't record."""
    return any(run and run.unrecorded for run in (observation.eager, observation.compiled))


def error_in_eager(observation: Observation) -> Error | None:
    """Return the error that the script raises with nothing compiled, unless our sandbox may be its cause."""
    if observation.is_restricted:  # Landlock's refusals of files and sockets can look like any error
        return None
    plain = observation.plain
    # A script that asks whether it is compiled may fail on purpose.
    is_proof = plain and not (plain.unrecorded or plain.asks_if_compiled or "missing package" in plain.asked)
    error = plain.error if plain and is_proof else None
    return error if error and error.stage == "script" and not is_something_missing(error) else None


def _no_reference(observation: Observation, eager: Run) -> ReasonCode:
    """Return why there is no finished eager run to compare with."""
    # With eager.traces, the script may have stopped at our stand-in for the traced program.
    if compiles_unrecorded(observation) or (eager.traces and not eager.call_errors):
        return "unrecorded"
    if eager.ended == "timed-out":
        return "eager-timed-out"
    if eager.error and eager.error.type == "NoStandInError":
        return "no-stand-in"
    if eager.error and eager.error.stage != "script":
        return "compiles-in-eager"
    if observation.passes_unwrapped:
        return "fails-on-wrapper"
    return "fails-in-eager"


def _unfinished(observation: Observation, compiled: Run) -> ReasonCode | None:
    """Return why the compiled run stopped early, or None if it finished or only rounding stopped it."""
    if compiled.ended == "timed-out":
        return "compile-timed-out"
    if compiled.refused:
        return "arguments-refused"
    if is_refused_by_export(compiled.error, compiled):
        return "export-refuses"
    if any(
        map(is_runner_trouble, filter(None, [compiled.error, *compiled.call_errors, *compiled.swallowed]))
    ):
        return "runner-lacks-backend"
    if compiled.ended == "finished" or is_explained_check(observation):
        return None
    if compiled.ended == "crashed":
        return "killed"
    if compiled.call_errors:
        return "raises-where-eager-survives"
    return "check-on-ops" if checks_a_count(compiled.error) else _why_the_check_is_unjudged(observation)


def _why_the_check_is_unjudged(observation: Observation) -> ReasonCode:
    """Return why we can't tell whether the compiler is at fault for the script's failed assertion."""
    if observation.check == "unsteady":
        return "check-unsteady"
    if observation.comparison and observation.comparison.result in ("unclear", "different"):
        return "check-borderline"
    if observation.comparison and observation.comparison.fallback_random:
        return "check-on-random-numbers"
    return "check-incomparable"


@dataclass(frozen=True)
class PlainJudge(Judge):
    """Takes the outcome from a reproducer's exit status, or from a pytest run of many tests."""

    def outcome(self, observation: Observation) -> tuple[Outcome, Reason | None]:
        if observation.survey:
            counts = Counter(result.outcome for result in observation.survey.results)
            summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
            return "bad" if counts["failed"] else "good", Reason("many-tests", summary or "no tests")
        if not observation.reproducer:
            return "other", Reason(observation.not_run or "no-report")
        status = observation.reproducer.exit_status
        if status is None:
            return "other", Reason("time-limit")
        return OUTCOME_OF_STATUS.get(status, "other"), Reason("plain-run", str(status))
