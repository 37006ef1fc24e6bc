"""What the harness reports about one trial. It is untrusted, so every field is typed and capped."""

import re
from typing import Annotated, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    SerializationInfo,
    field_serializer,
    field_validator,
)

from repro_templates.harness.request import MOST_EVENTS, MOST_WRONG_VALUES, TRACE_BYTES
from workers.schema.reasons import NotRun

Name = Annotated[str, Field(max_length=300)]
Text = Annotated[str, Field(max_length=8000)]
Identifier = Annotated[str, Field(max_length=100, pattern=r"^\w+$")]
TorchModule = Annotated[str, Field(max_length=100, pattern=r"^torch[\w.]*$")]
# It is pasted into generated code, so only a dotted name is allowed.
ConfigName = Annotated[
    str,
    Field(
        pattern=r"^torch\.(_dynamo\.|_inductor\.|_functorch\.|fx\.experimental\._)config(\.[a-z_][a-z_0-9]{0,50}){1,2}$"
    ),
]
PackageFile = Annotated[str, Field(max_length=300, pattern=r"^[A-Za-z0-9_]+(/[A-Za-z0-9_-]+)+\.py$")]
BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
WRAPPER = "OptimizedModule"  # the class that torch.compile wraps a module in
# The function and the number of its compilation come before a guard, and its origin after it.
AROUND_A_GUARD = re.compile(r"^\S+: (?:\d+/\d+: )?|  #.*")
# The exception classes that a failed download raises.
NO_NETWORK = {
    "gaierror",
    "URLError",
    "ConnectionError",
    "ConnectError",
    "OfflineModeIsEnabled",
    "LocalEntryNotFoundError",
}
# Where an exception came from: the script itself, Dynamo's tracing, the backend, or the compiled code.
Stage = Literal["script", "dynamo", "backend", "runtime"]


