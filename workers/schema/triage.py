"""What passes between the bot and a runner, as JSON: a Job in, Trials and Findings out.

How a job names a project's checkout and a test in it.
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


class Project(BaseModel):
    """A checkout, and how its tests are set up. It has either a folder, or a repository and a commit."""

    model_config = ConfigDict(frozen=True)

    folder: str | None = None  # as the user typed it; a runner opens only those that it was given itself
    repository: str | None = None  # owner/repo
    commit: str | None = None
    extras: list[str] = []  # extras and dependency groups, in place of the usual ones for tests
    requirements: list[str] = []  # what its tests need beyond what it declares
    variables: dict[str, str] = {}  # set for each run of a test


class Launch(BaseModel):
    """How a test is started in the checkout's root, and what that needs. A runner reads it from the files."""

    model_config = ConfigDict(frozen=True)

    # One of these three is given.
    pytest: list[str] = []  # the tests that are selected: ids, files and folders
    script: list[str] = []  # a Python file and its arguments
    command: list[str] = []  # a launcher such as torchrun, and its arguments

    options: list[str] = []  # of pytest
    variables: dict[str, str] = {}  # from `NAME=VALUE` before the command
    file: str | None = None  # the test's own, whose text is the job's snippet
    digest: str = ""  # of that text, by which a trial tells whether it was edited
    package_folders: list[str] = []  # from which its modules are imported
    libraries: list[str] = []  # those of its requirements whose releases can be searched
    oldest_torch: str | None = None  # the lower bound in its requirements
    pythons: str = ""  # its `requires-python`


class ProjectTest(BaseModel):
    model_config = ConfigDict(frozen=True)
    __test__ = False  # pytest would take this class for a test

    project: Project
    id: str  # a pytest id, file or folder; a script with its arguments; or a command
    launch: Launch = Launch()


class SurveyScope(BaseModel):
    """Narrows a plain run of many tests. Both lists hold ids, and `only` also files."""

    model_config = ConfigDict(frozen=True)

    only: list[str] | None = None
    done: list[str] = []


Device = Literal["cpu", "cuda"]
OtherDevice = Literal["cuda", "rocm", "mps", "xpu"]
Layer = Literal["dynamo", "export", "aot_autograd", "inductor", "user"]
Models = Literal["tiny", "meta", "real"]  # what `from_pretrained` gives
Outcome = Literal["good", "bad", "other"]
Result = Literal["good", "bad", "other", "flaky"]  # of all the trials on one version
# Inside Inductor; or outside the compiler, in the script's own backend or in what torch.compile returns.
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
    "compiled-generate",
]
ATTACHMENT = (
    r"github\.com/(?:user-attachments|[A-Za-z0-9][A-Za-z0-9-]{0,40}/[A-Za-z0-9_][A-Za-z0-9_.-]{0,100})"
    r"/files/[0-9]{1,12}/[A-Za-z0-9_][A-Za-z0-9_.-]{0,200}\.(?:py|txt|zip)"
)
# A runner makes a request of it, so it is a gist or an attachment, and nothing else.
ScriptLink = Annotated[
    str,
    StringConstraints(pattern=rf"^(?:gist\.github\.com/[0-9a-f]{{8,32}}(?:/[0-9a-f]{{40}})?|{ATTACHMENT})$"),
]


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)


