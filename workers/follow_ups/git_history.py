"""Finds pull requests in a git history, whether GitHub, ghstack or PyTorch's merge bot made the commits."""

import re

from workers.environments.mirror import MAIN, Mirror
from workers.schema.follow_up import Commit, EmptyStepError

IN_THE_SUBJECT = re.compile(r"\(#(\d{1,9})\)|^Merge pull request #(\d{1,9})", re.ASCII)
# PyTorch's merge bot makes a new commit on the main branch, and ends its message with these trailers.
RESOLVED = re.compile(r"^Pull[ -]Request(?: resolved)?: (\S+)/pull/(\d{1,9})\s*$", re.MULTILINE | re.ASCII)
DEPENDENCIES = re.compile(r"^(?:ghstack|Stack) dependencies: (.*)", re.MULTILINE)
REVERTED_COMMIT = re.compile(r"^This reverts commit ([0-9a-f]{7,64})", re.MULTILINE)
REVERTED_PULL_REQUEST = re.compile(r"^Reverted \S+/pull/(\d{1,9})", re.MULTILINE | re.ASCII)
MADE_BY_GHSTACK = "[ghstack-poisoned]"
GHSTACK_HEAD = re.compile(r"(refs/heads/gh/.+/)head")
RELEASE_TAG = re.compile(r"refs/tags/v?\d")  # others, such as ciflow/trunk/123, only start CI
MOST_DEPENDENCIES = 50
SUBJECT_LENGTH = 200


def message_of(mirror: Mirror, commit: str) -> str:
    return mirror.git("log", "-1", "--format=%B", commit)


def describe_commit(mirror: Mirror, commit: str) -> Commit:
    subject = message_of(mirror, commit).strip().partition("\n")[0]
    return Commit(hash=commit, subject=subject[:SUBJECT_LENGTH], pull_request=pull_request_of(mirror, commit))


def pull_request_of(mirror: Mirror, commit: str) -> int | None:
    """Return the number of a commit's pull request. For a revert, skip the number of the one it undoes."""
    message = message_of(mirror, commit)
    undone = {int(number) for number in REVERTED_PULL_REQUEST.findall(message)}
    for reverted in filter(mirror.resolve, REVERTED_COMMIT.findall(message)):
        undone.update(_numbers_in(message_of(mirror, reverted)))
    return next((number for number in _numbers_in(message) if number not in undone), None)


def _numbers_in(message: str) -> list[int]:
    subject = re.sub(r'".*"', "", message.partition("\n")[0])  # a revert quotes another subject
    in_subject = [squashed or merged for squashed, merged in IN_THE_SUBJECT.findall(subject)]
    in_trailers = [number for _, number in RESOLVED.findall(message)]
    return [int(number) for number in in_subject[-1:] + in_trailers[-1:]]


def head_and_base(mirror: Mirror, number: int) -> tuple[str, str]:
    """Return a pull request's head and base, which differ only by its change, or raise EmptyStepError."""
    mirror.fetch(f"refs/pull/{number}/")
    landed = _landed_commit(mirror, number, MAIN)
    if landed and not _is_reverted(mirror, landed):
        return landed, _parent_of(mirror, landed)
    try:
        return _head_and_base_of_branch(mirror, number)  # the author may have updated it since the revert
    except EmptyStepError:
        if not landed:
            raise
        return landed, _parent_of(mirror, landed)


def changes_beneath(mirror: Mirror, base: str, head: str) -> list[tuple[str, str]]:
    """Return the commits before and after each change that a pull request is stacked on, lowest first."""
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
    """Return the newest commit on `branch` with which PyTorch's merge bot landed the pull request."""
    for commit in mirror.hashes("--extended-regexp", f"--grep=^Pull.Request.*/pull/{number}\\s*$", branch):
        # A message may quote another's trailer, and a fork's history has the numbers of its upstream.
        for repository, named in RESOLVED.findall(message_of(mirror, commit))[-1:]:
            is_ours = repository.lower().endswith(f"/{mirror.home.lower()}")
            if is_ours and int(named) == number and pull_request_of(mirror, commit) is not None:
                return commit
    return None


def _is_reverted(mirror: Mirror, commit: str) -> bool:
    return bool(mirror.hashes(f"--grep=^This reverts commit {commit}", f"{commit}..{MAIN}"))


def _head_and_base_of_branch(mirror: Mirror, number: int) -> tuple[str, str]:
    head = mirror.resolve(f"refs/pull/{number}/head")
    if not head:
        raise EmptyStepError(f"{mirror.package}'s repository has no such pull request")
    # While a pull request is open, GitHub keeps a test merge of it into its target branch.
    test_merge = f"refs/pull/{number}/merge"
    if mirror.resolve(f"{test_merge}^2") == head:
        target = f"{test_merge}^"
    elif _is_on_main(mirror, head):
        target = _main_before_merge(mirror, head)
    else:
        target = _infer_target_branch(mirror, head)
    return head, mirror.git("merge-base", target, head).strip()


def _infer_target_branch(mirror: Mirror, head: str) -> str:
    """Return the branch that a closed pull request targeted, or raise EmptyStepError if that is unclear.

    A wrong guess would count another branch's commits as part of the pull request.
    """
    mirror.fetch("refs/heads/", "refs/tags/")
    refs = _refs(mirror)
    for ref, commit in refs.items():
        if commit == head and (stack := GHSTACK_HEAD.fullmatch(ref)) and f"{stack[1]}base" in refs:
            return f"{stack[1]}base"
    if MADE_BY_GHSTACK in message_of(mirror, head):
        raise EmptyStepError("ghstack's branches are gone, so its change can't be separated from its stack")
    branches = [ref for ref, commit in refs.items() if ref.startswith("refs/heads/") and commit != head]
    others = [*branches, *filter(RELEASE_TAG.match, refs)]
    if mirror.hashes(head, "--not", MAIN) != mirror.hashes(head, "--not", MAIN, *others):
        raise EmptyStepError(
            "it shares commits with another branch, and git doesn't record its target branch"
        )
    return MAIN


def _main_before_merge(mirror: Mirror, head: str) -> str:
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