class Observed(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Frame(Observed):
    file: Name  # relative to site-packages, such as torch/_dynamo/exc.py
    line: NonNegativeInt
    function: Name


class TracedLine(Observed):
    """The innermost line that Dynamo was tracing or guarding. A line outside torch is preferred."""

    package: Identifier | None = None  # None if the line is in the script
    function: Name  # includes the class, if the source shows one
    code: Name


class TorchAdvice(Observed):
    """The advice in torch's message about unsupported code or a graph break."""

    explanation: Name | None = None
    hint: Literal["bug", "supportable", "fundamental"] | None = None  # how Dynamo's hint classifies the case
    # The config options that the message suggests, each with its value if one is given.
    settings: dict[ConfigName, bool | None] = Field(default={}, max_length=3)


class Error(Observed):
    """An exception that was raised during a run."""

    stage: Stage
    # The class names, from the exception that was raised to the innermost one that it wraps.
    chain: list[Name] = Field(min_length=1, max_length=10)
    message: Text = ""  # the innermost exception's message
    script_line: int | None = None  # the outermost line of the script on the stack
    # The innermost line of the script, including the frames that Dynamo was tracing.
    user_line: int | None = None
    calling_line: int | None = None  # the innermost line of the script outside the compiled call
    # All script lines on the stack, outermost first.
    script_lines: list[int] = Field(default=[], max_length=20)
    causes: list[Name] = Field(default=[], max_length=10)  # the classes of its `__cause__` and `__context__`
    user_code: Name | None = None  # the text of `user_line`
    user_function: Name | None = None  # the function that contains `user_line`
    library_function: Name | None = None  # the innermost traced function outside the script and torch
    library_code: Name | None = None  # the text of the line that was traced in that function
    library_callers: list[Name] = Field(default=[], max_length=10)  # the traced functions that led to it
    libraries: list[Name] = Field(default=[], max_length=10)  # the packages on the stack, innermost first
    # The package of each traced library frame, innermost first.
    traced_packages: list[Name] = Field(default=[], max_length=10)
    place: TracedLine | None = None
    advice: TorchAdvice | None = None
    raised_in: Name | None = None  # the function that raised the innermost exception
    is_the_compilers: bool = False  # the compiler raised it while none of the script's code was running
    frames: list[Frame] = Field(default=[], max_length=20)  # the frames inside torch, innermost first
    call: NonNegativeInt | None = None  # the index of the compiled call that raised it, from 0
    traceback: Text = ""

    @property
    def type(self) -> str:
        return self.chain[-1]

    @property
    def lacks_the_network(self) -> bool:
        return bool(NO_NETWORK & {*self.chain, *self.causes})

    @property
    def has_traced_line(self) -> bool:
        """Return whether Dynamo's error names a line that it was tracing, and not only the compiled call."""
        calling_line = self.calling_line or self.script_line
        is_outside_torch = self.place is not None and self.place.package != "torch"
        return self.stage == "dynamo" and (is_outside_torch or self.user_line != calling_line)


class CompileEvent(Observed):
    kind: Literal["graph-break", "recompile"]
    line: int | None = None  # the line in the script
    reason: Name
    place: TracedLine | None = None
    advice: TorchAdvice | None = None

    @property
    def summary(self) -> str:
        """The reason. For a recompile that is the guard alone, without what torch logs around it."""
        return AROUND_A_GUARD.sub("", self.reason).strip() if self.kind == "recompile" else self.reason


class MissingName(Observed):
    """Where a name that the script lacks was found. It becomes code, so it holds only identifiers."""

    name: Identifier
    wanted_in: TorchModule | None = None  # the module in which the script looked for it
    # The module in which it was found.
    module: Annotated[str, Field(max_length=100, pattern=r"^[A-Za-z_][A-Za-z0-9_.]*$")]
    found: Identifier  # its name in that module
    is_a_module: bool = False  # it is a module, and only needs to be imported


class Cost(Observed):
    """The measurements of a timed run."""

    # For one call of each compiled function, plus a backward pass.
    call_seconds: NonNegativeFloat | None = None
    compile_seconds: NonNegativeFloat = 0
    peak_bytes: NonNegativeInt = 0  # the peak memory, above what was in use when the script started
    nodes: NonNegativeInt | None = None
    kernels: NonNegativeInt | None = None
    guards: NonNegativeInt | None = None


class Run(Observed):
    """One run of the script, in one process."""

    ended: Literal["finished", "raised", "crashed", "timed-out"]
    error: Error | None = None  # the exception that ended the run
    missing_name: MissingName | None = None
    refused: bool = False  # whether that exception was torch.compile rejecting its arguments
    seconds: NonNegativeFloat = 0
    limit: NonNegativeFloat | None = None  # the time limit in seconds, if the run timed out
    stack: Text = ""  # the stack at the moment when it timed out
    signal: Name | None = None  # the signal that killed it, if it crashed
    crash_line: int | None = None  # the line of the script at which it crashed
    calls: NonNegativeInt = 0  # the number of calls to compiled functions
    # The exceptions from those calls, including any that the script caught.
    call_errors: list[Error] = Field(default=[], max_length=10)
    swallowed: list[Error] = Field(default=[], max_length=10)  # errors hidden by `suppress_errors`
    traces: NonNegativeInt = 0  # how many of the calls return a program, as torch.export does
    graphs: NonNegativeInt = 0
    recompiles: NonNegativeInt = 0
    graph_breaks: list[Name] = Field(default=[], max_length=20)
    events: list[CompileEvent] = Field(default=[], max_length=MOST_EVENTS)
    cost: Cost | None = None
    backends: list[Name] = Field(default=[], max_length=10)
    # This and the next three say whether any call of torch.compile asked for that option.
    fullgraph: bool = False
    dynamic: bool = False
    cudagraphs: bool = False
    autotunes: bool = False
    forced: bool = False  # whether the override's arguments were injected into a call of torch.compile
    unrecorded: bool = False  # whether it compiled something that `calls` misses, such as in a subprocess
    uncovered_call: int | None = None  # the index of a call that fails only because its trace was out of date
    traced_whole: bool = False  # whether Dynamo traced every frame through to its `return`
    # The first line of each function of the script that Dynamo traced.
    traced_functions: list[int] = Field(default=[], max_length=MOST_EVENTS)
    used_gpu: bool = False  # whether it used a GPU, or tried to
    # Set for the eager run only: it used no random number that it didn't seed, and no thread, clock or GPU.
    is_deterministic: bool = False
    # Set for the eager run only: a checksum of what its calls returned.
    checksum: NonNegativeInt | None = None
    # What Inductor skipped on this GPU model: max-autotune's templates, or a frame that uses bfloat16.
    skipped_for_gpu: list[Literal["templates", "frame"]] = Field(default=[], max_length=2)
    # What the script checked at run time, such as `is_compiling()` or whether there is a GPU. `skip` means
    # that it skipped one of its tests.
    asked: list[Literal["compiling", "tracing", "counters", "gpu", "missing package", "skip"]] = Field(
        default=[], max_length=6
    )
    # Each time that the override's compiler subsystem was applied, in order.
    applications: list[Name] = Field(default=[], max_length=2000)
    stand_ins: list[Name] = Field(default=[], max_length=20)  # the models that were replaced or shrunk
    output: Text = ""

    @property
    def asks_if_compiled(self) -> bool:
        return bool({"compiling", "tracing"} & set(self.asked))

    @property
    def counts(self) -> dict[str, int]:
        counted = (self.cost or Cost()).model_dump(include={"nodes", "kernels", "guards"}, exclude_none=True)
        return {"graphs": self.graphs, **counted}


class Comparison(Observed):
    """How the compiled results compare with eager's. With `shapes-only`, no values were compared."""

    result: Literal["identical", "rounding", "shapes-only", "unclear", "different"]
    script_line: int | None = None
    call: NonNegativeInt | None = None
    is_pure: bool = False  # whether no call draws random numbers, and none up to this one mutates state
    subject: Name | None = None  # the path of the value that differs, such as `result[0]`
    # The paths of all that call's wrong values, if they are few.
    wrong_values: list[Name] = Field(default=[], max_length=MOST_WRONG_VALUES)
    aspect: Literal["value", "shape", "dtype", "structure", "exception"] | None = None
    detail: Text = ""
    # This and the next are the largest errors against the float64 run.
    eager_error: NonNegativeFloat | None = None
    compiled_error: NonNegativeFloat | None = None
    no_float64: Name | None = None  # why the float64 run gave no result, if it was needed
    fallback_random: bool = False  # whether the values come from a second run with `fallback_random` set

    @property
    def is_less_exact(self) -> bool:
        """Return whether compiled is far further from float64 than eager, though perhaps within tolerance."""
        return (self.compiled_error or 0) > 10 * (self.eager_error or 0)


class SideEffect(Observed):
    """A difference from eager that isn't in a call's values, such as aliasing or a printed line."""

    aspect: Literal["aliasing", "requires_grad", "strides", "state", "generator", "prints"]
    script_line: int | None = None
    call: NonNegativeInt | None = None
    subject: Name | None = None  # the path of the value that differs
    printed_line: int | None = None
    # Whether the wrapper that torch.compile returns causes this printed line, even with nothing compiled.
    is_the_wrappers: bool = False
    detail: Text = ""


class BrokenContract(Observed):
    """A custom op in the script that doesn't do what its schema or its fake kernel declares."""

    operator: Name
    detail: Text


class ReproducerRun(Observed):
    """A run of the reproducer in a new process, without the harness."""

    exit_status: int | None = Field(default=None, ge=-64, le=255)  # None if it timed out
    output: Text = ""


class ResultOfTest(Observed):
    """The result of one test under plain pytest. A file that can't be collected counts as one failed test."""

    # Relative to the checkout's root. It is "." if pytest itself can't start.
    id: Annotated[str, Field(max_length=2000)]
    outcome: Literal["passed", "failed", "skipped", "timed-out"]  # an expected failure counts as skipped
    compiles: bool = False  # whether it traced anything, or ran a compiled graph
    type: Name | None = None  # the class of the innermost exception, or the signal that killed it
    message: Name = ""  # the first line of the exception's message, or the reason for the skip
    seconds: NonNegativeFloat = 0


class Survey(Observed):
    """The results of running many of a project's tests once, under plain pytest."""

    results: list[ResultOfTest] = []
    is_complete: bool = True  # False if the time limit or the output limit was reached first


class RunOfTest(Observed):
    """Details of a trial that ran a project's test. It has no eager run, as the test judges itself."""

    skipped: Name | None = None  # the reason for the skip, if none of the selected tests ran
    not_found: Name | None = None  # pytest's message, if it found no such test or rejected its options
    unbuilt: Name | None = None  # the project's compiled extension that could not be imported
    is_changed: bool = False  # whether an override, an edit or a patch was applied


class Observation(Observed):
    """Everything that one trial saw, before it is judged."""

    not_run: NotRun | None = None  # why the script didn't run, or gave no report
    # The installer's or the sandbox's message about `not_run`. It may contain a package index's password.
    problem: Text | None = None
    missing_setting: Name | None = None  # the override's config option, if this release doesn't have it
    # The runner overwrites these two fields, so a script can't forge them.
    gpu: Name | None = None  # the GPU's model name
    is_restricted: bool = False  # whether the sandbox had no /tmp, no loopback or no /proc
    eager: Run | None = None
    # A run in which torch.compile returns its argument. It is made if `eager` raised or printed.
    plain: Run | None = None
    compiled: Run | None = None
    reproducer: ReproducerRun | None = None  # if this is set, the trial has no other run
    survey: Survey | None = None  # if this is set, the trial has no other run
    test: RunOfTest | None = None
    comparison: Comparison | None = None
    side_effects: list[SideEffect] = Field(default=[], max_length=20)
    prints_differ: bool = False  # whether `plain` and `compiled` print different text
    # Eager prints the same as `compiled` when it is given the compiled results.
    prints_show_rounding: bool = False
    # Why the script's own check, such as an assert, fails in the compiled run but not in eager.
    check: Literal["rounding", "random", "unsteady", "compiler", "unknown"] | None = None
    has_a_fixed_dimension: bool = False  # a dimension is marked dynamic, but eager fails with any other size
    # The script's custom `backward` fails in eager too. The compiler hits that sooner, as it traces it early.
    backward_fails: bool = False
    broken_contract: BrokenContract | None = None
    # Set only in a trial that compares paths: where the compiler runs code of the script that eager doesn't.
    line_apart: NonNegativeInt | None = Field(default=None, exclude=True)
    # For each file and line that ran, its place in the order in which lines last ran. It isn't stored.
    coverage: dict[PackageFile, dict[int, int]] = Field(default={}, exclude=True)
    # A base64 zip file of the TORCH_TRACE log and tlparse's report.
    trace: str = Field(default="", max_length=TRACE_BYTES * 4 // 3, pattern=BASE64)

    @field_serializer("trace")
    def _trace_unless_for_users(self, trace: str, info: SerializationInfo) -> str | bool:
        """Write only whether there is a trace in the JSON for users, which is serialised with a context."""
        return bool(trace) if info.context else trace

    @field_validator("trace", mode="before")
    @classmethod
    def _trace_from_users_json(cls, trace: object) -> object:
        return "" if isinstance(trace, bool) else trace

    @property
    def passes_unwrapped(self) -> bool:
        """Return whether the `plain` run, which has no torch.compile, was made and finished."""
        return self.plain is not None and self.plain.ended == "finished"
