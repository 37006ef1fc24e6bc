"""The input and output of an investigation: a runner gets a `Job`, and returns `Trial`s and `Findings`.

A job runs either a script, or a test in a project's checkout (`ProjectTest`).
"""

import datetime
import hashlib
from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    StringConstraints,
    model_serializer,
)

from workers.schema.kinds import CostKind, Kind
from workers.schema.observation import Observation, TracedLine
from workers.schema.reasons import Reason


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Project(Message):
    """A project whose tests can be run. It has either a `folder`, or a `repository` and a `commit`."""

    folder: str | None = None  # As the user typed it. A runner opens only folders passed to `add_folder`.
    repository: str | None = None  # owner/repo
    commit: str | None = None
    extras: list[str] = []  # the extras and dependency groups to install instead of the usual test ones
    requirements: list[str] = []  # packages to install in addition to those that it declares
    variables: dict[str, str] = {}  # environment variables for each run of a test


class Launch(Message):
    """How to start a test from the checkout's root. The runner works this out from the project's files."""

    # Exactly one of these three is set.
    pytest: list[str] = []  # the selected test ids, files and folders
    script: list[str] = []  # a Python file and its arguments
    command: list[str] = []  # a launcher such as torchrun, and its arguments

    options: list[str] = []  # the options for pytest
    variables: dict[str, str] = {}  # from `NAME=VALUE` before the command
    file: str | None = None  # The test's Python file. Its text is the job's snippet.
    digest: str = ""  # a hash of that text, to tell whether a trial runs an edited copy
    package_folders: list[str] = []  # the folders from which the project's modules are imported
    libraries: list[str] = []  # the project's requirements whose releases can be bisected
    oldest_torch: str | None = None  # the lower bound on torch in the project's requirements
    pythons: str = ""  # the project's `requires-python`


class ProjectTest(Message):
    __test__ = False  # pytest would take this class for a test

    project: Project
    id: str  # a pytest id, file or folder; a script with its arguments; or a command
    launch: Launch = Launch()


class SurveyScope(Message):
    """Limits which of a project's tests one pytest run includes."""

    only: list[str] | None = None  # The test ids and files to run. None means all.
    done: list[str] = []  # the test ids to leave out, because they already have a result


Device = Literal["cpu", "cuda"]
OtherDevice = Literal["cuda", "rocm", "mps", "xpu"]
Layer = Literal["dynamo", "export", "aot_autograd", "inductor", "user"]
# What `from_pretrained` returns: a tiny model, one on the meta device, or the real weights.
Models = Literal["tiny", "meta", "real"]
# `good` is a pass and `bad` is the reported bug. `other` is any other ending, and proves nothing.
Outcome = Literal["good", "bad", "other"]
Result = Literal["good", "bad", "other", "flaky"]  # the combined outcome of all trials on one version
# A finer location than `Layer`. The last two are outside the compiler: the script's own backend, and the
# object that torch.compile returns. The rest are inside Inductor.
Place = Literal[
    "pre-grad pass",
    "joint-graph pass",
    "post-grad pass",
    "decomposition",
    "lowering",
    "CUDA graphs",
    "max-autotune",
    "passes or Triton kernels",
    "custom backend",
    "wrapper",
]
Status = Literal[
    "reproduced",
    "not-reproduced",
    "not-a-compile-bug",
    "known-failure",
    "needs-repro",
    "needs-gpu",
    "inconclusive",
    "labelled",
    "ignored",
]
RepairName = Literal[
    "earlier",
    "linked",
    "written",
    "left-out",
    "added",
    "import",
    "uncomment",
    "ranks",
    "process-group",
    "backend",
    "export",
    "input",
    "random-weights",
    "no-checkpoint",
    "made-up-file",
    "small-config",
    "fewer-steps",
    "cut",
    "compiled-generate",
]
ATTACHMENT = (
    r"github\.com/(?:user-attachments|[A-Za-z0-9][A-Za-z0-9-]{0,40}/[A-Za-z0-9_][A-Za-z0-9_.-]{0,100})"
    r"/files/[0-9]{1,12}/[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}\.(?:py|txt|zip)"
)
# A runner downloads this address, so it may only be a gist or a GitHub attachment.
ScriptLink = Annotated[
    str,
    StringConstraints(pattern=rf"^(?:gist\.github\.com/[0-9a-f]{{8,32}}(?:/[0-9a-f]{{40}})?|{ATTACHMENT})$"),
]


