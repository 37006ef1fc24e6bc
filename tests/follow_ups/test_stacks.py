"""Pull requests as PyTorch handles them: ghstack's branches, the merge bot, CI tags and reverts."""

import pytest

from workers.follow_ups.git_history import describe_commit
from workers.schema.follow_up import PullRequest

PULLS = "https://github.com/pytorch/pytorch/pull"
HELPER = "\n\ndef helper():\n    return 0\n"
# Of a stack: the first adds a function, the second fixes the bug with it, and the third changes nothing.
STACK = {1: {"more": HELPER}, 2: {"update": "helper()"}, 3: {"unused": 1}}


@pytest.fixture
def broken(torch):
    torch.change(update="size + 9")
    torch.release("2.5.0")
    return torch


def submit(torch, *, is_open=True):
    """As ghstack does, give each commit a base branch with the tree beneath it. Return the commits."""
    git, commits = torch.repository.git, {}
    torch.repository.branch("stack")
    for number, change in STACK.items():
        commit = commits[number] = torch.change(**change)
        update = "Update (base update)\n\n[ghstack-poisoned]"
        base = git("commit-tree", f"{commit}^^{{tree}}", "-p", "trunk", "-m", update)
        head = git("commit-tree", f"{commit}^{{tree}}", "-p", base, "-m", "Update\n\n[ghstack-poisoned]")
        for name, tip in (("base", base), ("head", head), ("orig", commit)):
            git("branch", f"gh/someone/{number + 40}/{name}", tip)
        git("update-ref", f"refs/pull/{number}/head", head)
        git("tag", f"ciflow/inductor/{number}", head)
        if is_open:
            merge = git("commit-tree", f"{head}^{{tree}}", "-p", base, "-p", head, "-m", "Trial merge")
            git("update-ref", f"refs/pull/{number}/merge", merge)
    git("checkout", "trunk")
    git("branch", "-D", "stack")
    return commits


def land(torch, commits):
    landed = {}
    for number, commit in commits.items():
        torch.repository.git("cherry-pick", "--no-commit", commit)
        message = f"Change it (#{number})\n\nPull Request resolved: {PULLS}/{number}\n"
        if landed:
            message += "ghstack dependencies: " + ", ".join(f"#{each}" for each in landed)
        landed[number] = torch.repository.save(message)
    return landed


def delete_branches(torch):
    names = torch.repository.git("branch", "--list", "gh/*").split()
    torch.repository.git("branch", "-D", *names)


def answers(torch, *numbers):
    return torch.follow(pull_requests=[PullRequest(number=number) for number in numbers]).pull_requests


@pytest.mark.parametrize("state", ["open", "closed", "landed", "landed long ago"])
def test_each_of_a_stack_is_tried_with_those_beneath_it_and_credited_with_its_own_change(broken, state):
    commits = submit(broken, is_open=state == "open")
    if state.startswith("landed"):
        landed = land(broken, commits)
    if state == "landed long ago":
        delete_branches(broken)
    found = answers(broken, *STACK)
    assert [answer.effect for answer in found] == ["nothing", "fixes", "base-passes"]
    if state.startswith("landed"):
        assert (found[1].base, found[1].head) == (landed[1], landed[2])


def test_one_that_never_landed_and_lost_its_branches_gets_no_credit_for_its_stack(broken):
    submit(broken, is_open=False)
    delete_branches(broken)
    assert "ghstack's branches are gone" in answers(broken, 3)[0].reason


def test_a_stack_that_needs_a_build_says_so(broken, repository):
    (repository.folder / "torch/kernel.cpp").write_text("")
    submit(broken)
    assert answers(broken, 2)[0].reason.startswith("the stack beneath it changes compiled code")


def test_after_a_revert_the_branch_is_tried_again(broken, repository):
    landed = land(broken, submit(broken))
    repository.git("revert", "--no-edit", landed[3], landed[2])
    [found] = answers(broken, 2)
    assert (found.effect, found.head) == ("fixes", repository.git("rev-parse", "refs/pull/2/head"))


@pytest.mark.parametrize(
    "trailers",
    [
        "Pull Request resolved: https://github.com/acme/pytorch/pull/2",
        f"Pull Request resolved: {PULLS}/2\n\nPull Request resolved: {PULLS}/9",
        f"Pull Request resolved: {PULLS}/22",
    ],
)
def test_another_commit_is_not_taken_for_the_one_that_landed(broken, repository, trailers):
    submit(broken)
    repository.save(f"Something else\n\n{trailers}")
    assert answers(broken, 2)[0].head == repository.git("rev-parse", "refs/pull/2/head")


def test_a_ciflow_tag_is_no_branch(broken, repository):
    repository.branch("fix")
    head = broken.change(update="size")
    repository.git("update-ref", "refs/pull/7/head", head)
    repository.git("tag", "ciflow/trunk/7", head)
    repository.git("checkout", "trunk")
    assert answers(broken, 7)[0].effect == "fixes"


def test_a_release_branchs_own_commits_are_no_stack(broken, repository):
    repository.branch("release/2.5")
    (repository.folder / "torch/kernel.cpp").write_text("")
    base = repository.save("A change that the release has")
    repository.branch("fix")
    head = broken.change(update="size")
    merge = repository.git("commit-tree", f"{head}^{{tree}}", "-p", base, "-p", head, "-m", "Trial merge")
    for name, commit in (("head", head), ("merge", merge)):
        repository.git("update-ref", f"refs/pull/7/{name}", commit)
    repository.git("checkout", "trunk")
    assert answers(broken, 7)[0].effect == "fixes"


@pytest.mark.parametrize(
    ("message", "number"),
    [
        ('Revert "Trace it (#12)"\n\nThis reverts commit {0}.\n\nReverted {1}/12 on behalf of a bot', None),
        ('Revert "Trace it (#12)"', None),
        ("Revert D123: Trace it (#12)\n\nThis reverts commit {0}.", None),
        ("Revert D123: Trace it (#12)\n\nReverted {1}/12", None),
        ('Revert "Trace it (#12)" (#15)\n\nThis reverts commit {0}.', 15),
        ('Back out "Trace it (#12)"\n\nPull Request resolved: {1}/15', 15),
        ('Rename "a" (#12) to "b" (#15)', 15),
        ("Reland\n\nPull Request resolved: {1}/12\n\nPull Request resolved: {1}/15", 15),
    ],
)
def test_a_revert_is_not_credited_to_the_pull_request_that_it_undoes(repository, message, number):
    undone = repository.commit(message="Trace it (#12)")
    revert = repository.commit(message=message.format(undone, PULLS))
    mirror = repository.mirror()
    mirror.fetch()
    assert describe_commit(mirror, revert).pull_request == number
