"""The failures that an observation shows, and whether two of them are the same bug."""

import re
from dataclasses import dataclass

from repro_templates.harness.request import COUNT_OF_GRAPHS
from workers.schema.observation import Comparison, Error, Observation, Run
from workers.schema.triage import Kind, ReportedFailure

# One recompile is how Dynamo learns that a size or a number varies.
EXPECTED_RECOMPILES = 1
# What a runner lacks, under any compiler.
RUNNER_TROUBLE = re.compile(
    r"InvalidCxxCompiler|InvalidBackend|TritonMissing|Python\.h|No space left|[Oo]ut ?[Oo]f ?[Mm]emory"
    r"|MemoryError|allocate memory|Resource temporarily unavailable|start new thread|Read-only file system"
    r"|NoStandInError"
)
# The script meets something missing here or in this release. That is not the reporter's mistake.
MISSING = re.compile(
    r"^(ModuleNotFound|Import|Name|Attribute|NotImplemented|FileNotFound|OS|Permission|Connection|URL)Error"
    r"|^(SystemExit|LocalEntryNotFoundError|OfflineModeIsEnabled)|unexpected keyword|not implemented for"
    r"|CUDA|NVIDIA|\b(cuda|mps|xpu|XPU|MPS|NCCL)\b|environment variable|process group"
)
# Inductor picks layouts, and numpy's generator is traced as torch's: those count once a script shows them.
FIRM_ASPECTS = ("aliasing", "requires_grad", "state")
COUNT = "count of graphs"
# Releases have moved the same refusals from one to the other.
SAME_TYPES = {"UserError": "Unsupported"}
ON_EVERY_STACK = {"forward", "__call__", "wrapper", "inner"}
# The reporter's own names may not be the script's, and a path is no name.
DOTTED_NAME = re.compile(r"(?<![\w./])(?!self\.|__main__\.)[A-Za-z_]\w*(?:\.(?!py\b)[A-Za-z_]\w+)+")
NO_SUBJECT = {"torch", "aten", "ops", "default", "float", "bfloat", "int", "bool"}
NUMERIC_CHECK = re.compile(r"allclose|assert_close|\bequal\(|-likes are not|Not equal to tolerance")


@dataclass(frozen=True)
class Failure:
    kind: Kind
    evidence: str
    error: Error | None = None
    # For the kinds that are no exception: where in the script, and in what way.
    line: int | None = None
    aspect: str | None = None
    # A side effect that the script doesn't stop at. It spoils no pass unless it is the bug.
    incidental: bool = False
    on_the_wrapper: bool = False  # it shows with no compiled call


def failures_in(observation: Observation, looking_for: Kind | None) -> list[Failure]:
    """What goes wrong compiled and not in eager. Breaks, recompiles and hangs count only when looked for."""
    eager, compiled = observation.eager, observation.compiled
    if not eager or not compiled:
        return []
    found = [
        Failure("error", error.traceback, error)
        for error in _errors_of_compiling(observation, eager, compiled)
        if not is_runner_trouble(error)
    ]
    found += _differences(observation, eager, compiled)
    # "Killed" is the kernel's doing when memory runs out.
    if compiled.ended == "crashed" and compiled.signal not in (None, "Killed"):
        evidence = f"{compiled.output[-1000:]}\n{compiled.signal}".strip()
        found.append(Failure("crash", evidence, line=compiled.crash_line, aspect=compiled.signal))
    if looking_for == "hang" and compiled.ended == "timed-out" and eager.ended == "finished":
        found.append(Failure("hang", _account_of_hang(eager, compiled)))
    if looking_for in (None, "wrong-result"):
        found += _side_effects(observation, compiled)
    if looking_for == "graph-break":
        found += [Failure("graph-break", f"Graph break: {why}", aspect=why) for why in compiled.graph_breaks]
    if looking_for == "recompile" and compiled.recompiles > EXPECTED_RECOMPILES:
        evidence = f"One function was compiled {compiled.recompiles + 1} times in {compiled.calls} calls."
        found.append(Failure("recompile", evidence))
    return found


def _account_of_hang(eager: Run, compiled: Run) -> str:
    return (
        f"In eager the script takes {eager.seconds:.1f} s. Compiled, it was stopped at the limit, "
        f"{compiled.limit or 0:.0f} s later. It stood here (most recent call last):\n{compiled.stack}"
    )


def _side_effects(observation: Observation, compiled: Run) -> list[Failure]:
    """None where rounding or random numbers explain what the reporter saw."""
    if observation.prints_show_rounding or is_explained_check(observation):
        return []
    printed = [
        Failure(
            "wrong-result",
            _with_side_effects(effect.detail, observation),
            line=effect.printed_line,
            aspect=effect.aspect,
            incidental=True,
            on_the_wrapper=not compiled.calls,
        )
        for effect in observation.side_effects
        if effect.aspect == "prints"
    ]
    return printed + [
        Failure("wrong-result", effect.detail, line=effect.script_line, aspect=effect.aspect, incidental=True)
        for effect in observation.side_effects
        if effect.aspect in FIRM_ASPECTS
    ]


