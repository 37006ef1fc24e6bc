"""From two releases of a library to the commit between them that broke the script, or fixed it."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Literal

from workers.environments.mirror import GitError, Mirror
from workers.follow_ups.crossings import Crossing
from workers.follow_ups.overlays import Overlay, describe
from workers.investigation.boundaries import cannot_start
from workers.investigation.resume import ResumedInvestigation
from workers.schema.follow_up import Bisection, Commit, EmptyStepError
from workers.schema.triage import Outcome

Side = Literal["old", "new"]  # whose behaviour a commit has: the older release's or the newer one's
SideOf = Callable[[str], Side | None]

# With so many silent commits between the bounds, they are taken for one run, and its ends are looked for.
SILENT_RUN = 3
# Past this, the rest of the run is taken to be silent too.
MOST_SILENT = 16
STRIDES = (0, 1, 4, 16, 64, 256, 1024)
MOST_NAMED = 5


def reach_back(line: Sequence[str], fork: int, side_of: SideOf, *, past_new: bool) -> tuple[int, int] | None:
    """The places of a new commit and of an old one behind it. `line` runs from the newest commit back.

    The older release branched off at `fork`. If it got a change of its own there, the fork is new already.
    """
    new = 0
    for place in dict.fromkeys(min(fork + stride, len(line) - 1) for stride in STRIDES):
        side = side_of(line[place])
        if side == "old":
            return new, place
        if side == "new" and not past_new:
            break
        new = place if side else new
    return None


def narrow(line: Sequence[str], new: int, old: int, side_of: SideOf) -> tuple[int, int]:
    """The same two places, as near to each other as they can be brought."""
    silent: list[int] = []
    while (
        place := _next_place([new, *sorted(each for each in silent if new < each < old), old])
    ) is not None:
        match side_of(line[place]):
            case "new":
                new = place
            case "old":
                old = place
            case None:
                silent.append(place)
    return new, old


def _next_place(tried: list[int]) -> int | None:
    gaps = [(near, far) for near, far in pairwise(tried) if far - near > 1]
    at_the_ends = [(near, far) for near, far in gaps if near == tried[0] or far == tried[-1]]
    silent = len(tried) - 2
    if silent >= MOST_SILENT or (silent >= SILENT_RUN and at_the_ends):
        gaps = at_the_ends
    return sum(max(gaps, key=lambda gap: gap[1] - gap[0])) // 2 if gaps else None


def bisect_commits(crossing: Crossing, repro: ResumedInvestigation, mirror: Mirror) -> Bisection:
    older, newer = crossing.versions
    bisection = Bisection(
        package=crossing.package, repository=mirror.home, change=crossing.change, older=older, newer=newer
    )
    try:
        old, new = mirror.release_commits(older, newer)
        search = _CommitSearch(crossing, repro, mirror)
        # A release branch may revert a bug that its main line keeps. An earlier fix is another bug's.
        commits = search.between(old, new, past_new=crossing.change == "broke")
        if len(commits) == 1:
            return bisection.model_copy(update={"commit": search.culprit(commits[0])})
        among = [describe(mirror, each) for each in commits[::-1][:MOST_NAMED]]
        reason = "the script gives no answer on the commits round it"
        return bisection.model_copy(update={"among": among, "among_count": len(commits), "reason": reason})
    except (GitError, EmptyStepError) as error:
        return bisection.model_copy(update={"reason": str(error)})


class _CommitSearch:
    def __init__(self, crossing: Crossing, repro: ResumedInvestigation, mirror: Mirror) -> None:
        self._mirror = mirror
        self._versions = crossing.versions
        self._folders = ("--", f"src/{crossing.package}", crossing.package)
        self._overlays = [Overlay(repro, crossing.package, cell) for cell in crossing.cells[::-1]]
        broke = crossing.change == "broke"
        self._sides: dict[Outcome, Side] = {
            "bad": "new" if broke else "old",
            "good": "old" if broke else "new",
        }

    def between(self, old: str, new: str, *, past_new: bool = False) -> list[str]:
        """The commits of the newer one's own line that may have made the change, newest first."""
        older, newer = self._versions
        # Only a commit that changes the package can change the outcome.
        line = self._mirror.hashes("--first-parent", new, *self._folders)
        fork = len(self._mirror.hashes("--first-parent", new, f"^{old}", *self._folders))
        if not line:
            raise EmptyStepError("the repository doesn't hold the package's source")
        self._overlays[0].start(line[0], line[min(fork, len(line) - 1)])
        if self._side(line[0]) == "old":
            raise EmptyStepError(f"the source tagged {newer} behaves as {older} does, unlike its release")
        bounds = reach_back(line, fork, self._side, past_new=past_new)
        if not bounds and fork < len(line) and not self._side(line[fork]):
            bounds = 0, fork  # an old commit may yet lie on this side of it
        first, end = narrow(line, *bounds, self._side) if bounds else (0, 0)
        if self._side(line[end]) != "old":
            raise EmptyStepError(f"no commit that was tried on the way to {newer} behaves as {older} does")
        return line[first:end]

    def culprit(self, commit: str) -> Commit:
        """The commit itself, or if it is a merge, the one inside it."""
        parent, *merged = self._mirror.git("rev-parse", f"{commit}^@").split()
        if not any(self._is_confirmed(overlay, commit, parent) for overlay in self._overlays):
            raise EmptyStepError("the commit that the search found could not be confirmed against its parent")
        described = describe(self._mirror, commit)
        for tip in (each for each in merged if self._side(each) == "new"):
            try:
                inner, *more = self.between(parent, tip)
                found = described if more else self.culprit(inner)
            except EmptyStepError:
                continue
            return found.model_copy(update={"pull_request": described.pull_request or found.pull_request})
        return described

    def _side(self, commit: str) -> Side | None:
        newer, older = self._overlays
        # An early commit may need the dependencies of the older release.
        overlay = older if cannot_start(newer.observe(commit)) else newer
        return self._sides.get(overlay.outcome(commit))

    def _is_confirmed(self, overlay: Overlay, commit: str, parent: str) -> bool:
        """Both in one environment, so that nothing else can be the cause."""
        overlay.start(commit, parent)
        sides = [self._sides.get(overlay.outcome(each)) for each in (commit, parent)]
        return sides == ["new", "old"] and overlay.repeats(commit, parent)