class Worded(Message):
    """A message whose JSON for users has extra keys, such as the words for its reason code.

    The serialisation context, if given, is a function that takes the message and returns those keys.
    """

    @model_serializer(mode="wrap")
    def _with_words(
        self, serialise: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> dict[str, Any]:
        fields: dict[str, Any] = serialise(self)
        return fields | info.context(self) if info.context else fields


class ReportedFailure(Message):
    """The failure that an issue describes, as read from its traceback or its text."""

    kind: Kind = "error"
    type: str | None = None  # the innermost exception's class name, without its module
    message: str | None = None
    chain: list[str] = []  # exception classes, outermost first
    line: str | None = None  # the text of the failing line of the user's code
    raised_in: str | None = None  # the innermost function on the stack, if it belongs to a library
    # The innermost function that Dynamo was tracing, if it is a library's.
    library_function: str | None = None
    traced_packages: list[str] = []  # the package of each traced library frame, innermost first
    explanation: str | None = None  # the line of Dynamo's message that says what is unsupported

    @property
    def is_detailed(self) -> bool:
        """Whether the issue gives an exception's class, and its message or place too."""
        return bool(self.type and (self.message or self.line or self.raised_in))


class DescribedTensor(Message):
    """A tensor whose shape the issue gives. It becomes code, so it holds only names and numbers."""

    name: str | None = None  # its name in the script, if the issue gives that
    shape: tuple[int, ...]
    dtype: Annotated[str, StringConstraints(pattern=r"^[a-z0-9]+$")] = "float32"


class TracebackLine(Message):
    file: Annotated[str, StringConstraints(pattern=r"^torch(/[A-Za-z0-9_]+)+\.py$")]
    line: int
    code: str


class ReportedEnvironment(Message):
    """The reporter's environment, with versions as written: '2.4.1+cu118', '2.5.0.dev20240905', '2.9'."""

    torch: str | None = None
    python: str | None = None
    packages: dict[str, str] = {}  # by normalised name, without torch
    cuda: str | None = None
    gpu: str | None = None
    has_gpu: bool | None = None  # Whether their torch could use a GPU. None if the issue doesn't say.
    only_on: OtherDevice | None = None  # the device that the issue says is needed for the failure
    os: str | None = None
    date: datetime.date | None = None  # the issue's date, set only if it names no torch version
    # Set only if the issue names no torch version: the traceback's lines in torch, which reveal the release.
    traceback: list[TracebackLine] = []
    works_on: dict[str, str] = {}  # for each package, a release that the reporter says works
    also_named: list[str] = []  # other torch releases that they mention without saying that they work


class Matrix(Message):
    """The device, Python and releases that an investigation may try."""

    device: Device = "cpu"
    python: str | None = None
    versions: dict[str, list[str]] = {}  # a package that isn't named may take any release
    vary: str | None = None  # the package to bisect, whatever the traceback suggests


class Cell(Message):
    """One exact environment: a Python version, a device and the packages' versions."""

    python: str
    device: Device
    packages: dict[str, str]
    # Further packages. A bare name gets the release that fits `packages`, and `name==version` pins one.
    companions: list[str] = []

    def with_release(self, package: str, version: str) -> "Cell":
        return self.model_copy(update={"packages": self.packages | {package: version}})

    def __str__(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in sorted(self.packages.items()))


class Override(Message):
    """A change for one trial, such as other arguments for torch.compile or other config values."""

    arguments: dict[str, bool | str] = {}  # keyword arguments for torch.compile
    settings: dict[str, bool | int | str] = {}  # config options, by dotted name
    uncompiled: str | None = None  # a function of the script to wrap in `torch.compiler.disable`
    subsystem: str | None = None  # a subsystem of torch's compiler bisector to switch off
    keep: int = 0  # how many times that subsystem is applied before it is switched off
    edit: str | None = None  # the name of a change to the script's text

    def __str__(self) -> str:
        if self.edit:
            return self.edit
        if self.uncompiled:
            return f"torch.compiler.disable on {self.uncompiled}"
        if self.subsystem:
            return f"only the first {self.keep} of {self.subsystem}" if self.keep else f"no {self.subsystem}"
        changes = {**self.arguments, **self.settings}
        return ", ".join(f"{name}={value!r}".replace("'", '"') for name, value in changes.items())


class TryRequest(Message):
    """An override or a script that a maintainer asked to have tried in the failing environment."""

    override: Override | None = None
    script: str | None = None


class TryResult(Worded):
    attempt: TryRequest
    outcome: Outcome
    why: Reason | None = None


class Job(Message):
    """Everything that a runner needs to investigate one issue."""

    format: Literal[1] = 1
    snippet: str | None  # the script from the issue
    test: ProjectTest | None = None  # A project's test to run instead. The runner then fills in `snippet`.
    title: str = ""  # the issue's title, set only if the issue gives no version and no date
    earlier_snippets: list[str] = []  # scripts that the author has since corrected, latest first
    links: list[ScriptLink] = []  # gists and attachments that may hold the script
    given_script: str | None = None  # a script from someone else, which replaces all of the above
    issue_text: str | None = None  # set only if the operator's language model is allowed to read it
    is_script: bool = False  # the input was a .py file, so there is no reported failure to match
    output: list[str] = []  # the lines of the issue that may be what the script printed
    named_packages: list[str] = []  # the libraries that the issue mentions, with or without a version
    installed: list[str] = []  # the names that the issue shows to be installed packages
    passes_through: list[str] = []  # those of `installed` that the traceback enters from the compiler
    tensors: list[DescribedTensor] = []  # used to make up an input or a file that the script lacks
    known_failures: list[str] = []  # the names of the known failures whose signature matches the issue
    variables: dict[str, str] = {}  # environment variables, from `VAR=1 python x.py`
    environment: ReportedEnvironment = ReportedEnvironment()
    failure: ReportedFailure | None = None
    further_errors: list[ReportedFailure] = []  # from the issue's other tracebacks
    intermittent: bool = False  # the reporter says that it fails only now and then
    repaired: bool = False  # the snippet was changed or completed while the issue was read
    lacks_names: bool = False  # the snippet uses undefined names, so a pass proves nothing
    ranks: int | None = None  # from `torchrun --nproc-per-node`
    other_code: bool = False  # the failing code may not be the snippet, so a pass proves nothing
    uncomment: bool = False  # the issue says that it fails once a line is uncommented
    matrix: Matrix = Matrix()
    attempts: list[TryRequest] = []  # the changes that maintainers asked to have tried

    def without_unseen_scripts(self) -> "Job":
        """Return a copy that can't lead to a linked or model-written script, which no person has reviewed."""
        return self.model_copy(update={"links": [], "issue_text": None})


class Trial(Cell, Worded):
    """One judged run of a script, with the environment that it ran in."""

    form: str = ""  # the name of the script's variant that ran, if there are several
    override: Override | None = None
    outcome: Outcome
    why: Reason | None = None
    seconds: float
    seed: int = 0
    fresh: bool = False  # it ran in a separate process from the job's usual trials, to confirm a result
    observation: Observation

    @property
    def cell(self) -> Cell:
        return Cell(
            python=self.python, device=self.device, packages=self.packages, companions=self.companions
        )


def form_of_reproducer(text: str) -> str:
    """Return the `form` of the trials that ran this reproducer."""
    return f"reproducer {hashlib.sha256(text.encode()).hexdigest()[:10]}"


class NamedRemedy(Message):
    """A remedy for a known failure. It is identified by `name`, so `title` may be reworded."""

    name: str
    title: str


class Workaround(Worded):
    kind: Literal["upgrade", "downgrade", "override", "remedy"]
    override: Override | None = None
    remedy: NamedRemedy | None = None
    with_libraries: bool = False  # whether the upgrade or downgrade also needs libraries of the same date
    code: str
    diff: str | None = None  # the change to the script that was run, if the workaround is an edit
    verified: bool  # whether a trial with it passed
    disables_compile: bool = False
    verified_on: str | None = None  # the release on which that trial ran
    package: str | None = None  # the package that `verified_on` is a release of
    withdrawn_in: str | None = None  # the release in which a sweep saw it stop working: "torch 2.7.0"

    @property
    def changes_release(self) -> bool:
        return self.kind in ("upgrade", "downgrade")


class Transition(Message):
    """A version at which a script's outcome changes. Those in `turns` were confirmed on both sides."""

    package: str
    version: str
    passes: bool
    after: str  # the nearest earlier version with the other outcome
    sharp: bool  # whether `after` and `version` are adjacent versions


class History(Message):
    """Which releases of one package pass and fail, while all other packages stay the same."""

    package: str | None = None
    releases: list[str] = []  # the releases that could be tried, oldest first
    unlisted: list[str] = []  # releases on the index that lie between those, but are outside the matrix
    cells: list[Cell] = []  # the environments that the search used for those releases
    last_good: str | None = None
    first_bad: str | None = None
    fixed_in: str | None = None
    next_good: str | None = None  # the nearest good release after the bad ones, even if it isn't adjacent
    nightlies: dict[Literal["last_good", "first_bad", "last_bad", "fixed_in"], str] = {}
    fails_again: bool = False  # whether a release after `next_good` fails

    @property
    def good_releases(self) -> list[str]:
        return [version for version in (self.last_good, self.next_good) if version]

    def cell_of(self, version: str) -> Cell:
        """Return the environment in which the search tried this release."""
        return next(cell for cell in self.cells if cell.packages[self.package or ""] == version)


class Diagnosis(Message):
    """A known failure whose signature matches the issue or its trials."""

    name: str
    title: str
    cause: str
    remedies: list[str] = []  # the titles of its workarounds


class Repair(Message):
    """A change to the script, or to how it is run, that a trial showed to be needed."""

    kind: RepairName
    subject: str = ""  # depending on `kind`: a script, a package, some code, a number of ranks or a backend
    line: int = 0
    source: str = ""  # for a script that isn't in the issue, its link or its author


class Measurement(Message):
    """The time or memory that compiled code used, and the reference that it was compared with."""

    kind: CostKind
    release: str | None = None  # The release that was measured. None means the baseline's.
    amounts: list[float]  # seconds or bytes, one value for each round
    against: str | None = None  # the reference: "eager", or the last good release
    other_amounts: list[float] = []  # the reference's values
    is_at_least: bool = False  # a run timed out, so the amounts are lower bounds
    # The numbers of graphs, nodes, kernels and guards: first this release's, then the reference's.
    counts: list[dict[str, int]] = []


class Design(Message):
    """Evidence from torch itself about whether the behaviour is intended or a bug."""

    kind: Literal[
        "bug",
        "not supported yet",
        "refusal",
        "limit",
        "fixed dimension",
        "faulty backward",
        "guarded float",
        "guard",
        "size 0 or 1",
        "default",
        "new default",
        "warning",
        "random numbers",
        "rounding",
    ]
    words: str | None = None  # torch's own text: its explanation, the guard that failed, or a config option


class Findings(History, Worded):
    """The result of an investigation. The inherited fields are the history of the package that is blamed."""

    format: Literal[1] = 1
    status: Status
    why: Reason | None = None  # why there is no verdict, if there is none
    kind: Kind | None = None
    others: list[History] = []  # the histories of the other packages that were varied
    known: Diagnosis | None = None
    layer: Layer | None = None
    place: Place | None = None
    culprit: str | None = None  # the pass or operator at `place`, as torch names it
    # The later torch release that gave `place` and `culprit`, if the baseline has no compiler bisector.
    place_seen_in: str | None = None
    workarounds: list[Workaround] = []
    baseline: Cell | None = None  # the environment in which the failure was seen, or else first looked for
    evidence: str | None = None  # A description of that failure. This is untrusted text from the sandbox.
    failure_rate: tuple[int, int] | None = None  # (bad trials, all trials), set if the repeats disagreed
    measurement: Measurement | None = None
    design: Design | None = None
    traced: TracedLine | None = None  # the innermost line that was being traced or guarded
    torch_says: str | None = None  # the reason that torch gives for failing at that line
    custom_op: str | None = None  # the script's custom op, if its broken contract is the cause
    test: ProjectTest | None = None  # Set if a project's test was run. `script` is then the text of its file.
    script: str | None = None  # the script as it was run
    reproducer: str | None = None  # that script, with a header that turns the failure into an exit status
    # What shows that the failure seen here is the one that was reported.
    tie: Literal["quoted error", "quoted line", "quoted output", "own check", "their release"] | None = None
    form: str = ""  # the `Trial.form` of the trials that ran `script`
    passes_as_written: bool = False  # whether the unchanged script passed on every release that was tried
    moved_to_cpu: bool = False
    models: Models | None = None
    changes: list[str] = []  # the runner's changes to the script
    left_out: list[str] = []  # the packages whose imports were removed
    added: list[str] = []  # the packages that were installed for a missing module
    repairs: list[Repair] = []  # the repairs other than those in `left_out` and `added`
    # The interpreter whose installed torch was tried. That torch's version has a local label.
    interpreter: str | None = None
    answers: list[TryResult] = []  # the results of `Job.attempts`
    turns: list[Transition] = []  # the fixes and relapses that sweeps found, in the order seen
    # The results on older nightlies whose trials were deleted, by package and version.
    earlier_nights: dict[str, dict[str, Result]] = {}
    trials: list[Trial] = []

    @property
    def script_author(self) -> str | None:
        """Return who wrote the script, if the reporter didn't."""
        return next((repair.source for repair in self.repairs if repair.kind == "written"), None)

    @property
    def baseline_release(self) -> str | None:
        return self.baseline.packages.get(self.package or "") if self.baseline else None

    @property
    def by_design(self) -> bool | None:
        """Return whether torch intends this behaviour, or None if that is unknown.

        A failure counts as a bug if any release passes, including one that a sweep found later.
        """
        # A project's test, too, may break on a change that torch made on purpose.
        if self.status == "not-a-compile-bug" or self.may_be_intended:
            return None
        if self.last_good or self._is_fixed_somewhere:
            return False
        if self.design is None or self.design.kind == "not supported yet":
            return None
        return self.design.kind != "bug"

    @property
    def may_be_intended(self) -> bool:
        """Return whether torch warns of this failure, or states a limit or default that it once lacked."""
        if self.design is None or self._is_fixed_somewhere:
            return False
        is_stated = self.design.kind in ("default", "new default", "limit")
        return self.design.kind == "warning" or (is_stated and self.last_good is not None)

    @property
    def _is_fixed_somewhere(self) -> bool:
        """Return whether a later release passes, or any release of a second package does."""
        passes = [self.next_good, *(other.good_releases for other in self.others)]
        return any(passes) or any(turn.passes for turn in self.turns)

    @property
    def is_outside_the_compiler(self) -> bool:
        """Return whether the failure is in a custom backend or the wrapper, with no sign of a torch bug.

        For a backend, a good release is no such sign, as torch is free to change the graphs that it passes.
        """
        if self.place == "custom backend":
            return self.design is None or self.design.kind != "bug"
        return self.place == "wrapper" and self.by_design is not False

    @property
    def traced_package(self) -> str | None:
        return (self.traced.package or "user") if self.traced else None

    @property
    def gpu(self) -> str | None:
        """Return the model of the GPU that the trials ran on."""
        return next((trial.observation.gpu for trial in self.trials if trial.observation.gpu), None)


class Activity(StrEnum):
    """What a runner is doing for a trial. In progress messages the environment's name follows the value."""

    INSTALLING = "Installing"
    PRIMING = "Priming Inductor's caches for"
    RUNNING = "Running"


class Progress(Message):
    """A runner's report of its current step, or of a trial that has just finished."""

    step: str
    is_building: bool = False  # whether it is building an environment, which takes minutes
    remaining: list[str] = []  # the steps that are still to come
    trial: Trial | None = None
