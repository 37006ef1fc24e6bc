"""Finds the commit that broke or fixed a script, between a good and a bad release.

A library's commits are bisected. torch can't run from source, so each commit that changes the suspected
functions is merged into a wheel and tried by itself.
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
from workers.follow_ups.git_history import REVERTED_COMMIT, describe_commit, message_of
from workers.follow_ups.overlays import MOST_FILES, PYTHON_FILE, Hotpatch, Overlay, WheelOverlay, wheel_files
from workers.schema.follow_up import Bisection, Cause, Commit, DefinitionName, EmptyStepError, Suspect
from workers.schema.triage import Findings
from workers.search.boundaries import cannot_start
from workers.search.resume import Crossing, ResumedInvestigation, torch_frames_in
from workers.verdict.bisect import BAD_IS_LOW, GOOD_IS_LOW, Side, bisect

# Lists of commits are newest first. A commit behaves like the newer release (NEW) or like the older (OLD).
NEW: Side = "low"
OLD: Side = "high"
STRIDES = (0, 1, 4, 16, 64, 256, 1024)
MOST_NAMED = 5
MOST_SUSPECTS = 5
MOST_FRAMES = 4
# Every error passes through these files, whatever its cause.
EXCEPTION_MODULE = re.compile(r"torch/(_dynamo|_inductor)/exc\.py")
NIGHTLY = re.compile(r".*\.dev(\d{4})(\d\d)(\d\d)")
NIGHTLY_BRANCH = "refs/heads/nightly"


def _find_bounds(
    commits: Sequence[str], branch_point: int, side_of: Callable[[str], Side], *, past_branch_point: bool
) -> tuple[int, int] | None:
    """Step back through the commits, and return the indexes of a NEW one and of an earlier OLD one.

    The search starts where the older release branched off. That commit is already NEW if the release branch
    was patched, and then the search goes further back only with `past_branch_point`.
    """
    new = 0
    for index in dict.fromkeys(min(branch_point + stride, len(commits) - 1) for stride in STRIDES):
        side = side_of(commits[index])
        if side == OLD:
            return new, index
        if side == NEW:
            if not past_branch_point:
                break
            new = index
    return None


def bisect_commits(crossing: Crossing, repro: ResumedInvestigation, mirror: Mirror) -> Bisection:
    """Bisect a library's commits between two releases. The result has a commit, a range or a reason."""
    older, newer = crossing.versions
    bisection = Bisection(
        package=crossing.package, repository=mirror.home, change=crossing.change, older=older, newer=newer
    )
    try:
        old, new = mirror.release_commits(older, newer)
        search = _LibraryCommitSearch(crossing, repro, mirror)
        # A release branch may revert a bug that main keeps, so a break may be older than the branch.
        # A fix can't be: an older one would belong to another bug.
        commits = search.between(old, new, past_branch_point=crossing.change == "broke")
        if len(commits) == 1:
            return bisection.model_copy(update={"commit": search.culprit(commits[0])})
        among = [describe_commit(mirror, commit) for commit in commits[::-1][:MOST_NAMED]]
        reason = "the script could not be judged on the commits in that range"
        return bisection.model_copy(update={"among": among, "among_count": len(commits), "reason": reason})
    except (GitError, EmptyStepError) as error:
        return bisection.model_copy(update={"reason": str(error)})


