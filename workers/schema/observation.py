"""What a trial saw. It comes out of the sandbox, so every field is typed and capped."""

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

from repro_templates.harness.request import MOST_EVENTS, TRACE_BYTES
from workers.schema.reasons import NotRun

Name = Annotated[str, Field(max_length=300)]
Text = Annotated[str, Field(max_length=8000)]
Identifier = Annotated[str, Field(max_length=100, pattern=r"^\w+$")]
TorchModule = Annotated[str, Field(max_length=100, pattern=r"^torch[\w.]*$")]
# A line of code is made of it, so it is names alone.
ConfigName = Annotated[
    str,
    Field(
        pattern=r"^torch\.(_dynamo\.|_inductor\.|_functorch\.|fx\.experimental\._)config(\.[a-z_][a-z_0-9]{0,50}){1,2}$"
    ),
]
PackageFile = Annotated[str, Field(max_length=300, pattern=r"^[A-Za-z0-9_]+(/[A-Za-z0-9_-]+)+\.py$")]
BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
WRAPPER = "OptimizedModule"  # the class that torch.compile makes of a module
NO_NETWORK = {
    "gaierror",
    "URLError",
    "ConnectionError",
    "ConnectError",
    "OfflineModeIsEnabled",
    "LocalEntryNotFoundError",
}
Stage = Literal["script", "dynamo", "backend", "runtime"]


