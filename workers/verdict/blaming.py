"""What one trial must show before its failure is put down to the reporter."""

from workers.schema.observation import BrokenContract, Error, Observation
from workers.schema.triage import ReportedFailure
from workers.verdict.failure import NUMERIC_CHECK, Failure
from workers.verdict.judge import error_in_eager
from workers.verdict.same_failure import is_another_error, message_contains
from workers.verdict.tie import is_the_reported_error


def own_mistake(
    observation: Observation, reported: ReportedFailure | None, bug: Failure | None = None
) -> Error | None:
    """Return the script's error without torch.compile, if that is what the reporter ran into.

    `bug` is a failure of a compiled call that eager got through.
    """
    plain = error_in_eager(observation)
    compiled = observation.compiled.error if observation.compiled else None
    if not plain or not compiled:
        return None
    if bug:
        # The compiler traces the backward pass early, and so meets an error that eager meets later.
        early = bug.error and bug.kind == "error" and plain.message
        return plain if early and message_contains(compiled.message, plain.message) else None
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


def broken_contract(observation: Observation, failure: Failure | None) -> BrokenContract | None:
    """Return the contract that a custom op of the script breaks, if the failure may follow from that."""
    contract = observation.broken_contract
    if not (contract and failure and failure.kind in ("error", "wrong-result", "crash")):
        return None
    if failure.kind == "error" and failure.error and failure.error.stage == "dynamo":
        # Dynamo only calls the op's fake kernel, whose result may upset a later op.
        is_named = contract.operator.replace("::", ".") in failure.error.message.replace("::", ".")
        return contract if is_named or "TorchRuntimeError" in failure.error.chain else None
    return contract  # the later layers rely on all that the op declares