class _LibraryCommitSearch:
    def __init__(self, crossing: Crossing, repro: ResumedInvestigation, mirror: Mirror) -> None:
        self._mirror = mirror
        self._versions = crossing.versions
        self._folders = ("--", f"src/{crossing.package}", crossing.package)
        self._overlays = [Overlay(repro, crossing.package, cell) for cell in crossing.cells[::-1]]
        self._sides = BAD_IS_LOW if crossing.change == "broke" else GOOD_IS_LOW

    def between(self, old: str, new: str, *, past_branch_point: bool = False) -> list[str]:
        """Bisect the first-parent history of `new`. Return the commits that remain suspect, newest first."""
        older, newer = self._versions
        # Only a commit that changes the package can change the outcome.
        commits = self._mirror.hashes("--first-parent", new, *self._folders)
        branch_point = len(self._mirror.hashes("--first-parent", new, f"^{old}", *self._folders))
        if not commits:
            raise EmptyStepError("the repository doesn't hold the package's source")
        self._overlays[0].start(commits[0], commits[min(branch_point, len(commits) - 1)])
        if self._side(commits[0]) == OLD:
            raise EmptyStepError(f"the source tagged {newer} behaves as {older} does, unlike its release")
        bounds = _find_bounds(commits, branch_point, self._side, past_branch_point=past_branch_point)
        if not bounds and branch_point < len(commits) and not self._side(commits[branch_point]):
            bounds = 0, branch_point  # the branch point was skipped, but a later commit may be OLD
        first, end = bisect(*bounds, lambda index: self._side(commits[index])) if bounds else (0, 0)
        if self._side(commits[end]) != OLD:
            raise EmptyStepError(f"no commit that was tried on the way to {newer} behaves as {older} does")
        return commits[first:end]

    def culprit(self, commit: str) -> Commit:
        """Confirm a commit against its parent and describe it. For a merge, bisect the merged branch too."""
        parent, *merged = self._mirror.git("rev-parse", f"{commit}^@").split()
        if not any(self._is_confirmed(overlay, commit, parent) for overlay in self._overlays):
            raise EmptyStepError("the commit that the search found could not be confirmed against its parent")
        described = describe_commit(self._mirror, commit)
        for tip in merged:
            if self._side(tip) != NEW:
                continue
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
        """Return whether a commit is NEW and its parent OLD in one environment, also when repeated."""
        overlay.start(commit, parent)
        sides = [self._sides[overlay.outcome(tested)] for tested in (commit, parent)]
        return sides == [NEW, OLD] and overlay.are_confirmed(commit, parent)


@dataclass(frozen=True)
class _CommitCandidate:
    commit: str
    touches: list[DefinitionName]
    lines: frozenset[str]  # the lines that it adds to those definitions or removes from them