def _with_side_effects(evidence: str, observation: Observation) -> str:
    return "\n".join(
        [evidence, *(each.detail for each in observation.side_effects if each.aspect != "prints")]
    )


def account_of(comparison: Comparison) -> str:
    notes = [comparison.detail]
    if comparison.fallback_random:
        notes.append(
            "Compared with torch._inductor.config.fallback_random = True, for eager's random numbers."
        )
    if comparison.no_float64 and comparison.aspect == "value" and comparison.compiled_error is None:
        notes.append(f"Judged by its dtypes, as there was no float64 run ({comparison.no_float64}).")
    return "\n".join(notes)


def setup_failures(observation: Observation) -> list[Failure]:
    """What `failures_in` sets aside: errors of the machine, and of the wrapper that torch.compile returns."""
    error = observation.compiled.error if observation.compiled else None
    uncompiled = observation.plain or observation.eager
    sound = uncompiled is not None and uncompiled.ended == "finished"
    return [Failure("error", error.traceback, error)] if error and sound else []


def is_runner_trouble(error: Error) -> bool:
    return bool(RUNNER_TROUBLE.search(" ".join([*error.chain, error.message])))


def is_something_missing(error: Error) -> bool:
    return bool(MISSING.search(f"{error.type}: {error.message}")) or is_runner_trouble(error)


def is_explained_check(observation: Observation) -> bool:
    """Whether the script ended on a check of its own that rounding, or other random numbers, must fail."""
    error = observation.compiled.error if observation.compiled else None
    result = observation.comparison.result if observation.comparison else None
    if observation.check == "random":
        return result in ("identical", "rounding")
    # Not every number can be handed to an eager run. Then torch's own words for a numeric check must do.
    is_numeric = (
        observation.check != "compiler"
        and is_own_check(error)
        and error
        and NUMERIC_CHECK.search(error.traceback)
    )
    return result == "rounding" and bool(observation.check == "rounding" or is_numeric)


def is_own_check(error: Error | None) -> bool:
    if error is None or error.stage != "script":
        return False
    return error.type in ("AssertionError", "SystemExit") or (error.user_code or "").startswith("raise ")


def _ending_error(eager: Run, compiled: Run) -> Error | None:
    """The error that ended the compiled run outside any compiled call, at a line that eager got past."""
    error = compiled.error
    if not error or error.call is not None or compiled.refused:
        return None
    if eager.error and not (eager.error.script_line or 0) > (error.script_line or 0):
        return None
    return error


def _errors_of_compiling(observation: Observation, eager: Run, compiled: Run) -> list[Error]:
    in_eager = {error.call: error.type for error in eager.call_errors}
    errors = [e for e in compiled.call_errors if e.call not in in_eager and (e.call or 0) < eager.calls]
    # The script catches eager's exception, and compiling has turned it into one that ends the run.
    last = compiled.error
    if last and eager.ended == "finished" and in_eager.get(last.call, last.type) != last.type:
        errors.append(last)
    ending = _ending_error(eager, compiled)
    is_the_scripts = is_own_check(ending) or observation.check in ("rounding", "random", "unsteady")
    if ending and not is_the_scripts and ending.type != "SystemExit":
        errors.append(ending)
    return errors + (compiled.swallowed if eager.ended == "finished" else [])


def _differences(observation: Observation, eager: Run, compiled: Run) -> list[Failure]:
    comparison, ending = observation.comparison, _ending_error(eager, compiled)
    # Compiled code may well run where eager lacks a kernel for this device.
    if comparison and comparison.aspect == "exception" and any(map(is_something_missing, eager.call_errors)):
        return []
    if comparison and comparison.result == "different":
        return [
            Failure("wrong-result", account_of(comparison), ending, comparison.script_line, comparison.aspect)
        ]
    if ending and is_own_check(ending) and COUNT_OF_GRAPHS.search(ending.user_code or ""):
        kind: Kind = "graph-break" if compiled.graph_breaks else "recompile"
        return [Failure(kind, ending.traceback, ending, ending.user_line, COUNT)]
    # The script checks something beside the values, such as a global or a stride.
    exact = comparison and comparison.result == "identical" and not compiled.call_errors
    if (
        ending
        and is_own_check(ending)
        and (observation.check == "compiler" or (exact and not observation.check))
    ):
        evidence = _with_side_effects(ending.traceback, observation)
        return [Failure("wrong-result", evidence, ending, ending.user_line, "check")]
    # Or something of the wrapper that torch.compile returns, which the eager run has too.
    error, plain = compiled.error, observation.plain
    is_shared = error and eager.error and is_own_check(error) and eager.error.user_line == error.user_line
    if error and is_shared and plain and plain.ended == "finished":
        return [
            Failure("wrong-result", error.traceback, error, error.user_line, "check", on_the_wrapper=True)
        ]
    return []


