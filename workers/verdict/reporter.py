"""What a trial must show before the bot may blame the reporter, or say that their bug isn't there."""

from workers.schema.kinds import EXPECTED_RECOMPILES
from workers.schema.observation import BrokenContract, Error, Observation, Run
from workers.schema.reasons import Reason
from workers.schema.triage import Job, ReportedFailure
from workers.verdict import own_result
from workers.verdict.design import design_of_a_pass
from workers.verdict.failure import NUMERIC_CHECK, Failure
from workers.verdict.judge import Judge, compiles_unrecorded, error_in_eager
from workers.verdict.same_failure import FEWEST_WORDS, is_another_error, message_contains, words_of
from workers.verdict.shown import contradicted_line
from workers.verdict.tie import is_the_reported_error

# With 99% certainty, 12 seeds find a failure of one run in three, and 90 find one of one run in twenty.
SEEDS, SEEDS_IF_INTERMITTENT = 12, 90
# A slow script is spared some seeds, but `not-reproduced` takes at least so many passes.
FEWEST_PASSES, FEWEST_PASSES_IF_INTERMITTENT = 2, 20


def own_mistake(
    observation: Observation, reported: ReportedFailure | None, bug: Failure | None = None
) -> Error | None:
    """Return the error that the script raises without torch.compile, if that is what the reporter saw.

    `bug` is the failure of a compiled call that eager got through, if there is one.
    """
    plain = error_in_eager(observation)
    compiled = observation.compiled.error if observation.compiled else None
    if not plain or not compiled:
        return None
    if bug:
        # The compiler traces the backward pass early, and so meets an error that eager meets later.
        early = bug.error and bug.kind == "error" and len(words_of(plain.message)) >= FEWEST_WORDS
        return plain if early and message_contains(compiled.message, plain.message) else None
    if plain.script_line != compiled.script_line or is_another_error(plain, compiled):
        return None
    if plain.type == "AssertionError" and compiled.call is None:
        # Only an assertion on numbers counts. Any other, such as on a count of graphs, may need the compiler.
        complained = reported and (reported.kind == "wrong-result" or reported.type == "AssertionError")
        same = plain.user_line == compiled.user_line and NUMERIC_CHECK.search(plain.traceback)
        return plain if complained and same else None
    if reported is None:
        return plain if compiled.call is not None else None
    named = reported.kind == "error" and (reported.type or reported.message)
    return plain if named and any(is_the_reported_error(e, reported) for e in (plain, compiled)) else None


def broken_contract(observation: Observation, failure: Failure | None) -> BrokenContract | None:
    """Return how the script's custom op breaks its schema or fake kernel, if that can explain the failure."""
    contract = observation.broken_contract
    if not (contract and failure and failure.kind in ("error", "wrong-result", "crash")):
        return None
    if failure.kind == "error" and failure.error and failure.error.stage == "dynamo":
        # Dynamo only calls the op's fake kernel, whose result may upset a later op.
        is_named = contract.operator.replace("::", ".") in failure.error.message.replace("::", ".")
        return contract if is_named or "TorchRuntimeError" in failure.error.chain else None
    return contract  # the later layers rely on all that the op declares


def doubt_about(observation: Observation, judge: Judge) -> Reason | None:
    """Return why this trial doesn't show that the reported failure is absent, or None if it does."""
    outcome, why = judge.outcome(observation)
    if outcome != "good":
        return why
    if observation.test:
        return None if own_result.compiles(observation.compiled) else Reason("never-called")
    eager = observation.eager or Run(ended="finished")
    compiled = observation.compiled or Run(ended="finished")
    if compiles_unrecorded(observation):
        return Reason("unrecorded")
    if "missing package" in eager.asked:
        return Reason("passes-lacking-package")
    if "templates" in compiled.skipped_for_gpu:
        return Reason("gpu-skips-templates")
    if "skip" in eager.asked:
        return Reason("test-skipped")
    if compiled.traces == compiled.calls > 0 and judge.looking_for not in ("error", "crash", "hang"):
        return Reason("incomparable")  # it traces, and never calls the result
    if judge.looking_for == "recompile" and compiled.graphs > 1 + EXPECTED_RECOMPILES:
        return Reason("many-graphs", str(compiled.graphs))
    return _unexplained_difference(observation) if judge.looking_for in (None, "wrong-result") else None


def _unexplained_difference(observation: Observation) -> Reason | None:
    comparison, compiled = observation.comparison, observation.compiled
    # Rounding explains no loss of exactness if eager has nothing to round, or eager's own kernels ran.
    has_eagers_kernels = compiled is not None and compiled.backends == ["eager"]
    if comparison and comparison.is_less_exact and (has_eagers_kernels or comparison.eager_error == 0):
        return Reason("borderline")
    if observation.prints_show_rounding:
        return None
    if observation.side_effects and not observation.check:
        return Reason("side-effect")
    # Prints may differ by rounding, so they raise a doubt only where all results are identical.
    if observation.prints_differ and comparison and comparison.result == "identical":
        return Reason("prints-differ")
    return None


def shown_but_not_seen(job: Job, passes: list[Observation]) -> str | None:
    """Return an error or a line of output that the issue shows, and that these passing trials don't give.

    The reporter then ran something else than we did, so our passes can't clear their report.
    """
    runs = [seen.compiled for seen in passes if seen.compiled]
    reported, is_explained = job.failure, any(map(design_of_a_pass, passes))
    if line := contradicted_line(job.output, runs, is_of_an_error=is_explained):
        return line
    # An assertion that fails here too, from rounding or random numbers, is accounted for.
    if not reported or any(run.error and is_the_reported_error(run.error, reported) for run in runs):
        return None
    message = (reported.message or "").strip().partition("\n")[0]
    quoted = ": ".join(filter(None, [reported.type, message]))
    return quoted or ("crash" if reported.kind == "crash" else None)
