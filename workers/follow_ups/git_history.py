"""Reads pull requests out of a git history: GitHub's merges, ghstack's branches and PyTorch's merge bot."""

import re

from workers.environments.mirror import MAIN, Mirror
from workers.schema.follow_up import EmptyStepError

Span = tuple[str, str]  # a change, as the commits before and after it

IN_THE_SUBJECT = re.compile(r"\(#(\d{1,9})\)|^Merge pull request #(\d{1,9})", re.ASCII)
# PyTorch's merge bot makes a new commit on the main branch, and ends its message with these.
RESOLVED = re.compile(r"^Pull[ -]Request(?: resolved)?: (\S+)/pull/(\d{1,9})\s*$", re.MULTILINE | re.ASCII)
DEPENDENCIES = re.compile(r"^(?:ghstack|Stack) dependencies: (.*)", re.MULTILINE)
REVERTED_COMMIT = re.compile(r"^This reverts commit ([0-9a-f]{7,64})", re.MULTILINE)
REVERTED_PULL_REQUEST = re.compile(r"^Reverted \S+/pull/(\d{1,9})", re.MULTILINE | re.ASCII)
MADE_BY_GHSTACK = "[ghstack-poisoned]"
GHSTACK_HEAD = re.compile(r"(refs/heads/gh/.+/)head")
RELEASE_TAG = re.compile(r"refs/tags/v?\d")  # others, such as ciflow/trunk/123, only start CI
MOST_DEPENDENCIES = 50


def message_of(mirror: Mirror, commit: str) -> str:
    return mirror.git("log", "-1", "--format=%B", commit)


def pull_request_of(mirror: Mirror, commit: str) -> int | None:
    """Return the pull request that brought a commit. A revert also names the one that it undoes."""
    message = message_of(mirror, commit)
    undone = {int(number) for number in REVERTED_PULL_REQUEST.findall(message)}
    for reverted in filter(mirror.resolve, REVERTED_COMMIT.findall(message)):
        undone.update(_numbers_in(message_of(mirror, reverted)))
    return next((number for number in _numbers_in(message) if number not in undone), None)


def _numbers_in(message: str) -> list[int]:
    subject = re.sub(r'".*"', "", message.partition("\n")[0])  # what is quoted is another commit's
    in_subject = [squashed or merged for squashed, merged in IN_THE_SUBJECT.findall(subject)]
    in_trailers = [number for _, number in RESOLVED.findall(message)]
    return [int(number) for number in in_subject[-1:] + in_trailers[-1:]]


def head_and_base(mirror: Mirror, number: int) -> tuple[str, str]:
    """Return two commits that differ by the pull request alone. Raises EmptyStepError."""
    mirror.fetch(f"refs/pull/{number}/")
    landed = _landed_commit(mirror, number, MAIN)
    if landed and not _is_reverted(mirror, landed):
        return landed, _parent_of(mirror, landed)
    try:
        return _from_its_branch(mirror, number)  # after a revert it may have been mended there
    except EmptyStepError:
        if not landed:
            raise
        return landed, _parent_of(mirror, landed)


def changes_beneath(mirror: Mirror, base: str, head: str) -> list[Span]:
    """Return the changes of the pull requests that this one is stacked on, the lowest first."""
    if _is_on_main(mirror, head):
        listed = "".join(DEPENDENCIES.findall(message_of(mirror, head))[-1:])
        numbers = re.findall(r"#(\d{1,9})", listed, re.ASCII)[:MOST_DEPENDENCIES]
        landed = filter(None, (_landed_commit(mirror, int(number), base) for number in numbers))
        return [(_parent_of(mirror, commit), commit) for commit in landed]
    if _is_on_main(mirror, base):
        return []
    mirror.fetch("refs/heads/release", "refs/tags/v")
    releases = [
        ref for ref in _refs(mirror) if RELEASE_TAG.match(ref) or ref.startswith("refs/heads/release")
    ]
    return [(mirror.git("merge-base", base, MAIN, *releases).strip(), base)]


def _landed_commit(mirror: Mirror, number: int, branch: str) -> str | None:
    """Return the newest commit that the merge bot made of the pull request."""
    for commit in mirror.hashes("--extended-regexp", f"--grep=^Pull.Request.*/pull/{number}\\s*$", branch):
        # A message may quote another's trailer, and a fork's history has the numbers of its upstream.
        for repository, named in RESOLVED.findall(message_of(mirror, commit))[-1:]:
            is_ours = repository.lower().endswith(f"/{mirror.home.lower()}")
            if is_ours and int(named) == number and pull_request_of(mirror, commit) is not None:
                return commit
    return None


def _is_reverted(mirror: Mirror, commit: str) -> bool:
    return bool(mirror.hashes(f"--grep=^This reverts commit {commit}", f"{commit}..{MAIN}"))


def _from_its_branch(mirror: Mirror, number: int) -> tuple[str, str]:
    head = mirror.resolve(f"refs/pull/{number}/head")
    if not head:
        raise EmptyStepError(f"{mirror.package}'s repository has no such pull request")
    # While it is open, GitHub keeps a trial merge into the branch that it is for.
    trial_merge = f"refs/pull/{number}/merge"
    if mirror.resolve(f"{trial_merge}^2") == head:
        target = f"{trial_merge}^"
    elif _is_on_main(mirror, head):
        target = _before_its_merge(mirror, head)
    else:
        target = _only_possible_target(mirror, head)
    return head, mirror.git("merge-base", target, head).strip()


def _only_possible_target(mirror: Mirror, head: str) -> str:
    """If it began on another branch, that branch's commits would be taken for its own."""
    mirror.fetch("refs/heads/", "refs/tags/")
    refs = _refs(mirror)
    for ref, commit in refs.items():
        if commit == head and (stack := GHSTACK_HEAD.fullmatch(ref)) and f"{stack[1]}base" in refs:
            return f"{stack[1]}base"
    if MADE_BY_GHSTACK in message_of(mirror, head):
        raise EmptyStepError("ghstack's branches are gone, so it can't be told from the rest of its stack")
    branches = [ref for ref, commit in refs.items() if ref.startswith("refs/heads/") and commit != head]
    others = [*branches, *filter(RELEASE_TAG.match, refs)]
    if mirror.hashes(head, "--not", MAIN) != mirror.hashes(head, "--not", MAIN, *others):
        raise EmptyStepError(
            "it shares commits with another branch, and which one it was for is not on record"
        )
    return MAIN


def _before_its_merge(mirror: Mirror, head: str) -> str:
    since = set(mirror.hashes("--ancestry-path", f"{head}..{MAIN}"))
    merge = [commit for commit in mirror.hashes("--first-parent", MAIN) if commit in since][-1:]
    if not merge or mirror.resolve(f"{merge[0]}^") == head:
        raise EmptyStepError("it was merged by a fast-forward, which leaves no trace of its base")
    return f"{merge[0]}^"


def _refs(mirror: Mirror) -> dict[str, str]:
    lines = mirror.git("for-each-ref", "refs/heads", "refs/tags").splitlines()
    return {ref: commit for commit, _, ref in map(str.split, lines)}


def _is_on_main(mirror: Mirror, commit: str) -> bool:
    return not mirror.hashes("-1", commit, f"^{MAIN}")


def _parent_of(mirror: Mirror, commit: str) -> str:
    return mirror.git("rev-parse", f"{commit}^").strip()
