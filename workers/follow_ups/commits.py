"""From two releases of a library to the commit between them that broke the script, or fixed it.

The commit of torch that broke or fixed a script: those that change the cause are each tried on a wheel.
"""

import difflib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

from workers.environments.mirror import GitError, Mirror
from workers.follow_ups.cause.definitions import SourceFile, behaviour_of
from workers.follow_ups.git_history import REVERTED_COMMIT, message_of
from workers.follow_ups.hotpatch import MOST_FILES, PYTHON_FILE, Hotpatch, wheel_files
from workers.follow_ups.overlays import Crossing, Overlay, WheelOverlay, describe, failure_in
from workers.schema.follow_up import Bisection, Cause, Commit, DefinitionName, EmptyStepError, Suspect
from workers.schema.triage import Findings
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


MOST_SUSPECTS = 5
MOST_FRAMES = 4
# Every error passes through these, whatever its cause.
RAISING = re.compile(r"torch/(_dynamo|_inductor)/exc\.py")
NIGHTLY = re.compile(r".*\.dev(\d{4})(\d\d)(\d\d)")
NIGHTLY_BRANCH = "refs/heads/nightly"


@dataclass(frozen=True)
class CommitCandidate:
    commit: str
    touches: list[DefinitionName]
    lines: frozenset[str]  # that it adds to those definitions, or removes


class TorchCommitSearch:
    def __init__(
        self, crossing: Crossing, repro: ResumedInvestigation, mirror: Mirror, seconds: float
    ) -> None:
        self.crossing, self.repro, self.mirror = _to_the_day(crossing, repro.findings), repro, mirror
        self.deadline = time.monotonic() + seconds
        self.file_at = cache(lambda commit, file: SourceFile(mirror.file_at(commit, file)))

    def find(self, cause: Cause | None) -> tuple[Bisection, list[Suspect]]:
        """Without a cause, the traceback's innermost functions are taken for it."""
        older, newer = self.crossing.versions
        change, home = self.crossing.change, self.mirror.home
        result = Bisection(package="torch", repository=home, change=change, older=older, newer=newer)
        try:
            candidates = self._candidates(cause.definitions if cause else self._in_the_traceback())
            cure = _changed_lines(cause.patch.splitlines()) if cause else frozenset()
            untested = sorted(candidates, key=lambda candidate: -len(candidate.lines & cure))
            for candidate in list(untested):
                if time.monotonic() > self.deadline:
                    break
                is_the_one, overlay = self._test(candidate)
                if is_the_one and overlay:
                    commit = describe(self.mirror, candidate.commit)
                    return result.model_copy(
                        update={"commit": commit, "laid_over": overlay.under.packages["torch"]}
                    ), []
                if overlay:
                    untested.remove(candidate)
            suspects = [
                Suspect(
                    **dict(describe(self.mirror, each.commit)),
                    repository=home,
                    change=change,
                    touches=[f"{name.file}:{name.name}" for name in each.touches],
                )
                for each in untested[:MOST_SUSPECTS]
            ]
        except (GitError, EmptyStepError) as error:
            return result.model_copy(update={"reason": str(error)}), []
        reason = (
            f"of {len(candidates)} that change the suspected functions, "
            f"{len(candidates) - len(untested)} could be tried on a wheel, and made no difference"
        )
        return result.model_copy(update={"reason": reason}), suspects

    def _in_the_traceback(self) -> list[DefinitionName]:
        failure = failure_in(self.crossing.bad, self.repro.findings)
        frames = failure.error.frames if failure and failure.error and failure.kind == "error" else []
        # They come out of the sandbox, and go into git's arguments.
        frames = [
            each for each in frames if PYTHON_FILE.fullmatch(each.file) and not RAISING.match(each.file)
        ]
        frames = frames[:MOST_FRAMES]
        texts = wheel_files(self.crossing.bad, self.repro, [frame.file for frame in frames])
        names = [
            DefinitionName(file=frame.file, name=definition.name)
            for frame, text in zip(frames, texts, strict=True)
            for definition in SourceFile(text).definitions.values()
            if definition.kind == "function" and frame.line in definition.body_lines
        ]
        if not names:
            raise EmptyStepError("no cause was found, and the failure has no traceback through torch")
        return list(dict.fromkeys(names))

    def _candidates(self, definitions: Sequence[DefinitionName]) -> list[CommitCandidate]:
        """Newest first. Without what the older release's branch has too, and what was reverted."""
        old, new = (_commit_of(self.mirror, version) for version in self.crossing.versions)
        found: dict[str, CommitCandidate] = {}
        files = sorted({definition.file for definition in definitions})
        self.mirror.prefetch(f"{old}...{new}", files)
        own = ("--no-merges", "--cherry-pick", "--right-only", f"{old}...{new}")
        for commit in self.mirror.hashes(*own, "--", *files):
            changed = self.mirror.changed_files(f"{commit}^", commit)
            diffs = {name: self._diff(commit, name) for name in definitions if name.file in changed}
            if touches := [name for name, lines in diffs.items() if lines]:
                found[commit] = CommitCandidate(commit, touches, frozenset().union(*diffs.values()))
        for commit in list(found):  # newest first, so the revert of a revert leaves the original in
            named = REVERTED_COMMIT.search(message_of(self.mirror, commit))
            if named and {commit, named[1]} <= found.keys():
                del found[commit], found[named[1]]
        return list(found.values())

    def _diff(self, commit: str, name: DefinitionName) -> frozenset[str]:
        """Empty unless the commit changes what the definition does."""
        before, after = (
            [
                line
                for key, each in file.definitions.items()
                if key[0] == name.name
                for line in file.lines_of(each)
            ]
            for file in (
                self.file_at(self.mirror.resolve(f"{commit}^"), name.file),
                self.file_at(commit, name.file),
            )
        )
        if behaviour_of(before) == behaviour_of(after):
            return frozenset()
        return _changed_lines(difflib.unified_diff(before, after))

    def _test(self, candidate: CommitCandidate) -> tuple[bool, WheelOverlay | None]:
        """Whether the commit alone turns the outcome, and an overlay on which it got an answer."""
        parent, answered = f"{candidate.commit}^", None
        wanted = ("good", "bad") if self.crossing.change == "broke" else ("bad", "good")
        for overlay in self._overlays(parent, candidate):
            overlay.start(parent, candidate.commit)
            outcomes = overlay.outcome(parent), overlay.outcome(candidate.commit)
            if outcomes == wanted and overlay.are_confirmed(parent, candidate.commit):
                return True, overlay
            answered = overlay if outcomes[0] == outcomes[1] != "other" else answered
        return False, answered

    def _overlays(self, parent: str, candidate: CommitCandidate) -> Iterator[WheelOverlay]:
        """The whole commit, which others may build on. Then only its changes to the cause."""
        whole = list(filter(PYTHON_FILE.fullmatch, self.mirror.changed_files(parent, candidate.commit)))
        patches = [Hotpatch(self.mirror, parent, candidate.commit, whole)] if len(whole) <= MOST_FILES else []
        files = sorted({name.file for name in candidate.touches})
        patches.append(Hotpatch(self.mirror, parent, candidate.commit, files, candidate.touches))
        for patch, cell in product(patches, (self.crossing.bad, self.crossing.good)):
            overlay = patch.laid_over(cell, self.repro, forced=True)
            if overlay and overlay.sources[parent] != overlay.sources[candidate.commit]:
                yield overlay


