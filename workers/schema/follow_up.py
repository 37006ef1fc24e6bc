"""The request and the results of a follow-up, which is extra work after a verdict, such as minimising."""

from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from workers.schema.triage import Cell, Findings, Message, Override, Trial

Step = Literal["duplicates", "cause", "suspects", "commit", "minimise", "upstream"]
Change = Literal["broke", "fixed"]
# What a pull request does to a script's failure. `brings` means that it introduces the failure. `breaks` and
# `untouched` occur only when a pull request is checked against all stored scripts.
Effect = Literal[
    "fixes", "changes-error", "nothing", "brings", "base-passes", "breaks", "untouched", "no-answer"
]
DRAFT, MINIMAL, TEST = "draft", "minimal script", "pytest test"  # prefixes of `Trial.form` while minimising
PATCHED = "with patch"
MOST_PULL_REQUESTS = 5
MOST_RULED_OUT = 20
# These two are put into URLs, so their patterns are strict.
Hash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{40,64}$")]
Repository = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]+/[A-Za-z0-9_.-]+$")]


class PullRequest(Message):
    repository: str | None = None  # `owner/repo` or a package name. None means the repository.
    number: Annotated[int, Field(gt=0, lt=10**9)]

    def of(self, own_repository: str) -> "PullRequest":
        """Return this pull request with `own_repository` as its repository, if it names none."""
        return self.model_copy(update={"repository": self.repository or own_repository})

    def __str__(self) -> str:
        return f"{self.repository or ''}#{self.number}"


class DuplicateCandidate(Message):
    """An earlier issue with the same failure and version boundary, and the workarounds that helped it."""

    source: str  # the earlier issue, as `owner/repo#123`
    overrides: list[Override] = []
    releases: list[tuple[str, str]] = []  # each (package, version) that avoids its failure


class FollowUpRequest(Message):
    asked: list[Step] = []  # the steps that a person requested
    unasked: list[Step] = []  # steps that run automatically, and are not mentioned if they find nothing
    pull_requests: list[PullRequest] = []  # the pull requests to test the script on
    relatives: list[DuplicateCandidate] = []  # the earlier issues for the `duplicates` step to check

    def __bool__(self) -> bool:
        return bool(self.asked or self.unasked or self.pull_requests)


class Commit(Message):
    hash: Hash
    subject: str  # the first line of its message
    pull_request: int | None = None


class Bisection(Message):
    """The result of searching between two releases for the commit that broke or fixed a script."""

    package: str
    repository: Repository
    change: Change
    older: str
    newer: str
    commit: Commit | None = None  # the commit found, after it was confirmed against its parent
    laid_over: str | None = None  # the torch wheel that the commit was applied to for that confirmation
    # The first few candidates, if untestable commits kept the search from choosing one.
    among: list[Commit] = []
    among_count: int = 0  # the number of all such candidates
    reason: str | None = None  # Why no commit is named. The bot writes this text, never the sandbox.


class DefinitionName(Message):
    file: str
    name: str


class Cause(Message):
    """The changed definitions that make the script pass on one release and fail on the other."""

    package: str
    good: str
    bad: str
    verified: bool  # whether trials confirmed the patch
    definitions: list[DefinitionName]
    patch: str  # fixes the bad release, when applied with `patch -p1` in its site-packages
    compiles_less: bool = False  # the patched release has more graph breaks than the good one
    both_ways: bool = False  # the good release also fails when it is given the bad release's definitions


class CauseSearch(Message):
    """The statistics of one search for a `Cause`, whether or not it found one."""

    package: str
    change: Change
    good: str
    bad: str
    candidates: int  # the number of changed definitions that the script runs
    trials: int
    ruled_out: list[DefinitionName] = []  # if no cause was found, the likeliest candidates that had no effect
    ruled_out_count: int = 0
    is_complete: bool  # False if the time ran out


class Suspect(Commit):
    """A commit that changed relevant code, but was not tested."""

    repository: Repository
    change: Change = "broke"
    touches: list[str]  # the definitions that it changes, of those in the cause or else in the traceback
    tested: Literal[False] = False


class PullRequestAnswer(Message):
    """The result of running a script on a pull request's base and head commits."""

    asked: PullRequest
    effect: Effect
    repository: Repository | None = None
    head: Hash | None = None
    base: Hash | None = None
    cell: Cell | None = None  # the environment that both commits were applied to
    reason: str | None = None  # An explanation. The bot writes this text, never the sandbox.
    error: str | None = None  # The error on the head commit. This is untrusted text from the sandbox.


class MinimisedScript(Message):
    lines_before: int
    lines_after: int
    is_complete: bool  # False if the time ran out
    evidence: str  # The minimal script's failure. This is untrusted text from the sandbox.
    fails_on: list[Cell]
    passes_on: list[Cell]


class BorrowedWorkaround(Message):
    """A workaround from a duplicate issue, and whether it also helps this one."""

    title: str
    works: bool | None  # None if it was not tried, or if its trial was inconclusive
    is_tried: bool = True  # False for a release outside the matrix


class Duplicate(Message):
    source: str
    workarounds: list[BorrowedWorkaround] = []


class FollowUpResult(Message):
    """Everything that the follow-ups of one verdict have found so far."""

    cause: Cause | None = None  # the change that broke the script in `first_bad`
    fix: Cause | None = None  # the change that fixed it in `fixed_in`
    cause_searches: list[CauseSearch] = []
    first_bad_commit: Hash | None = None
    fixed_by_commit: Hash | None = None
    bisections: list[Bisection] = []
    suspects: list[Suspect] = []
    pull_requests: list[PullRequestAnswer] = []
    minimal: str | None = None  # the minimised script
    minimal_test: str | None = None  # that script as a pytest test
    shrinking: MinimisedScript | None = None  # how far it was minimised, and where it was checked
    duplicates: list[Duplicate] = []
    wants_upstream: bool = False  # whether to draft an issue for PyTorch's tracker
    empty_steps: dict[Step, str] = {}  # for each requested step that found nothing, the reason
    further_trials: list[Trial] = []  # the trials that were run in addition to the verdict's

    @property
    def causes(self) -> list[Cause]:
        return [cause for cause in (self.cause, self.fix) if cause]


class FollowUp(Message):
    request: FollowUpRequest  # the steps to run
    verdict: Findings
    so_far: FollowUpResult = FollowUpResult()  # the results of earlier follow-ups


class EmptyStepError(Exception):
    """A follow-up step found nothing. The message says why, and holds no text from the sandbox."""
