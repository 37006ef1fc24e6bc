"""What passes between the bot and a runner about a follow-up: its request in, its result out."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from workers.schema.triage import Cell, Findings, Message, Override, Trial

Step = Literal["duplicates", "cause", "suspects", "commit", "minimise", "upstream"]
Change = Literal["broke", "fixed"]
# `breaks` and `untouched` come only of a check against every script.
Effect = Literal[
    "fixes", "changes-error", "nothing", "brings", "base-passes", "breaks", "untouched", "no-answer"
]
DRAFT, MINIMAL, TEST = "draft", "minimal script", "pytest test"  # how the forms of their trials begin
PATCHED = "with patch"
MOST_PULL_REQUESTS = 5
MOST_RULED_OUT = 20
# These go into links.
Hash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{40,64}$")]
Repository = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]+/[A-Za-z0-9_.-]+$")]


class PullRequest(Message):
    repository: str | None = None  # owner/repo, or a package; None for the issue's own
    number: Annotated[int, Field(gt=0, lt=10**9)]

    def of(self, own_repository: str) -> "PullRequest":
        return self.model_copy(update={"repository": self.repository or own_repository})

    def __str__(self) -> str:
        return f"{self.repository or ''}#{self.number}"


class DuplicateCandidate(Message):
    """An earlier issue with the same failure and boundary, and what fixed it there."""

    source: str
    overrides: list[Override] = []
    releases: list[tuple[str, str]] = []  # package and version


class FollowUpRequest(Message):
    asked: list[Step] = []
    unasked: list[Step] = []  # of which nothing is said if they find nothing
    pull_requests: list[PullRequest] = []
    relatives: list[DuplicateCandidate] = []

    def __bool__(self) -> bool:
        return bool(self.asked or self.unasked or self.pull_requests)


class Commit(Message):
    hash: Hash
    subject: str
    pull_request: int | None = None


class Bisection(Message):
    """The search for a commit between two releases."""

    package: str
    repository: Repository
    change: Change
    older: str
    newer: str
    commit: Commit | None = None  # confirmed against its parent
    laid_over: str | None = None  # the wheel of torch on which that was done
    among: list[Commit] = []  # the first few, where commits that give no answer hide the one
    among_count: int = 0
    reason: str | None = None  # in our own words, why no commit is named


class DefinitionName(Message):
    file: str
    name: str


class Cause(Message):
    """What differs between a good and a bad release, and makes the one pass and the other fail."""

    package: str
    good: str
    bad: str
    verified: bool
    definitions: list[DefinitionName]
    patch: str  # for `patch -p1` in the bad release's site-packages
    compiles_less: bool = False  # with it, the script has more graph breaks than on the good release
    both_ways: bool = False  # the good release with the bad one's code was seen to fail too


class CauseSearch(Message):
    package: str
    change: Change
    good: str
    bad: str
    candidates: int  # definitions that differ, and that the script runs
    trials: int
    ruled_out: list[DefinitionName] = []  # the likeliest of those that change nothing, if no cause was found
    ruled_out_count: int = 0
    is_complete: bool  # or else the time ran out


class Suspect(Commit):
    repository: Repository
    change: Change = "broke"
    touches: list[str]  # definitions of the cause, or else of the traceback
    tested: Literal[False] = False


class PullRequestAnswer(Message):
    asked: PullRequest
    effect: Effect
    repository: Repository | None = None
    head: Hash | None = None
    base: Hash | None = None
    cell: Cell | None = None  # which the two were laid over
    reason: str | None = None  # in our own words
    error: str | None = None  # the head's, as the sandbox gave it


class MinimisedScript(Message):
    lines_before: int
    lines_after: int
    is_complete: bool  # or else the time ran out
    evidence: str  # the sandbox's account of the minimal script's failure
    fails_on: list[Cell]
    passes_on: list[Cell]


class BorrowedWorkaround(Message):
    title: str
    works: bool | None  # None where the trial gave no answer, or there was none
    is_tried: bool = True  # a release outside the matrix isn't


class Duplicate(Message):
    source: str
    workarounds: list[BorrowedWorkaround] = []


class FollowUpResult(Message):
    """All that the follow-ups of one verdict have found."""

    cause: Cause | None = None
    fix: Cause | None = None
    cause_searches: list[CauseSearch] = []
    first_bad_commit: Hash | None = None
    fixed_by_commit: Hash | None = None
    bisections: list[Bisection] = []
    suspects: list[Suspect] = []
    pull_requests: list[PullRequestAnswer] = []
    minimal: str | None = None
    minimal_test: str | None = None
    shrinking: MinimisedScript | None = None
    duplicates: list[Duplicate] = []
    wants_upstream: bool = False
    empty_steps: dict[Step, str] = {}  # in our own words, why one that was asked for gave nothing
    further_trials: list[Trial] = []

    @property
    def causes(self) -> list[Cause]:
        return [cause for cause in (self.cause, self.fix) if cause]


class FollowUp(Message):
    wishes: FollowUpRequest
    verdict: Findings
    so_far: FollowUpResult = FollowUpResult()


class EmptyStepError(Exception):
    """A step has nothing to give. The message says why, in our own words."""
