"""Finds the failures in a trial's observation: what went wrong compiled, and not in eager."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from repro_templates.harness.request import COUNT_OF_GRAPHS, COUNT_OF_OPS
from workers.schema.kinds import KINDS, RECOMPILE_ERRORS, Kind, last_recompile
from workers.schema.observation import (
    WRAPPER,
    Comparison,
    CompileEvent,
    Error,
    Observation,
    Run,
    TorchAdvice,
    TracedLine,
)
from workers.schema.reasons import Reason
from workers.script.substitutes import missing_package

# Errors that come from the runner's machine, not from torch or the script.
RUNNER_TROUBLE = re.compile(
    r"InvalidCxxCompiler|InvalidBackend|TritonMissing|Python\.h|No space left|[Oo]ut ?[Oo]f ?[Mm]emory"
    r"|MemoryError|[Cc]an(?:no|')t allocate memory"
    r"|Resource temporarily unavailable|start new thread|Read-only file system|Permission denied"
    r"|CUDA_HOME|libcuda\.so|cannot find -lcuda|\bcuda(_runtime)?\.h: No such file|GPUTooOldForTriton"
    r"|too old to be supported by the triton|compiled with different CUDA (major )?versions"
    r"|NoStandInError|No module named 'onnx"
)
# Errors for something that this machine or release lacks. They are never the reporter's mistake.
MISSING = re.compile(
    r"^(ModuleNotFound|Import|Name|Attribute|NotImplemented|FileNotFound|OS|Permission|Connection|URL)Error"
    r"|^(SystemExit|LocalEntryNotFoundError|OfflineModeIsEnabled)|unexpected keyword|not implemented for"
    r"|CUDA|NVIDIA|\b(cuda|mps|xpu|XPU|MPS|NCCL)\b|environment variable|process group"
)
# Export forbids some uses, and a program refuses sizes beyond the bounds that it was given.
EXPORT_REFUSES = re.compile(
    r"Expected input at |Guard failed: |Expecting `args` to be a tuple"
    r"|Unable to call ExportedProgram directly|Calling (train|eval)\(\) is not"
)
NO_GPU = re.compile(r"NVIDIA driver|CUDA driver|re-initialize CUDA|not compiled with CUDA|No CUDA GPUs")
# These side effects must always match eager's. Strides and numpy's generator may differ by design.
FIRM_ASPECTS = ("aliasing", "requires_grad", "state")
COUNT = "count of graphs"
NUMERIC_CHECK = re.compile(r"allclose|assert_close|\bequal\(|-likes are not|Not equal to tolerance")


@dataclass(frozen=True)
class Failure:
    """One thing that went wrong under the compiler in one trial."""

    kind: Kind
    evidence: str
    error: Error | None = None
    # For a failure that is not an exception: the script's line, and what differs or which signal came.
    line: int | None = None
    aspect: str | None = None
    # True for a side effect that doesn't stop the script. The trial still passes, unless this is the bug.
    incidental: bool = False
    on_the_wrapper: bool = False  # it comes from the object that torch.compile returns, not from a graph
    event: CompileEvent | None = None  # the graph break or the failed guard
    lost_error: Error | None = None  # what eager raises in this call, and compiled doesn't
    wrong_values: Sequence[str] = ()  # the paths of the call's wrong results, if they are few

    @property
    def place(self) -> TracedLine | None:
        source = self.event or self.error
        return source.place if source else None

    @property
    def advice(self) -> TorchAdvice | None:
        source = self.event or self.error
        return source.advice if source else None


def failures_in(observation: Observation, looking_for: Kind | None) -> list[Failure]:
    """Return what went wrong compiled and not in eager.

    Graph breaks, recompiles and hangs count only if they are the kind that is looked for.
    """
    eager, compiled = observation.eager, observation.compiled
    if compiled and observation.test:
        return [] if obstacle_to_test(observation) else _failures_of_a_test(compiled)
    if not eager or not compiled:
        return []
    found = [
        _failure_of(error, compiled)
        for error in _errors_of_compiling(observation, eager, compiled)
        if not (is_runner_trouble(error) or is_refused_by_export(error, compiled))
    ]
    if (
        last := eager.uncovered_call
    ) is not None:  # from this call on, an exported program's inputs are out of range
        return [each for each in found if each.error and _is_before(each.error.call, last)]
    found += _differences(observation, eager, compiled)
    # "Killed" is the kernel's doing when memory runs out.
    if compiled.ended == "crashed" and compiled.signal not in (None, "Killed"):
        evidence = f"{compiled.output[-1000:]}\n{compiled.signal}".strip()
        found.append(Failure("crash", evidence, line=compiled.crash_line, aspect=compiled.signal))
    if looking_for in (None, "wrong-result"):
        found += _side_effects(observation, compiled)
    if looking_for and (detect := KINDS[looking_for].detect):
        found += [
            Failure(
                looking_for, each.evidence, aspect=each.aspect, incidental=each.incidental, event=each.event
            )
            for each in detect(eager, compiled)
        ]
    return found


def _is_before(call: int | None, other: int) -> bool:
    return call is not None and 0 <= call < other


def _failure_of(error: Error, compiled: Run) -> Failure:
    if error.type in RECOMPILE_ERRORS:
        return Failure("recompile", error.traceback, error, aspect="refused", event=last_recompile(compiled))
    return Failure("error", error.traceback, error, on_the_wrapper=not compiled.calls)


def _side_effects(observation: Observation, compiled: Run) -> list[Failure]:
    """Return differences in prints, aliasing and state, unless rounding or random numbers explain them."""
    if observation.prints_show_rounding or is_explained_check(observation):
        return []
    printed = [
        Failure(
            "wrong-result",
            _with_side_effects(effect.detail, observation),
            line=effect.printed_line,
            aspect=effect.aspect,
            incidental=True,
            on_the_wrapper=effect.is_the_wrappers or not compiled.calls,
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
        [evidence, *(effect.detail for effect in observation.side_effects if effect.aspect != "prints")]
    )


def account_of(comparison: Comparison) -> str:
    """Describe how the compiled results differ from eager's, and how they were compared."""
    notes = [comparison.detail]
    if comparison.fallback_random:
        notes.append(
            "Compared with torch._inductor.config.fallback_random = True, for eager's random numbers."
        )
    if comparison.no_float64 and comparison.aspect == "value" and comparison.compiled_error is None:
        notes.append(f"Judged by its dtypes, as there was no float64 run ({comparison.no_float64}).")
    return "\n".join(notes)