class TorchCommitSearch:
    def __init__(
        self, crossing: Crossing, repro: ResumedInvestigation, mirror: Mirror, seconds: float
    ) -> None:
        self.crossing, self.repro, self.mirror = (
            _narrowed_to_nightlies(crossing, repro.findings),
            repro,
            mirror,
        )
        self.deadline = time.monotonic() + seconds
        self.file_at = cache(lambda commit, file: SourceFile(mirror.file_at(commit, file)))

    def find(self, cause: Cause | None) -> tuple[Bisection, list[Suspect]]:
        """Try the commits that change the cause, or without a cause the traceback's innermost functions.

        Return the result and, if no commit was confirmed, the suspects that could not be tested.
        """
        older, newer = self.crossing.versions
        change, home = self.crossing.change, self.mirror.home
        result = Bisection(package="torch", repository=home, change=change, older=older, newer=newer)
        try:
            candidates = self._candidates(cause.definitions if cause else self._functions_in_traceback())
            patched = _changed_lines(cause.patch.splitlines()) if cause else frozenset()
            untested = sorted(candidates, key=lambda candidate: -len(candidate.lines & patched))
            for candidate in list(untested):
                if time.monotonic() > self.deadline:
                    break
                is_culprit, overlay = self._test(candidate)
                if is_culprit and overlay:
                    commit = describe_commit(self.mirror, candidate.commit)
                    wheel = overlay.under.packages["torch"]
                    return result.model_copy(update={"commit": commit, "laid_over": wheel}), []
                if overlay:
                    untested.remove(candidate)
            suspects = [
                Suspect(
                    **dict(describe_commit(self.mirror, each.commit)),
                    repository=home,
                    change=change,
                    touches=[f"{name.file}:{name.name}" for name in each.touches],
                )
                for each in untested[:MOST_SUSPECTS]
            ]
        except (GitError, EmptyStepError) as error:
            return result.model_copy(update={"reason": str(error)}), []
        reason = (
            f"of {len(candidates)} commits that change the suspected functions, "
            f"{len(candidates) - len(untested)} could be tried on a wheel, and made no difference"
        )
        return result.model_copy(update={"reason": reason}), suspects

    def _functions_in_traceback(self) -> list[DefinitionName]:
        frames = torch_frames_in(self.crossing.bad, self.repro.findings)
        # The paths come from the sandbox and become arguments of git, so they must be validated.
        frames = [each for each in frames if PYTHON_FILE.fullmatch(each.file)]
        frames = [each for each in frames if not EXCEPTION_MODULE.match(each.file)][:MOST_FRAMES]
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

    def _candidates(self, definitions: Sequence[DefinitionName]) -> list[_CommitCandidate]:
        """Return the commits that change these definitions, newest first, without backports and reverts."""
        old, new = (_commit_of(self.mirror, version) for version in self.crossing.versions)
        found: dict[str, _CommitCandidate] = {}
        files = sorted({definition.file for definition in definitions})
        self.mirror.prefetch(f"{old}...{new}", files)
        own = ("--no-merges", "--cherry-pick", "--right-only", f"{old}...{new}")
        for commit in self.mirror.hashes(*own, "--", *files):
            changed = self.mirror.changed_files(f"{commit}^", commit)
            diffs = {name: self._diff(commit, name) for name in definitions if name.file in changed}
            if touches := [name for name, lines in diffs.items() if lines]:
                found[commit] = _CommitCandidate(commit, touches, frozenset().union(*diffs.values()))
        for commit in list(found):  # newest first, so that the revert of a revert keeps the original
            named = REVERTED_COMMIT.search(message_of(self.mirror, commit))
            if named and {commit, named[1]} <= found.keys():
                del found[commit], found[named[1]]
        return list(found.values())

    def _diff(self, commit: str, name: DefinitionName) -> frozenset[str]:
        """Return the lines that a commit changes in a definition, or none if the change is only cosmetic."""
        before = self.file_at(self.mirror.resolve(f"{commit}^"), name.file).lines_named(name.name)
        after = self.file_at(commit, name.file).lines_named(name.name)
        if behaviour_of(before) == behaviour_of(after):
            return frozenset()
        return _changed_lines(difflib.unified_diff(before, after))

    def _test(self, candidate: _CommitCandidate) -> tuple[bool, WheelOverlay | None]:
        """Return whether the commit alone changes the outcome, and an overlay on which it could be judged."""
        parent, answered = f"{candidate.commit}^", None
        wanted = ("good", "bad") if self.crossing.change == "broke" else ("bad", "good")
        for overlay in self._overlays(parent, candidate):
            overlay.start(parent, candidate.commit)
            outcomes = overlay.outcome(parent), overlay.outcome(candidate.commit)
            if outcomes == wanted and overlay.are_confirmed(parent, candidate.commit):
                return True, overlay
            if outcomes in (("good", "good"), ("bad", "bad")):
                answered = overlay
        return False, answered

    def _overlays(self, parent: str, candidate: _CommitCandidate) -> Iterator[WheelOverlay]:
        """Yield overlays with the whole commit, then with only its changes to the suspected definitions."""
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


def _narrowed_to_nightlies(crossing: Crossing, findings: Findings) -> Crossing:
    """Return the same boundary between two nightlies if the verdict found those, or else `crossing`."""
    history = next(history for history in [findings, *findings.others] if history.package == "torch")
    days, cells = history.nightlies, {cell.packages["torch"]: cell for cell in history.cells}
    if crossing.change == "broke":
        good, bad = days.get("last_good"), days.get("first_bad")
    else:
        good, bad = days.get("fixed_in"), days.get("last_bad")
    return replace(crossing, good=cells[good], bad=cells[bad]) if good in cells and bad in cells else crossing


def _commit_of(mirror: Mirror, version: str) -> str:
    """Return the commit that a release or a nightly of torch was built from."""
    nightly = NIGHTLY.fullmatch(version)
    if not nightly:
        return mirror.release_commits(version)[0]
    mirror.fetch(NIGHTLY_BRANCH)  # the subject of each commit there names a commit of main
    subject = f"^{'-'.join(nightly.groups())} nightly release"
    with suppress(GitError):
        found = mirror.git("log", "-1", "--format=%s", f"--grep={subject}", NIGHTLY_BRANCH)
        named = re.search(r"\b[0-9a-f]{40}\b", found)
        if named and (commit := mirror.resolve(named[0])):
            return commit
    raise GitError(f"torch's repository has no commit for {version}")
