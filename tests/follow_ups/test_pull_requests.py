import pytest

from testkit.fake_executor import error, failing, history_executor, job, passing
from tests.follow_ups.repositories import UNIMPORTABLE, followed
from workers.follow_ups.pull_requests import is_named
from workers.schema.channels import commit_of, release_under
from workers.schema.follow_up import PullRequest
from workers.schema.observation import Observation, Run

NEW_DEPENDENCY = error(
    stage="script", chain=["ModuleNotFoundError"], message="No module named 'new'", call=None
)


@pytest.fixture
def good(repository):
    """Return a commit of the default branch from before the bug."""
    repository.release("0.1.0")
    before = repository.git("rev-parse", "HEAD")
    repository.commit("+bug")
    repository.release("0.2.0")
    return before


def answer(repository, name=None, **more):
    [found] = repository.follow(
        "0.2.0", pull_requests=[PullRequest(repository=name, number=7)], **more
    ).pull_requests
    return found


@pytest.mark.parametrize(
    ("flags", "effect", "words"),
    [
        ("-bug", "fixes", None),
        ("", "nothing", None),
        ("+another", "changes-error", "KeyError: 'scale'"),
        ("-bug +broken", "changes-error", "ImportError: cannot trace this"),
    ],
)
def test_the_head_is_compared_with_the_commit_that_it_branched_from(repository, good, flags, effect, words):
    base = repository.git("rev-parse", "HEAD")
    head = repository.pull_request(7, flags)
    repository.commit("-bug")  # the default branch moves on
    found = answer(repository)
    assert (found.effect, found.error, found.base, found.head) == (effect, words, base, head)


@pytest.mark.parametrize(("flags", "effect"), [("", "base-passes"), ("+bug", "brings")])
def test_a_base_without_the_bug_is_no_fix(repository, good, flags, effect):
    repository.pull_request(7, flags, start=good)
    assert answer(repository).effect == effect


def test_a_base_that_fails_otherwise_gives_no_answer(repository, good):
    repository.commit("+another")
    repository.pull_request(7, "-another -bug")
    assert answer(repository).effect == "no-answer"


def test_a_merged_pull_request_still_has_its_base(repository, good):
    base = repository.git("rev-parse", "HEAD")
    repository.pull_request(7, "-bug")
    repository.commit()
    repository.merge("pull-7")
    repository.commit(times=2)
    found = answer(repository)
    assert (found.effect, found.base) == ("fixes", base)


def test_a_pull_request_for_a_release_branch_is_compared_with_that_branch(repository, good):
    base = repository.git("rev-parse", "release-0.2.0")
    repository.pull_request(7, "-bug", start=base)
    merge = repository.git("commit-tree", "pull-7^{tree}", "-p", base, "-p", "pull-7", "-m", "Trial merge")
    repository.git("update-ref", "refs/pull/7/merge", merge)
    assert answer(repository).base == base


@pytest.mark.parametrize("is_released", [False, True])
def test_a_closed_pull_request_is_not_credited_with_its_branchs_fix(repository, good, is_released):
    repository.branch("patches", "release-0.2.0~")
    repository.commit("-bug")
    repository.pull_request(7, start="patches")
    if is_released:
        repository.git("tag", "v0.2.1", "pull-7")
        repository.git("branch", "-D", "patches")
    assert "shares commits with another branch" in answer(repository).reason


def test_a_base_too_new_for_the_reports_environment_gets_a_later_one(repository, good):
    repository.commit("+ported")
    repository.release("0.3.0")
    repository.pull_request(7, "-bug")

    def behave(experiment):
        version = experiment.cell.packages["diffusers"]
        too_new = "ported" in repository.flags(version) and release_under(version) != "0.3.0"
        return UNIMPORTABLE if too_new else repository.behave(experiment)

    found = answer(repository, behave=behave)
    assert (found.effect, found.cell.packages["diffusers"]) == ("fixes", "0.3.0")


@pytest.mark.parametrize(
    ("seen", "effect"),
    [
        (failing(error(library_code="logger.warning(second)")), "changes-error"),
        (Observation(not_run="no-report", problem="@someone wrote this"), "no-answer"),
        (Observation(eager=Run(ended="raised", error=NEW_DEPENDENCY)), "no-answer"),
    ],
    ids=["half a fix", "a forged problem", "a new dependency"],
)
def test_a_head_that_neither_passes_nor_fails_as_before(repository, good, seen, effect):
    head = repository.pull_request(7)

    def behave(experiment):
        is_head = commit_of(experiment.cell.packages["diffusers"]) == head
        return seen if is_head else repository.behave(experiment)

    found = answer(repository, behave=behave)
    assert (found.effect, bool(found.error), "@" in (found.reason or "")) == (effect, True, False)


def test_a_pass_that_does_not_repeat_is_no_fix(repository, good):
    head = repository.pull_request(7)

    def behave(experiment):
        is_lucky = commit_of(experiment.cell.packages["diffusers"]) == head and not experiment.fresh
        return passing() if is_lucky else repository.behave(experiment)

    assert answer(repository, behave=behave).reason == "repeats of a trial disagreed"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        (None, "no such pull request"),
        ("acme/models", "was not given that repository"),
        ("pytorch/pytorch", "was not given that repository"),
    ],
)
def test_what_cannot_be_tried_says_why(repository, good, name, reason):
    repository.pull_request(70, "-bug")
    found = answer(repository, name)
    assert (found.effect, reason in found.reason) == ("no-answer", True)
    assert repository.executor.experiments == []


def test_a_script_of_torch_alone_needs_torchs_repository():
    result = followed(job("2.5.0"), history_executor("2.4.0+ 2.5.0x"), pull_requests=[PullRequest(number=7)])
    assert "not given that repository" in result.pull_requests[0].reason


def test_a_forks_pull_request_numbers_are_not_upstreams(repository):
    makers = repository.mirror(address="https://token@github.com/huggingface/Diffusers.git")
    names = ("diffusers", "huggingface/diffusers", "acme/diffusers")
    assert [is_named(makers, name) for name in names] == [True, True, False]
    assert all(is_named(repository.mirror(), name) for name in names)
    repository.git("remote", "add", "origin", "git@github.com:acme/diffusers.git")
    assert [is_named(repository.mirror(), name) for name in names] == [True, False, True]
