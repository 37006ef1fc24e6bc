"""The outcome of a trial. `good` needs proof; whatever is neither proved nor the bug is `other`."""

from collections.abc import Callable
from dataclasses import dataclass

from workers.failure import (
    NUMERIC_CHECK,
    Failure,
    failures_in,
    is_rounding_complaint,
    is_runner_trouble,
    is_something_missing,
    is_the_reported_error,
    says_the_same,
    setup_failures,
)
from workers.messages import Kind, Outcome, ReportedFailure
from workers.observation import Error, Observation, Run

NEVER_CALLED = "the script calls no compiled function"
REFUSED = "torch.compile refuses its arguments, before it compiles anything"
FAILS_IN_EAGER = "the script fails without torch.compile"
NO_STAND_IN = "no stand-in could be made for a model that the script loads"


@dataclass(frozen=True)
class Judge:
    looking_for: Kind | None
    is_the_bug: Callable[[Failure], bool]
    of_setup: bool = False  # the bug may be one that is otherwise set aside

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
        if failures:
            return "other", f"another failure ({failures[0].kind})"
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
        if eager.ended != "finished" or not compiled:
            return _no_reference(observation, eager)
        return _unfinished(observation, compiled) or self._unproved(observation, compiled)

    def _unproved(self, observation: Observation, compiled: Run) -> str | None:
        result = observation.comparison.result if observation.comparison else None
        if not compiled.calls:
            return NEVER_CALLED
        if not compiled.graphs:
            return "no graph was compiled"
        if result in ("unclear", "different"):
            return "the results differ from eager's by more than usual rounding, but not clearly wrongly"
        if result is None or (result == "shapes-only" and self.looking_for == "wrong-result"):
            return "the results can't be compared with eager's"
        return None


def _no_reference(observation: Observation, eager: Run) -> str:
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
    if compiled.ended != "finished" and not is_rounding_complaint(observation):
        return "the compiled run ended early for an unclear reason"
    return None


def own_mistake(
    observation: Observation, reported: ReportedFailure | None, bug: Failure | None = None
) -> Error | None:
    """The script's error without torch.compile, if that is what the reporter ran into.

    `bug` is a failure of a compiled call that eager got through.
    """
    plain = observation.plain.error if observation.plain else None
    compiled = observation.compiled.error if observation.compiled else None
    if not plain or not compiled or plain.stage != "script" or is_something_missing(plain):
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
