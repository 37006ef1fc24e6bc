"""What a trial saw. It comes out of the sandbox, so every field is typed and capped."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

Name = Annotated[str, Field(max_length=300)]
Text = Annotated[str, Field(max_length=8000)]
Stage = Literal["script", "dynamo", "backend", "runtime"]


class Observed(BaseModel):
    model_config = ConfigDict(frozen=True)


class Frame(Observed):
    file: Name  # from its package's folder on: torch/_dynamo/exc.py
    line: NonNegativeInt
    function: Name


class Error(Observed):
    """An exception. `chain` runs from the one raised to the one that the compiler wrapped."""

    stage: Stage
    chain: list[Name] = Field(min_length=1, max_length=10)
    message: Text = ""
    script_line: int | None = None  # the script's outermost line on the stack
    user_line: int | None = None  # its innermost line, counting what Dynamo was tracing
    user_code: Name | None = None  # the text of that line
    user_function: Name | None = None
    library_function: Name | None = None  # the innermost traced function outside the script
    library_code: Name | None = None  # the text of its line
    library_callers: list[Name] = Field(default=[], max_length=10)  # the traced functions above it
    libraries: list[Name] = Field(default=[], max_length=10)  # on the stack, innermost first
    raised_in: Name | None = None
    frames: list[Frame] = Field(default=[], max_length=20)  # torch's own, innermost first
    call: NonNegativeInt | None = None  # the compiled call that it came from, counted from 0
    traceback: Text = ""

    @property
    def type(self) -> str:
        return self.chain[-1]


class Run(Observed):
    """One process's run of the script."""

    ended: Literal["finished", "raised", "crashed", "timed-out"]
    error: Error | None = None  # what ended it
    refused: bool = False  # whether that was torch.compile refusing its arguments
    signal: Name | None = None
    crash_line: int | None = None
    calls: NonNegativeInt = 0
    call_errors: list[Error] = Field(default=[], max_length=10)  # caught by the script or not
    swallowed: list[Error] = Field(default=[], max_length=10)  # hidden by suppress_errors
    graphs: NonNegativeInt = 0
    recompiles: NonNegativeInt = 0
    graph_breaks: list[Name] = Field(default=[], max_length=20)
    backends: list[Name] = Field(default=[], max_length=10)
    fullgraph: bool = False
    cudagraphs: bool = False
    applications: list[Name] = Field(default=[], max_length=2000)  # of the override's subsystem, in order
    stand_ins: list[Name] = Field(default=[], max_length=20)  # what was replaced or shrunk
    output: Text = ""


class Comparison(Observed):
    """Compiled results against eager's. With `shapes-only`, randomness left no values to compare."""

    result: Literal["identical", "rounding", "shapes-only", "unclear", "different"]
    script_line: int | None = None
    aspect: Literal["value", "shape", "dtype", "structure", "exception"] | None = None
    detail: Text = ""


class Observation(Observed):
    problem: Text | None = None  # why the script didn't run, or why nothing came back
    eager: Run | None = None
    plain: Run | None = (
        None  # with torch.compile taken out whole; made if `eager` raised or the script prints
    )
    compiled: Run | None = None
    comparison: Comparison | None = None
    prints_differ: bool = False  # between `plain` and `compiled`