def same_bug(one: Failure, other: Failure) -> bool:
    if one.kind != other.kind:
        return False
    if one.kind == "error" and one.error and other.error:
        return _same_error(one.error, other.error)
    if one.kind == "graph-break" and one.aspect != COUNT:
        return says_the_same(one.aspect or "", other.aspect or "")
    return (one.line, one.aspect) == (other.line, other.aspect)


def is_alike(one: Failure, other: Failure) -> bool:
    """Another script has other lines, so only the kind and the words can be compared."""
    if one.kind == other.kind == "error" and one.error and other.error:
        return one.error.type == other.error.type and says_the_same(one.error.message, other.error.message)
    return (one.kind, one.aspect) == (other.kind, other.aspect)


def _same_error(one: Error, other: Error) -> bool:
    place = [(e.stage, SAME_TYPES.get(e.type, e.type), e.script_line, e.user_line) for e in (one, other)]
    if place[0] != place[1]:
        return False
    if one.library_function != other.library_function:
        return _has_moved(one, other) and says_the_same(one.message, other.message)
    if one.stage == "dynamo" and one.user_line != one.script_line:
        return True
    # With no traced line, every failure of a whole graph has this place. Something more must agree.
    return says_the_same(one.message, other.message) or (
        one.raised_in == other.raised_in and one.type not in ("RuntimeError", "Unsupported")
    )


def _has_moved(one: Error, other: Error) -> bool:
    """Whether a library has only renamed the function, or folded it into its caller."""
    if one.library_code and one.library_code == other.library_code and not one.library_code.endswith("("):
        return True
    return any(
        caller.library_function in set(helper.library_callers) - ON_EVERY_STACK
        for caller, helper in ((one, other), (other, one))
    )


def is_the_reported(failure: Failure, reported: ReportedFailure | None) -> bool:
    if reported is None:
        return True
    if failure.aspect == COUNT:
        return reported.type == "AssertionError" or reported.kind == failure.kind
    if reported.kind == "graph-break" and failure.error:
        return failure.error.type == "Unsupported"  # a graph break under fullgraph=True
    if reported.kind == "graph-break" == failure.kind and reported.message:
        return says_the_same(reported.message, failure.evidence)
    if reported.kind != "error":
        return failure.kind == reported.kind
    if not (reported.type or reported.message):
        return failure.kind in ("error", "crash", "wrong-result")
    return failure.error is not None and is_the_reported_error(failure.error, reported)


def is_in_the_reported_place(failure: Failure, reported: ReportedFailure | None) -> bool:
    """A changed script may fail for a reason of its own, so the traceback must not speak against it."""
    error = failure.error
    if not (error and reported):
        return True
    places = [(reported.library_function, error.library_function)]
    places += [] if _words(reported.message or "") else [(reported.raised_in, error.raised_in)]
    return all(theirs == ours for theirs, ours in places if theirs and ours)


def is_the_reported_error(error: Error, reported: ReportedFailure) -> bool:
    same_type = reported.type in error.chain
    if not _words(reported.message or ""):
        return same_type
    if reported.type == "Unsupported" and not _refuses_the_same(reported.message or "", error):
        return False
    if says_the_same(reported.message or "", error.message):
        return True
    # Releases reword a message, but Dynamo names the very line that it was tracing.
    traced = error.stage == "dynamo" and error.user_line != error.script_line
    return same_type and (traced or is_own_check(error)) and (reported.line or "?") == error.user_code


def _refuses_the_same(message: str, error: Error) -> bool:
    """Dynamo's refusals share their boilerplate, and often a line. A dotted name in one is its subject."""
    sentence = re.split(r"\. |\n", message.strip()[:300])[0]
    subjects = _words(" ".join(DOTTED_NAME.findall(sentence))) - NO_SUBJECT
    return not subjects or bool(subjects & _words(f"{error.message} {error.library_code}"))


def says_the_same(one: str, other: str) -> bool:
    """Whether most words of one's opening are in the other; numbers and addresses drift."""
    opening = _words(one.strip().partition("\n")[0][:300]) or _words(one)
    if not opening:
        return not _words(other)
    return len(opening & _words(other[:2000])) >= 0.7 * len(opening)


def _words(text: str) -> set[str]:
    return set(re.findall(r"[a-z][a-z_]{2,}", re.sub(r"0x\w+|/\S+/\S+", "", text.lower())))