def _changed_lines(diff: Iterable[str]) -> frozenset[str]:
    return frozenset(line[1:].strip() for line in diff if re.match(r"[-+](?![-+]{2} )", line)) - {""}


def _to_the_day(crossing: Crossing, findings: Findings) -> Crossing:
    """The same boundary between two nightlies, where the verdict has them."""
    history = next(history for history in [findings, *findings.others] if history.package == "torch")
    days, cells = history.nightlies, {cell.packages["torch"]: cell for cell in history.cells}
    if crossing.change == "broke":
        good, bad = days.get("last_good"), days.get("first_bad")
    else:
        good, bad = days.get("fixed_in"), days.get("last_bad")
    return replace(crossing, good=cells[good], bad=cells[bad]) if good in cells and bad in cells else crossing


def _commit_of(mirror: Mirror, version: str) -> str:
    """Each night has a commit on the branch `nightly`, whose subject names the main branch's."""
    night = NIGHTLY.fullmatch(version)
    if not night:
        return mirror.release_commits(version)[0]
    mirror.fetch(NIGHTLY_BRANCH)
    subject = f"^{'-'.join(night.groups())} nightly release"
    with suppress(GitError):
        named = re.search(
            r"\b[0-9a-f]{40}\b", mirror.git("log", "-1", "--format=%s", f"--grep={subject}", NIGHTLY_BRANCH)
        )
        if named and (commit := mirror.resolve(named[0])):
            return commit
    raise GitError(f"torch's repository has no commit for {version}")
