"""The commits of torch, which is too large to build, that touch the traceback's files and functions."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress

from workers.environments.mirror import GitError, Mirror
from workers.follow_ups.crossings import crossings, failure_in
from workers.follow_ups.overlays import describe
from workers.schema.follow_up import EmptyStepError, Suspect
from workers.schema.observation import Frame
from workers.schema.triage import Findings

MOST_SUSPECTS = 5
MOST_FRAMES = 12
# The frames come out of the sandbox, and go into git's arguments.
SOURCE_FILE = re.compile(r"torch(/\w+)+\.py", re.ASCII)
# Every error passes through these, whatever its cause.
RAISING = re.compile(r"torch/(_dynamo|_inductor)/exc\.py")
FILE_WEIGHT, FUNCTION_WEIGHT, LINE_WEIGHT = 0.1, 1.0, 2.0
OUTWARD_DECAY = 0.7
# A commit that changes more files than this is likelier a reformatting than a cause.
BROAD_FILES = 30
NIGHTLY = re.compile(r".*\.dev(\d{4})(\d\d)(\d\d)")
NIGHTLY_BRANCH = "refs/heads/nightly"


def regression_frames(findings: Findings) -> tuple[tuple[str, str], list[Frame]]:
    """The last good and the first bad torch, and the latter's traceback. Raises EmptyStepError."""
    crossing = next((c for c in crossings(findings) if (c.package, c.change) == ("torch", "broke")), None)
    if not crossing:
        raise EmptyStepError("no earlier torch was seen to pass")
    history = next(history for history in [findings, *findings.others] if history.package == "torch")
    versions, cell = crossing.versions, crossing.bad
    if "first_bad" in history.nightlies:
        versions = history.nightlies["last_good"], history.nightlies["first_bad"]
        cell = next((cell for cell in history.cells if cell.packages["torch"] == versions[1]), cell)
    failure = failure_in(cell, findings)
    frames = failure.error.frames if failure and failure.error and failure.kind == "error" else []
    usable = [
        frame for frame in frames if SOURCE_FILE.fullmatch(frame.file) and not RAISING.match(frame.file)
    ]
    if not usable:
        raise EmptyStepError("the failure has no traceback through torch")
    return versions, usable[:MOST_FRAMES]


def find_suspects(mirror: Mirror, versions: tuple[str, str], frames: Sequence[Frame]) -> list[Suspect]:
    """The likeliest first. Raises GitError."""
    old, new = (_commit_of(mirror, version) for version in versions)
    candidates = _candidates(mirror, old, new, [frame.file for frame in frames])
    scores: defaultdict[str, float] = defaultdict(float)
    touches: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for depth, frame in enumerate(frames):
        for weight, place, selector in _places(mirror, new, frame):
            log = mirror.git("log", "--format=commit %H", "--no-patch", f"{old}..{new}", *selector)
            commits = [
                commit for commit in re.findall(r"^commit (\w+)$", log, re.MULTILINE) if commit in candidates
            ]
            # A place that few commits touch says more of each.
            for commit in commits:
                scores[commit] += weight * OUTWARD_DECAY**depth / len(commits)
                touches[commit][place] = frame.file
    breadth = {commit: _files_changed(mirror, commit) for commit in _best(scores, 4 * MOST_SUSPECTS)}
    weighed = {commit: scores[commit] / max(1, files / BROAD_FILES) for commit, files in breadth.items()}
    return [
        Suspect(**dict(describe(mirror, commit)), repository=mirror.home, touches=_narrowest(touches[commit]))
        for commit in _best(weighed, MOST_SUSPECTS)
    ]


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


def _candidates(mirror: Mirror, old: str, new: str, files: list[str]) -> set[str]:
    """Without what the good release's branch has too, and what was reverted before the bad one."""
    ours = mirror.hashes("--no-merges", "--cherry-pick", "--right-only", f"{old}...{new}", "--", *files)
    commits = set(ours)
    reverts = mirror.hashes("--grep=This reverts commit", f"{old}..{new}", "--", *files)
    for revert in reverts:  # newest first, so the revert of a revert leaves the original in
        named = re.search(r"This reverts commit (\w+)", mirror.git("log", "-1", "--format=%B", revert))
        if named and {revert, named[1]} <= commits:
            commits -= {revert, named[1]}
    return commits


def _places(mirror: Mirror, commit: str, frame: Frame) -> Iterator[tuple[float, str, list[str]]]:
    """Each with its weight, its name and git's words for it. Names are the repository's, not the frame's."""
    try:
        tree = ast.parse(mirror.git("cat-file", "blob", f"{commit}:{frame.file}"))
    except GitError:
        return  # generated when torch is built
    except SyntaxError:
        tree = ast.Module([], [])
    yield FILE_WEIGHT, frame.file, ["--", frame.file]
    holding = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef) and node.lineno <= frame.line <= (node.end_lineno or 0)
    ]
    if holding and holding[-1].name == frame.function:
        function = holding[-1]
        name = f"{frame.file}:{function.name}"
        yield FUNCTION_WEIGHT, name, [f"-L{function.lineno},{function.end_lineno}:{frame.file}"]
        yield LINE_WEIGHT, name, [f"-L{frame.line},{frame.line}:{frame.file}"]


def _files_changed(mirror: Mirror, commit: str) -> int:
    return len(mirror.git("diff-tree", "-r", "--name-only", "--no-commit-id", commit).splitlines())


def _best(scores: dict[str, float], count: int) -> list[str]:
    return sorted(scores, key=lambda commit: -scores[commit])[:count]


def _narrowest(places: dict[str, str]) -> list[str]:
    """The functions, then the files in which no function was touched."""
    functions = {place: file for place, file in places.items() if place != file}
    return [*functions, *(place for place in places if place not in {*functions, *functions.values()})]
