"""The outcome of a trial. `good` needs proof; whatever is neither proved nor the bug is `other`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from workers.schema.kinds import Kind
from workers.schema.observation import Error, Observation, Run
from workers.schema.reasons import Reason, ReasonCode
from workers.schema.triage import Outcome, ReportedFailure
from workers.verdict.failure import (
    NUMERIC_CHECK,
    Failure,
    checks_a_count,
    failures_in,
    is_explained_check,
    is_refused_by_export,
    is_runner_trouble,
    is_something_missing,
    setup_failures,
)
from workers.verdict.same_failure import is_another_error, is_the_reported_error, same_bug, says_the_same


@dataclass(frozen=True)
class Judge:
    looking_for: Kind | None
    is_the_bug: Callable[[Failure], bool]
    of_setup: bool = False  # the bug may be one that is otherwise set aside
    must_raise: bool = False  # True for an exception that compiling loses
    needs_calls: bool = True  # False for a bug in the wrapper that torch.compile returns

    @classmethod
    def of(cls, failure: Failure) -> Self:
        return cls(
            failure.kind,
            partial(same_bug, failure),
            must_raise=failure.aspect == "exception",
            needs_calls=not failure.on_the_wrapper,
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
        if others := [failure for failure in failures if not failure.incidental]:
            return "other", Reason("another-failure", others[0].kind)
        if doubt := self._doubt(observation):
            return "other", Reason(doubt, observation.missing_setting or "")
        has_graph_break = observation.compiled and observation.compiled.graph_breaks
        return "good", Reason("graph-break") if has_graph_break else None

    def _doubt(self, observation: Observation) -> ReasonCode | None:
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
        result = observation.comparison.result if observation.comparison else None
        if not compiled.calls and compiles_unrecorded(observation):
            return "unrecorded"
        if not compiled.calls:
            return "never-called" if self.needs_calls else None
        if not compiled.graphs:
            return "no-graph"
        if result in ("unclear", "different"):
            return "borderline"
        if result is None or (result == "shapes-only" and self.looking_for == "wrong-result"):
            return "incomparable"
        return None


def _raises_alike(eager: Run, compiled: Run) -> bool:
    """Whether compiled code raises eager's exceptions, in the same calls."""
    raised = [[(error.call, error.type) for error in run.call_errors] for run in (eager, compiled)]
    at_run_time = all(error.stage == "runtime" for error in compiled.call_errors)
    return bool(raised[0]) and raised[0] == raised[1] and at_run_time


def compiles_unrecorded(observation: Observation) -> bool:
    return any(run and run.unrecorded for run in (observation.eager, observation.compiled))


def error_in_eager(observation: Observation) -> Error | None:
    """The script's error with nothing compiled in any process, unless it is for want of something here."""
    plain = observation.plain
    # A script that asks whether it is compiled may fail on purpose.
    is_proof = plain and not plain.unrecorded and not {"compiling", "missing package"} & set(plain.asked)
    error = plain.error if plain and is_proof else None
    return error if error and error.stage == "script" and not is_something_missing(error) else None


def _no_reference(observation: Observation, eager: Run) -> ReasonCode:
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
    if observation.check == "unsteady":
        return "check-unsteady"
    if observation.comparison and observation.comparison.result in ("unclear", "different"):
        return "check-borderline"
    if observation.comparison and observation.comparison.fallback_random:
        return "check-on-random-numbers"
    return "check-incomparable"


def own_mistake(
    observation: Observation, reported: ReportedFailure | None, bug: Failure | None = None
) -> Error | None:
    """The script's error without torch.compile, if that is what the reporter ran into.

    `bug` is a failure of a compiled call that eager got through.
    """
    plain = error_in_eager(observation)
    compiled = observation.compiled.error if observation.compiled else None
    if not plain or not compiled:
        return None
    if bug:
        # The compiler traces the backward pass early, and so meets an error that eager meets later.
        early = bug.error and bug.kind == "error" and plain.message
        return plain if early and says_the_same(plain.message, compiled.message) else None
    if plain.script_line != compiled.script_line or is_another_error(plain, compiled):
        return None
    if plain.type == "AssertionError" and compiled.call is None:
        # Any assertion but one on numbers may need the compiler in order to hold.
        complained = reported and (reported.kind == "wrong-result" or reported.type == "AssertionError")
        same = plain.user_line == compiled.user_line and NUMERIC_CHECK.search(plain.traceback)
        return plain if complained and same else None
    if reported is None:
        return plain if compiled.call is not None else None
    named = reported.kind == "error" and (reported.type or reported.message)
    return plain if named and any(is_the_reported_error(e, reported) for e in (plain, compiled)) else None