class Worded(Message):
    """A message with codes. Serialised with a function as the context, it gains that function's keys."""

    @model_serializer(mode="wrap")
    def _with_words(
        self, serialise: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> dict[str, Any]:
        fields: dict[str, Any] = serialise(self)
        return fields | info.context(self) if info.context else fields


class ReportedFailure(Message):
    kind: Kind = "error"
    type: str | None = None  # the last component of the innermost exception's class
    message: str | None = None
    chain: list[str] = []  # exception classes, outermost first
    line: str | None = None  # the text of the failing line of the user's code
    raised_in: str | None = None  # the innermost function, if it is a library's
    library_function: str | None = None  # the innermost function that Dynamo was tracing, likewise
    traced_packages: list[str] = []  # of each library frame that Dynamo was tracing, innermost first
    explanation: str | None = None  # the line under a refusal that names its subject


class DescribedTensor(Message):
    """A tensor whose shape the issue gives. Code is made of it, so it is names and numbers alone."""

    name: str | None = None  # the script's name for it, where the issue says so
    shape: tuple[int, ...]
    dtype: Annotated[str, StringConstraints(pattern=r"^[a-z0-9]+$")] = "float32"


class TracebackLine(Message):
    file: Annotated[str, StringConstraints(pattern=r"^torch(/[A-Za-z0-9_]+)+\.py$")]
    line: int
    code: str


class ReportedEnvironment(Message):
    """Versions as the reporter wrote them: '2.4.1+cu118', '2.5.0.dev20240905', '2.9'."""

    torch: str | None = None
    python: str | None = None
    packages: dict[str, str] = {}  # by normalised name, without torch
    cuda: str | None = None
    gpu: str | None = None
    has_gpu: bool | None = None  # whether their torch could use one; None if the issue doesn't say
    only_on: OtherDevice | None = None  # the device that the issue says it takes to fail
    os: str | None = None
    date: datetime.date | None = None  # of the issue, where it names no torch
    traceback: list[TracebackLine] = []  # likewise: its lines in torch, which tell the release
    works_on: dict[str, str] = {}  # a release of each package that the reporter says was fine
    also_named: list[str] = []  # other releases of torch that they speak of, and don't say were fine


class Matrix(Message):
    """What an investigation may try."""

    device: Device = "cpu"
    python: str | None = None
    versions: dict[str, list[str]] = {}  # a package that isn't named may take any release
    vary: str | None = None  # the package to bisect, whatever the traceback suggests


class Cell(Message):
    """One exact environment."""

    python: str
    device: Device
    packages: dict[str, str]
    companions: list[str] = []  # installed in whichever release goes with `packages`, or as `name==version`

    def with_release(self, package: str, version: str) -> "Cell":
        return self.model_copy(update={"packages": self.packages | {package: version}})

    def __str__(self) -> str:
        return ", ".join(f"{name} {version}" for name, version in sorted(self.packages.items()))


class Override(Message):
    """What a trial changes: arguments of torch.compile, and torch's settings by dotted name."""

    arguments: dict[str, bool | str] = {}
    settings: dict[str, bool | int | str] = {}
    uncompiled: str | None = None  # a function of the script, kept out of the graph
    subsystem: str | None = None  # of torch's compiler bisector, switched off after `keep` applications
    keep: int = 0
    edit: str | None = None  # names a change to the script's text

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
    """A change that a maintainer wants tried where the script fails."""

    override: Override | None = None
    script: str | None = None


class TryResult(Worded):
    attempt: TryRequest
    outcome: Outcome
    why: Reason | None = None


class Job(Message):
    format: Literal[1] = 1
    snippet: str | None
    test: ProjectTest | None = None  # in place of a lone script; the runner fills in the snippet
    title: str = ""  # only where the issue gives no version and no date
    earlier_snippets: list[str] = []  # that the author has since corrected, the latest first
    links: list[ScriptLink] = []  # behind which the script may be
    given_script: str | None = None  # someone else's, in place of all those
    issue_text: str | None = None  # only if the operator's language model may see it
    is_script: bool = False  # it was given as a file, so there is no report to tie its failure to
    output: list[str] = []  # the lines of the issue that may be what the script printed
    named_packages: list[str] = []  # the libraries that the issue speaks of, with or without a version
    installed: list[str] = []  # the projects that the issue shows to be packages
    passes_through: list[str] = []  # those of them that the traceback reaches from the compiler
    tensors: list[DescribedTensor] = []  # that may stand for an input or a file that the script lacks
    known_failures: list[str] = []  # those whose signature the issue has
    variables: dict[str, str] = {}  # from `VAR=1 python x.py`
    environment: ReportedEnvironment = ReportedEnvironment()
    failure: ReportedFailure | None = None
    further_errors: list[ReportedFailure] = []  # of the issue's other tracebacks
    intermittent: bool = False  # the reporter says that it fails only now and then
    repaired: bool = False  # the reader has changed or completed the snippet
    lacks_names: bool = False  # it uses names that it doesn't define, so it can only reproduce
    ranks: int | None = None  # from `torchrun --nproc-per-node`
    other_code: bool = False  # the failing code may be other than the snippet, so a pass clears nothing
    uncomment: bool = False  # the issue says that it fails once a line is uncommented
    matrix: Matrix = Matrix()
    attempts: list[TryRequest] = []

    def without_unseen_scripts(self) -> "Job":
        """Return the job for a machine that may run only what a person has read."""
        return self.model_copy(update={"links": [], "issue_text": None})


class Trial(Cell, Worded):
    form: str = ""  # which version of the script ran, where there are several
    override: Override | None = None
    outcome: Outcome
    why: Reason | None = None
    seconds: float
    seed: int = 0
    fresh: bool = False  # in a process of its own, not a fork of a warm one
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
    """One of a known failure's remedies. Its name identifies it, so that its title may be reworded."""

    name: str
    title: str


class Workaround(Worded):
    kind: Literal["upgrade", "downgrade", "override", "remedy"]
    override: Override | None = None
    remedy: NamedRemedy | None = None
    with_libraries: bool = False  # whether another release also takes the libraries of its date
    code: str
    diff: str | None = None  # the change to the script that was run, where it is one
    verified: bool
    disables_compile: bool = False
    verified_on: str | None = None  # the release that the good trial ran on
    package: str | None = None  # whose release that is
    withdrawn_in: str | None = None  # where a sweep saw it stop working: "torch 2.7.0"

    @property
    def changes_release(self) -> bool:
        return self.kind in ("upgrade", "downgrade")


class Transition(Message):
    """A version at which a sweep saw the outcome change. Both sides were confirmed."""

    package: str
    version: str
    passes: bool
    after: str  # the nearest earlier version with the other outcome
    sharp: bool  # whether the two are neighbours


class History(Message):
    """What the releases of one package do, with all else held still."""

    package: str | None = None
    releases: list[str] = []  # its matrix, oldest first
    unlisted: list[str] = []  # the index's releases between those, which the matrix leaves out
    cells: list[Cell] = []  # those that the search took for them
    last_good: str | None = None
    first_bad: str | None = None
    fixed_in: str | None = None
    next_good: str | None = None  # the nearest good release after the bad run, neighbour or not
    nightlies: dict[Literal["last_good", "first_bad", "last_bad", "fixed_in"], str] = {}
    fails_again: bool = False  # in a release after `next_good`

    @property
    def good_releases(self) -> list[str]:
        return [version for version in (self.last_good, self.next_good) if version]


class Diagnosis(Message):
    """A known failure whose signature fits."""

    name: str
    title: str
    cause: str
    remedies: list[str] = []  # the titles of its workarounds


class Repair(Message):
    """A change to the script, or to how it is run, that a trial showed the need of."""

    kind: RepairName
    subject: str = ""  # a script, a package, code, a number of ranks or a backend
    line: int = 0
    source: str = ""  # of a whole script that isn't in the issue: its link, or who wrote it


class Measurement(Message):
    """The cost of compiled code in each round, in seconds or bytes, and what it was held against."""

    kind: CostKind
    release: str | None = None  # None for the baseline's
    amounts: list[float]
    against: str | None = None  # "eager", or the last good release
    other_amounts: list[float] = []
    is_at_least: bool = False  # a run met the time limit
    counts: list[dict[str, int]] = []  # of graphs, nodes, kernels and guards; then the other release's


class Design(Message):
    """What torch itself shows of whether it means to behave so."""

    kind: Literal[
        "bug",
        "not supported yet",
        "refusal",
        "limit",
        "fixed dimension",
        "faulty backward",
        "guarded float",
        "guard",
        "default",
        "random numbers",
        "rounding",
    ]
    words: str | None = None  # torch's own: its explanation, the guard that failed, or a setting


class Findings(History, Worded):
    format: Literal[1] = 1
    status: Status
    why: Reason | None = None  # there is no verdict
    kind: Kind | None = None
    others: list[History] = []  # of the other packages that were varied
    known: Diagnosis | None = None
    layer: Layer | None = None
    place: Place | None = None
    culprit: str | None = None  # the pass or operator there, as torch names it
    place_seen_in: str | None = None  # the later torch that showed those two, if the baseline has no bisector
    workarounds: list[Workaround] = []
    baseline: Cell | None = None  # where the failure was seen, or else first looked for
    evidence: str | None = None  # the sandbox's account of that failure
    failure_rate: tuple[int, int] | None = None  # bad trials, of so many, where repeats disagreed
    measurement: Measurement | None = None
    design: Design | None = None
    traced: TracedLine | None = None  # the innermost line that was being traced or guarded
    torch_says: str | None = None  # the reason that it gives there
    custom_op: str | None = None  # the script's own, whose broken contract is the cause
    test: ProjectTest | None = None  # if a project's test was run; `script` is then the text of its file
    script: str | None = None  # as run
    reproducer: str | None = None  # that script, under a head that turns the failure into an exit status
    tie: Literal["quoted error", "quoted line", "quoted output", "own check", "their release"] | None = None
    form: str = ""  # the name that its trials have for it
    passes_as_written: bool = False  # in each release that it was looked for in
    moved_to_cpu: bool = False
    models: Models | None = None
    changes: list[str] = []  # what the runner changed in it
    left_out: list[str] = []  # the packages whose imports are among those changes
    added: list[str] = []  # the packages that were installed for a missing module
    repairs: list[Repair] = []  # but for those two kinds
    interpreter: str | None = None  # whose own torch was tried: the release with a local label
    answers: list[TryResult] = []  # to the job's attempts
    turns: list[Transition] = []  # in the order seen
    earlier_nights: dict[str, dict[str, Result]] = {}  # by package and nightly, once their trials are dropped
    trials: list[Trial] = []

    @property
    def script_author(self) -> str | None:
        """Who wrote the script, if the reporter didn't."""
        return next((repair.source for repair in self.repairs if repair.kind == "written"), None)

    @property
    def baseline_release(self) -> str | None:
        return self.baseline.packages.get(self.package or "") if self.baseline else None

    @property
    def by_design(self) -> bool | None:
        """A failure that some release lacks is a bug, also where a sweep has only just found that release."""
        if self.status == "not-a-compile-bug":  # a test may break on a change that torch made on purpose
            return None
        if any(history.good_releases for history in [self, *self.others]) or any(
            turn.passes for turn in self.turns
        ):
            return False
        if self.design is None or self.design.kind == "not supported yet":
            return None
        return self.design.kind != "bug"

    @property
    def is_outside_the_compiler(self) -> bool:
        """Tell whether nothing shows that the compiler has a part in the failure."""
        return self.place in ("custom backend", "wrapper") and self.by_design is not False

    @property
    def traced_package(self) -> str | None:
        return (self.traced.package or "user") if self.traced else None

    @property
    def gpu(self) -> str | None:
        """The model of the GPU that the trials ran on."""
        return next((trial.observation.gpu for trial in self.trials if trial.observation.gpu), None)


class Activity(StrEnum):
    """What a runner is doing for a trial. The value goes before the environment's name."""

    INSTALLING = "Installing"
    PRIMING = "Priming Inductor's caches for"
    RUNNING = "Running"


class Progress(Message):
    """What a runner is busy with, or the trial that it has just finished."""

    step: str
    is_building: bool = False  # an environment, which takes minutes
    remaining: list[str] = []
    trial: Trial | None = None