def setup_failures(observation: Observation) -> list[Failure]:
    """Return the error that ended the compiled run, even if `failures_in` puts it down to the machine."""
    error = observation.compiled.error if observation.compiled else None
    uncompiled = observation.plain or observation.eager
    sound = uncompiled is not None and uncompiled.ended == "finished"
    return [Failure("error", error.traceback, error)] if error and sound else []


def is_runner_trouble(error: Error) -> bool:
    """Tell whether the error comes from our machine, such as a full disk or a missing C++ compiler."""
    return bool(RUNNER_TROUBLE.search(" ".join([*error.chain, error.message])))


def is_refused_by_export(error: Error | None, compiled: Run) -> bool:
    return bool(error and "export" in compiled.backends and EXPORT_REFUSES.match(error.message))


def is_something_missing(error: Error) -> bool:
    """Tell whether the error may come from a package, file, device or API that this cell lacks."""
    return bool(MISSING.search(f"{error.type}: {error.message}")) or is_runner_trouble(error)


def is_explained_check(observation: Observation) -> bool:
    """Tell whether the script's own assertion failed only because of rounding or other random numbers."""
    error = observation.compiled.error if observation.compiled else None
    result = observation.comparison.result if observation.comparison else None
    if observation.check == "random":
        return result in ("identical", "rounding")
    # Where the harness couldn't replay the check in eager, we go by whether it calls `allclose` or the like.
    is_numeric = (
        observation.check != "compiler"
        and is_own_check(error)
        and error
        and NUMERIC_CHECK.search(error.traceback)
    )
    return result == "rounding" and bool(observation.check == "rounding" or is_numeric)


def is_own_check(error: Error | None) -> bool:
    """Tell whether the script raised the error itself, by `assert`, `raise` or `sys.exit`."""
    if error is None or error.stage != "script":
        return False
    return error.type in ("AssertionError", "SystemExit") or (error.user_code or "").startswith("raise ")


def checks_a_count(error: Error | None) -> bool:
    """Tell whether the error is a failed assertion on a number of graphs or ops, which eager can't check."""
    code = (error.user_code or "") if error and is_own_check(error) else ""
    return bool(COUNT_OF_OPS.search(code) or COUNT_OF_GRAPHS.search(code))


def _ending_error(eager: Run, compiled: Run) -> Error | None:
    """Return the error that ended the compiled run outside any compiled call, if eager got past that line."""
    error = compiled.error
    if not error or error.call is not None or compiled.refused:
        return None
    if eager.error and not (eager.error.script_line or 0) > (error.script_line or 0):
        return None
    return error


def _errors_of_compiling(observation: Observation, eager: Run, compiled: Run) -> list[Error]:
    """Return the compiled run's errors that the eager run doesn't have, swallowed ones included."""
    in_eager = {error.call: error.type for error in eager.call_errors}
    errors = [e for e in compiled.call_errors if e.call not in in_eager and (e.call or 0) < eager.calls]
    errors += [e for e in compiled.call_errors if _is_refused_before_the_gpu(e, eager)]
    # The script catches eager's exception, and compiling has turned it into one that ends the run.
    last = compiled.error
    if last and eager.ended == "finished" and in_eager.get(last.call, last.type) != last.type:
        errors.append(last)
    ending = _ending_error(eager, compiled)
    is_the_scripts = is_own_check(ending) or observation.check in ("rounding", "random", "unsteady")
    if ending and not is_the_scripts and ending.type != "SystemExit":
        errors.append(ending)
    elif last and _is_the_wrappers(last, observation):
        errors.append(last)
    return errors + (compiled.swallowed if eager.ended == "finished" else [])


