"""From two releases of a library to the commit between them that broke the script, or fixed it."""

from collections.abc import Callable, Sequence

from workers.environments.mirror import GitError, Mirror
from workers.follow_ups.crossings import Crossing
from workers.follow_ups.overlays import Overlay, describe
from workers.schema.follow_up import Bisection, Commit, EmptyStepError
from workers.search.boundaries import cannot_start
from workers.search.resume import ResumedInvestigation
from workers.verdict.bisect import BAD_IS_LOW, GOOD_IS_LOW, Side, bisect

# A line of commits runs from the newest back. Each behaves as the newer release does, or as the older.
NEW: Side = "low"
OLD: Side = "high"
STRIDES = (0, 1, 4, 16, 64, 256, 1024)
MOST_NAMED = 5


def reach_back(
    line: Sequence[str], fork: int, side_of: Callable[[str], Side], *, past_new: bool
) -> tuple[int, int] | None:
    """Find the indexes of a new commit and of an old one behind it.

    The older release branched off at `fork`. If it got a change of its own there, the fork is new already.
    """
    new = 0
    for index in dict.fromkeys(min(fork + stride, len(line) - 1) for stride in STRIDES):
        side = side_of(line[index])
        if side == OLD:
            return new, index
        if side == NEW:
            if not past_new:
                break
            new = index
    return None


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
        among = [describe(mirror, commit) for commit in commits[::-1][:MOST_NAMED]]
        reason = "the script gives no answer on the commits around it"
        return bisection.model_copy(update={"among": among, "among_count": len(commits), "reason": reason})
    except (GitError, EmptyStepError) as error:
        return bisection.model_copy(update={"reason": str(error)})


class _CommitSearch:
    def __init__(self, crossing: Crossing, repro: ResumedInvestigation, mirror: Mirror) -> None:
        self._mirror = mirror
        self._versions = crossing.versions
        self._folders = ("--", f"src/{crossing.package}", crossing.package)
        self._overlays = [Overlay(repro, crossing.package, cell) for cell in crossing.cells[::-1]]
        self._sides = BAD_IS_LOW if crossing.change == "broke" else GOOD_IS_LOW

    def between(self, old: str, new: str, *, past_new: bool = False) -> list[str]:
        """The commits of the newer one's own line that may have made the change, newest first."""
        older, newer = self._versions
        # Only a commit that changes the package can change the outcome.
        line = self._mirror.hashes("--first-parent", new, *self._folders)
        fork = len(self._mirror.hashes("--first-parent", new, f"^{old}", *self._folders))
        if not line:
            raise EmptyStepError("the repository doesn't hold the package's source")
        self._overlays[0].start(line[0], line[min(fork, len(line) - 1)])
        if self._side(line[0]) == OLD:
            raise EmptyStepError(f"the source tagged {newer} behaves as {older} does, unlike its release")
        bounds = reach_back(line, fork, self._side, past_new=past_new)
        if not bounds and fork < len(line) and not self._side(line[fork]):
            bounds = 0, fork  # an old commit may yet lie on this side of it
        first, end = bisect(*bounds, lambda index: self._side(line[index])) if bounds else (0, 0)
        if self._side(line[end]) != OLD:
            raise EmptyStepError(f"no commit that was tried on the way to {newer} behaves as {older} does")
        return line[first:end]

    def culprit(self, commit: str) -> Commit:
        """The commit itself, or if it is a merge, the one inside it."""
        parent, *merged = self._mirror.git("rev-parse", f"{commit}^@").split()
        if not any(self._is_confirmed(overlay, commit, parent) for overlay in self._overlays):
            raise EmptyStepError("the commit that the search found could not be confirmed against its parent")
        described = describe(self._mirror, commit)
        for tip in (commit for commit in merged if self._side(commit) == NEW):
            try:
                inner, *more = self.between(parent, tip)
                found = described if more else self.culprit(inner)
            except EmptyStepError:
                continue
            return found.model_copy(update={"pull_request": described.pull_request or found.pull_request})
        return described

    def _side(self, commit: str) -> Side:
        newer, older = self._overlays
        # An early commit may need the dependencies of the older release.
        overlay = older if cannot_start(newer.observe(commit)) else newer
        return self._sides[overlay.outcome(commit)]

    def _is_confirmed(self, overlay: Overlay, commit: str, parent: str) -> bool:
        """Both in one environment, so that nothing else can be the cause."""
        overlay.start(commit, parent)
        sides = [self._sides[overlay.outcome(tested)] for tested in (commit, parent)]
        return sides == [NEW, OLD] and overlay.are_confirmed(commit, parent)
