"""From two releases of a library to the commit between them that broke the script, or fixed it."""

from workers.environments.mirror import GitError, Mirror
from workers.follow_ups.crossings import Crossing
from workers.follow_ups.halving import Side, narrow, reach_back
from workers.follow_ups.messages import Bisection, Commit, EmptyStepError
from workers.follow_ups.overlays import Overlay, describe
from workers.investigation.boundaries import cannot_start
from workers.investigation.restoring import Repro
from workers.messages import Outcome

MOST_NAMED = 5


def bisect_commits(crossing: Crossing, repro: Repro, mirror: Mirror) -> Bisection:
    older, newer = crossing.versions
    bisection = Bisection(
        package=crossing.package, repository=mirror.home, change=crossing.change, older=older, newer=newer
    )
    try:
        old, new = mirror.release_commits(older, newer)
        search = _Search(crossing, repro, mirror)
        # A release branch may revert a bug that its main line keeps. An earlier fix is another bug's.
        commits = search.between(old, new, past_new=crossing.change == "broke")
        if len(commits) == 1:
            return bisection.model_copy(update={"commit": search.culprit(commits[0])})
        among = [describe(mirror, each) for each in commits[::-1][:MOST_NAMED]]
        reason = "the script gives no answer on the commits round it"
        return bisection.model_copy(update={"among": among, "among_count": len(commits), "reason": reason})
    except (GitError, EmptyStepError) as error:
        return bisection.model_copy(update={"reason": str(error)})


class _Search:
    def __init__(self, crossing: Crossing, repro: Repro, mirror: Mirror) -> None:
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