def _is_the_wrappers(error: Error, observation: Observation) -> bool:
    """Tell whether the error comes from the object that torch.compile returns.

    The message must name torch's wrapper, or it might come from the harness's own.
    """
    is_named = WRAPPER in error.message and not is_own_check(error)
    return observation.passes_unwrapped and is_named and error.call is None


def _is_refused_before_the_gpu(error: Error, eager: Run) -> bool:
    """Tell whether Dynamo failed to trace a line that eager can't run for lack of a GPU."""
    return error.stage == "dynamo" and any(
        (missed.call, missed.user_line) == (error.call, error.user_line)
        and NO_GPU.search(missed.message)
        and not NO_GPU.search(error.message)
        for missed in eager.call_errors
    )


def _differences(observation: Observation, eager: Run, compiled: Run) -> list[Failure]:
    """Return the wrong result that the comparison with eager shows, or that the script's own check does."""
    comparison, ending = observation.comparison, _ending_error(eager, compiled)
    # Compiled code may well run where eager lacks a kernel for this device.
    if comparison and comparison.aspect == "exception" and any(map(is_something_missing, eager.call_errors)):
        return []
    if comparison and comparison.result == "different":
        lost = next((error for error in eager.call_errors if error.call == comparison.call), None)
        line, aspect = comparison.script_line, comparison.aspect
        failure = Failure("wrong-result", account_of(comparison), ending, line, aspect, lost_error=lost)
        return [replace(failure, wrong_values=comparison.wrong_values)]
    is_split = compiled.graph_breaks or compiled.graphs != 1
    if ending and is_split and is_own_check(ending) and COUNT_OF_GRAPHS.search(ending.user_code or ""):
        kind: Kind = "graph-break" if compiled.graph_breaks or not compiled.graphs else "recompile"
        return [Failure(kind, ending.traceback, ending, ending.user_line, COUNT)]
    if checks_a_count(ending):
        return []
    # The script checks something beside the values, such as a global or a stride.
    exact = comparison and comparison.result == "identical" and not compiled.call_errors
    if (
        ending
        and is_own_check(ending)
        and (observation.check == "compiler" or (exact and not observation.check))
    ):
        evidence = _with_side_effects(ending.traceback, observation)
        return [Failure("wrong-result", evidence, ending, ending.user_line, "check")]
    # The check may be about the wrapper that torch.compile returns, which the eager run has too.
    error = compiled.error
    is_shared = error and eager.error and is_own_check(error) and eager.error.user_line == error.user_line
    if error and is_shared and observation.passes_unwrapped:
        return [
            Failure("wrong-result", error.traceback, error, error.user_line, "check", on_the_wrapper=True)
        ]
    return []


def _failures_of_a_test(run: Run) -> list[Failure]:
    """Return whatever ended a project's test. It has its own assertions, so there is no eager run."""
    if run.ended == "crashed":
        evidence = f"{run.output[-1000:]}\n{run.signal or ''}".strip()
        return [Failure("crash", evidence, line=run.crash_line, aspect=run.signal)]
    if run.error and checks_numbers(run.error):
        return [Failure("wrong-result", run.error.traceback, run.error, run.error.user_line, "check")]
    return [Failure("error", run.error.traceback, run.error)] if run.error else []


def checks_numbers(error: Error) -> bool:
    return error.type == "AssertionError" and bool(NUMERIC_CHECK.search(error.traceback))


def obstacle_to_test(observation: Observation) -> Reason | None:
    """Return why this run of a project's test is neither a pass nor a failure."""
    run, test = observation.compiled, observation.test
    assert run and test
    error = run.error
    obstacles: list[tuple[object, Reason]] = [
        (test.unbuilt, Reason("needs-build", test.unbuilt or "")),
        (test.not_found, Reason("no-such-test", test.not_found or "")),
        (test.skipped, Reason("skipped", test.skipped or "")),
        (run.ended == "timed-out", Reason("time-limit")),
        (run.signal == "Killed", Reason("killed")),
        (run.refused and test.is_changed, Reason("arguments-refused")),
        (missing_package(run), Reason("missing-package", missing_package(run) or "")),
        (error and error.lacks_the_network, Reason("no-network")),
        (error and NO_GPU.search(error.message), Reason("uses-gpu")),
        (error and is_runner_trouble(error), Reason("runner-lacks-backend")),
    ]
    return next((reason for holds, reason in obstacles if holds), None)