class Observed(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Frame(Observed):
    file: Name  # from its package's folder on: torch/_dynamo/exc.py
    line: NonNegativeInt
    function: Name


class TracedLine(Observed):
    """The innermost line that Dynamo was tracing, or that a guard comes from: torch's only if no other is."""

    package: Identifier | None = None  # None for the script's own
    function: Name  # with its class, where the source shows one
    code: Name


class TorchAdvice(Observed):
    """What torch's own message says of a refusal or a graph break."""

    explanation: Name | None = None
    hint: Literal["bug", "supportable", "fundamental"] | None = None
    settings: dict[ConfigName, bool | None] = Field(default={}, max_length=3)  # with the value that it names


class Error(Observed):
    """An exception. `chain` runs from the one raised to the one that the compiler wrapped."""

    stage: Stage
    chain: list[Name] = Field(min_length=1, max_length=10)
    message: Text = ""
    script_line: int | None = None  # the script's outermost line on the stack
    user_line: int | None = None  # its innermost line, counting what Dynamo was tracing
    calling_line: int | None = None  # its innermost line outside the compiled call
    script_lines: list[int] = Field(default=[], max_length=20)  # all its lines on the stack, outermost first
    causes: list[Name] = Field(default=[], max_length=10)  # the classes that Python prints above it
    user_code: Name | None = None  # the text of that line
    user_function: Name | None = None
    library_function: Name | None = None  # the innermost traced function outside the script
    library_code: Name | None = None  # the text of its line
    library_callers: list[Name] = Field(default=[], max_length=10)  # the traced functions above it
    libraries: list[Name] = Field(default=[], max_length=10)  # on the stack, innermost first
    traced_packages: list[Name] = Field(default=[], max_length=10)  # of each traced frame, innermost first
    place: TracedLine | None = None
    advice: TorchAdvice | None = None
    raised_in: Name | None = None
    is_the_compilers: bool = False  # the compiler raised it, with no code of the script's running
    frames: list[Frame] = Field(default=[], max_length=20)  # torch's own, innermost first
    call: NonNegativeInt | None = None  # the compiled call that it came from, counted from 0
    traceback: Text = ""

    @property
    def type(self) -> str:
        return self.chain[-1]

    @property
    def lacks_the_network(self) -> bool:
        return bool(NO_NETWORK & {*self.chain, *self.causes})

    @property
    def has_traced_line(self) -> bool:
        """Whether Dynamo names a line that it was tracing, and not only the call that it was given."""
        calling_line = self.calling_line or self.script_line
        is_outside_torch = self.place is not None and self.place.package != "torch"
        return self.stage == "dynamo" and (is_outside_torch or self.user_line != calling_line)


class CompileEvent(Observed):
    kind: Literal["graph-break", "recompile"]
    line: int | None = None  # the script's
    reason: Name
    place: TracedLine | None = None
    advice: TorchAdvice | None = None


class MissingName(Observed):
    """Where a name that the script lacks was found. A line of code is made of it, so it is names alone."""

    name: Identifier
    wanted_in: TorchModule | None = None  # the module that the script expects it in
    module: Annotated[str, Field(max_length=100, pattern=r"^[A-Za-z_][A-Za-z0-9_.]*$")]
    found: Identifier
    is_a_module: bool = False  # that only lacks its import


class Cost(Observed):
    """What a timed run measured."""

    call_seconds: NonNegativeFloat | None = None  # one call of each compiled function, and a backward pass
    compile_seconds: NonNegativeFloat = 0
    peak_bytes: NonNegativeInt = 0  # over the script's start
    nodes: NonNegativeInt | None = None
    kernels: NonNegativeInt | None = None
    guards: NonNegativeInt | None = None


class Run(Observed):
    """One process's run of the script."""

    ended: Literal["finished", "raised", "crashed", "timed-out"]
    error: Error | None = None  # what ended it
    missing_name: MissingName | None = None
    refused: bool = False  # whether that was torch.compile refusing its arguments
    seconds: NonNegativeFloat = 0
    limit: NonNegativeFloat | None = None  # in seconds, if it timed out
    stack: Text = ""  # where it stood then
    signal: Name | None = None
    crash_line: int | None = None
    calls: NonNegativeInt = 0
    call_errors: list[Error] = Field(default=[], max_length=10)  # caught by the script or not
    swallowed: list[Error] = Field(default=[], max_length=10)  # hidden by suppress_errors
    traces: NonNegativeInt = 0  # those of the calls, such as export, that return a program
    graphs: NonNegativeInt = 0
    recompiles: NonNegativeInt = 0
    graph_breaks: list[Name] = Field(default=[], max_length=20)
    events: list[CompileEvent] = Field(default=[], max_length=MOST_EVENTS)
    cost: Cost | None = None
    backends: list[Name] = Field(default=[], max_length=10)
    fullgraph: bool = False
    dynamic: bool = False
    cudagraphs: bool = False
    autotunes: bool = False
    forced: bool = False  # whether a call of torch.compile had to be given the override's arguments
    unrecorded: bool = False  # whether it compiled beyond `calls`, as in a child process that is no rank
    uncovered_call: int | None = None  # the call that fails only because its trace was stale
    traced_whole: bool = False  # whether Dynamo traced each frame to its `return`
    used_gpu: bool = False  # or tried to
    # Only for the eager run: it drew no random numbers but from its own seed, and started no thread or fork.
    is_deterministic: bool = False
    checksum: NonNegativeInt | None = None  # likewise: of what its calls returned
    # What Inductor left out on this model: max-autotune's templates, or a frame with bfloat16.
    skipped_for_gpu: list[Literal["templates", "frame"]] = Field(default=[], max_length=2)
    # By the script. `skip` is of one of its tests.
    asked: list[Literal["compiling", "counters", "gpu", "missing package", "skip"]] = Field(
        default=[], max_length=5
    )
    applications: list[Name] = Field(default=[], max_length=2000)  # of the override's subsystem, in order
    stand_ins: list[Name] = Field(default=[], max_length=20)  # what was replaced or shrunk
    output: Text = ""

    @property
    def counts(self) -> dict[str, int]:
        counted = (
            self.cost.model_dump(include={"nodes", "kernels", "guards"}, exclude_none=True)
            if self.cost
            else {}
        )
        return {"graphs": self.graphs, **counted}


class Comparison(Observed):
    """Compiled results against eager's. With `shapes-only`, no values were left to compare."""

    result: Literal["identical", "rounding", "shapes-only", "unclear", "different"]
    script_line: int | None = None
    call: NonNegativeInt | None = None
    is_pure: bool = False  # whether no call up to there changes state or draws random numbers
    subject: Name | None = None  # the path of the value that differs, such as `result[0]`
    aspect: Literal["value", "shape", "dtype", "structure", "exception"] | None = None
    detail: Text = ""
    # The largest, against the float64 run.
    eager_error: NonNegativeFloat | None = None
    compiled_error: NonNegativeFloat | None = None
    no_float64: Name | None = None  # why that run gave nothing, if it was needed
    fallback_random: bool = False  # whether the values are from a second compiled run, with that setting


class SideEffect(Observed):
    """Something beside its values that a compiled call does otherwise than eager, or a printed line."""

    aspect: Literal["aliasing", "requires_grad", "strides", "state", "generator", "prints"]
    script_line: int | None = None
    call: NonNegativeInt | None = None
    subject: Name | None = None  # the path of the value that differs
    printed_line: int | None = None
    is_the_wrappers: bool = False  # the eager run, which has torch.compile's wrapper too, prints the same
    detail: Text = ""


class BrokenContract(Observed):
    """A custom op of the script's that doesn't do what its schema or its fake kernel says."""

    operator: Name
    detail: Text


class ReproducerRun(Observed):
    """A run of the reproducer in a new process, with nothing of ours loaded."""

    exit_status: int | None = Field(default=None, ge=-64, le=255)  # None if it met the time limit
    output: Text = ""


class ResultOfTest(Observed):
    """What plain pytest says of one test. A file that can't be collected fails under its own id."""

    id: Annotated[str, Field(max_length=2000)]  # from the checkout's root; "." if pytest itself can't start
    outcome: Literal["passed", "failed", "skipped", "timed-out"]  # an expected failure counts as skipped
    compiles: bool = False  # whether it traced anything, or ran a compiled graph
    type: Name | None = None  # the class of the innermost exception, or the signal that killed it
    message: Name = ""  # its first line, or the reason for the skip
    seconds: NonNegativeFloat = 0


class Survey(Observed):
    """One plain run of many tests."""

    results: list[ResultOfTest] = []
    is_complete: bool = True  # False if the time or the room for results ran out first


class RunOfTest(Observed):
    """Marks the trial of a project's test. It has only a compiled run, which the test itself judges."""

    skipped: Name | None = None  # the reason, if no selected test ran
    not_found: Name | None = None  # pytest's words, if it found no such test or refused its options
    unbuilt: Name | None = None  # the project's compiled extension that could not be imported
    is_changed: bool = False  # whether an override, an edit or a patch was applied


class Observation(Observed):
    not_run: NotRun | None = None
    problem: Text | None = (
        None  # the installer's or the sandbox's words on that; may hold an index's password
    )
    missing_setting: Name | None = None  # of the override, where that is why it didn't run
    # The runner sets these two, whatever the sandbox says.
    gpu: Name | None = None  # its model
    is_restricted: bool = False  # whether the sandbox lacked something usual: /tmp, a loopback or /proc
    eager: Run | None = None
    plain: Run | None = None  # with torch.compile taken out whole; made if `eager` raised or printed
    compiled: Run | None = None
    reproducer: ReproducerRun | None = None  # a trial that has this has no other run
    survey: Survey | None = None  # likewise
    test: RunOfTest | None = None
    comparison: Comparison | None = None
    side_effects: list[SideEffect] = Field(default=[], max_length=20)
    prints_differ: bool = False  # between `plain` and `compiled`
    prints_show_rounding: bool = False  # eager prints the same, once it is handed the compiled numbers
    # What makes the script stop, outside its compiled calls, where eager gets past.
    check: Literal["rounding", "random", "unsteady", "compiler", "unknown"] | None = None
    has_a_fixed_dimension: bool = False  # eager refuses another size of a dimension that is marked dynamic
    backward_fails: bool = (
        False  # the script's own `backward`, which the compiler traces early, fails in eager
    )
    broken_contract: BrokenContract | None = None
    # By file and line, when each last ran. It serves one search, and is never passed on.
    coverage: dict[PackageFile, dict[int, int]] = Field(default={}, exclude=True)
    # A zip file of the TORCH_TRACE log and tlparse's report.
    trace: str = Field(default="", max_length=TRACE_BYTES * 4 // 3, pattern=BASE64)

    @field_serializer("trace")
    def _trace_unless_for_users(self, trace: str, info: SerializationInfo) -> str | bool:
        """Their JSON, which is made with a context, only says whether there is one."""
        return bool(trace) if info.context else trace

    @field_validator("trace", mode="before")
    @classmethod
    def _trace_from_users_json(cls, trace: object) -> object:
        return "" if isinstance(trace, bool) else trace

    @property
    def passes_unwrapped(self) -> bool:
        """Whether the script finishes where torch.compile returns what it is given."""
        return self.plain is not None and self.plain.ended == "finished"
