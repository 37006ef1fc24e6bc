"""The outcome of a trial. `good` needs proof; whatever is neither proved nor the bug is `other`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

from workers.failure import (
    NUMERIC_CHECK,
    Failure,
    failures_in,
    is_explained_check,
    is_runner_trouble,
    is_something_missing,
    is_the_reported_error,
    same_bug,
    says_the_same,
    setup_failures,
)
from workers.schema.observation import Error, Observation, Run
from workers.schema.triage import Kind, Outcome, ReportedFailure

NEVER_CALLED = "the script calls no compiled function"
REFUSED = "torch.compile refuses its arguments, before it compiles anything"
FAILS_IN_EAGER = "the script fails without torch.compile"
UNRECORDED = "the script compiles in a child process, or by export or AOTInductor, which the bot can't judge"
IN_THE_BAND = "the results differ from eager's by more than usual rounding, but not clearly wrongly"
NO_STAND_IN = "no stand-in could be made for a model that the script loads"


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

    def outcome(self, observation: Observation) -> tuple[Outcome, str]:
        """The outcome and its reason. Only an observation's `problem` can put foreign text in that."""
        failures = self.failures(observation)
        if bug := next(filter(self.is_the_bug, failures), None):
            return "bad", bug.kind
        if others := [each for each in failures if not each.incidental]:
            return "other", f"another failure ({others[0].kind})"
        if doubt := self._doubt(observation):
            return "other", doubt
        return (
            "good",
            "with a graph break" if observation.compiled and observation.compiled.graph_breaks else "",
        )

    def _doubt(self, observation: Observation) -> str | None:
        eager, compiled = observation.eager, observation.compiled
        if observation.problem or not eager:
            return observation.problem or "nothing came back from the sandbox"
        if self.must_raise and compiled and _raises_alike(eager, compiled):
            return None
        if eager.ended != "finished" or not compiled:
            return _no_reference(observation, eager)
        return _unfinished(observation, compiled) or self._unproved(observation, compiled)

    def _unproved(self, observation: Observation, compiled: Run) -> str | None:
        result = observation.comparison.result if observation.comparison else None
        if not compiled.calls:
            return (
                UNRECORDED if compiles_unrecorded(observation) else NEVER_CALLED if self.needs_calls else None
            )
        if not compiled.graphs:
            return "no graph was compiled"
        if result in ("unclear", "different"):
            return IN_THE_BAND
        if result is None or (result == "shapes-only" and self.looking_for == "wrong-result"):
            return "the results can't be compared with eager's"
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


def _no_reference(observation: Observation, eager: Run) -> str:
    if compiles_unrecorded(observation):
        return UNRECORDED
    if eager.ended == "timed-out":
        return "the script meets the time limit without torch.compile"
    if eager.error and eager.error.type == "NoStandInError":
        return NO_STAND_IN
    if eager.error and eager.error.stage != "script":
        return "the compiler fails outside the script's calls of torch.compile, so no eager run exists"
    if observation.plain and observation.plain.ended == "finished":
        return "the script fails on the wrapper that torch.compile returns, even with nothing compiled"
    return FAILS_IN_EAGER


def _unfinished(observation: Observation, compiled: Run) -> str | None:
    if compiled.ended == "timed-out":
        return "the compiled run met the time limit"
    if compiled.refused:
        return REFUSED
    if any(
        map(is_runner_trouble, filter(None, [compiled.error, *compiled.call_errors, *compiled.swallowed]))
    ):
        return "compiling needs something that isn't here, such as the backend named"
    if compiled.ended == "finished" or is_explained_check(observation):
        return None
    if compiled.ended == "crashed":
        return "the compiled run was killed, as happens when memory runs out"
    if compiled.call_errors:
        return "the compiled run stops at an exception that the script survives in eager"
    return _why_the_check_is_unjudged(observation)


def _why_the_check_is_unjudged(observation: Observation) -> str:
    if observation.check == "unsteady":
        return "the script's own check also fails in some eager runs, or in slower ones"
    if observation.comparison and observation.comparison.result in ("unclear", "different"):
        return f"the script's own check fails, and {IN_THE_BAND}"
    if observation.comparison and observation.comparison.fallback_random:
        return "the script's own check fails with Inductor's random numbers; with eager's the results agree"
    return "the script's own check fails, on values that can't be compared with eager's"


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
    if plain.script_line != compiled.script_line or _is_another_error(plain, compiled):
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


def _is_another_error(plain: Error, compiled: Error) -> bool:
    """Any two errors inside one compiled call share the script's outermost line."""
    if compiled.stage in ("script", "runtime") or says_the_same(plain.message, compiled.message):
        return False
    return compiled.stage == "backend" or compiled.user_line != plain.user_line
