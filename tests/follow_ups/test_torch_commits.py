"""torch's commits and pull requests, laid over its wheels."""

import subprocess

import pytest

from testkit.fake_executor import job, triage
from tests.follow_ups.toy_torch import FILE
from workers.schema.follow_up import PullRequest
from workers.search.resume import resume
from workers.search.trials import TrialPool
from workers.sweep.change_check import PullRequestCheck, file_changes

RESOLVED = "Trace updates\n\nPull Request resolved: https://github.com/pytorch/pytorch/pull/99"


def test_of_the_commits_that_change_the_cause_the_one_that_changes_the_outcome_is_named(torch):
    torch.change(first=1)
    culprit = torch.change(RESOLVED, update="size + 9")
    torch.change(first=2)
    torch.change(unused=1)
    torch.release("2.5.0")
    fix = torch.change(limit=50)
    torch.release("2.6.0")
    found = torch.follow(asked=["suspects"])
    assert (found.first_bad_commit, found.fixed_by_commit, found.suspects) == (culprit, fix, [])
    assert (found.bisections[0].commit.pull_request, found.bisections[0].laid_over) == (99, "2.5.0")


def test_a_commit_that_could_not_be_tested_is_only_a_suspect(torch):
    untestable = torch.change(update="lacking + 9")
    picked = torch.change(first=1)
    revert = torch.change(f"Revert it\n\nThis reverts commit {picked}.", first=0)
    torch.change(update="size + 9")
    torch.release("2.5.0")
    found = torch.follow(asked=["commit"])
    suspects = {suspect.hash: suspect for suspect in found.suspects}
    assert (found.first_bad_commit, len(suspects), {picked, revert} & {*suspects}) == (None, 2, set())
    assert (suspects[untestable].touches, suspects[untestable].tested) == ([f"{FILE}:update"], False)


def test_without_a_cause_the_tracebacks_functions_are_tried(torch, monkeypatch):
    monkeypatch.setattr("workers.follow_ups.cause.search.PatchSearch.fixes", lambda search: iter(()))
    culprit = torch.change(update="size + 9")
    torch.release("2.5.0")
    found = torch.follow(asked=["suspects"])
    assert (found.cause, found.first_bad_commit) == (None, culprit)


def test_two_nightlies_narrow_the_range(torch, repository):
    nights = {}
    for day, change in {"01": {"first": 1}, "02": {"update": "size + 9"}}.items():
        nights[day] = torch.change(**change)
        torch.release(f"2.5.0.dev202407{day}")
    torch.change(update="size + 8")
    torch.release("2.5.0")
    repository.branch("nightly")
    for day, commit in nights.items():
        repository.save(f"2024-07-{day} nightly release ({commit})")
    repository.git("checkout", "trunk")
    [search] = torch.follow(asked=["commit"]).bisections
    assert (search.commit.hash, search.laid_over) == (nights["02"], "2.5.0.dev20240702")


@pytest.mark.parametrize("given", ["its address", "a partial clone"])
def test_only_the_files_that_are_read_are_fetched(torch, repository, tmp_path, given):
    (repository.folder / "large.bin").write_text("never read")
    culprit = torch.change(update="size + 9")
    torch.release("2.5.0")
    repository.git("config", "uploadpack.allowFilter", "true")
    address = f"file://localhost{repository.folder}"
    if given == "a partial clone":
        subprocess.run(
            ["git", "clone", "--bare", "--filter=blob:none", address, tmp_path / "clone"], check=True
        )
        address = str(tmp_path / "clone")
    assert torch.follow(asked=["commit"], address=address).first_bad_commit == culprit
    listed = repository.mirror("torch", address).git("rev-list", "--objects", "--missing=print", "--all")
    assert f"?{repository.git('rev-parse', 'HEAD:large.bin')}" in listed.split()


def test_a_repository_without_the_tags_says_so(torch, repository):
    torch.change(update="size + 9")
    torch.release("2.5.0")
    repository.git("tag", "--delete", "v2.5.0")
    assert "no tag for 2.5.0" in torch.follow(asked=["suspects"]).bisections[0].reason


def pull_request(torch, files=(), **change):
    torch.repository.branch("pull")
    for file in files:
        (torch.repository.folder / file).parent.mkdir(parents=True, exist_ok=True)
        (torch.repository.folder / file).write_text("x = 1\n")
    torch.repository.git("update-ref", "refs/pull/7/head", torch.change(**change))
    torch.repository.git("checkout", "trunk")
    return torch.follow(pull_requests=[PullRequest(number=7)]).pull_requests[0]


@pytest.mark.parametrize(
    ("files", "change", "effect", "reason"),
    [
        (["test/test_sets.py", "docs/sets.md", "torch/_C/sets.pyi"], {"update": "size"}, "fixes", ""),
        (["torch/new.py"], {"first": 1}, "nothing", ""),
        (
            ["torch/csrc/@someone.cpp"],
            {"update": "size"},
            "no-answer",
            "compiled code, or other files than Python, in torch:",
        ),
        (["torchgen/gen.py"], {"update": "size"}, "no-answer", "in torchgen: that needs a build"),
        (["README.md"], {}, "no-answer", "none of torch's Python files"),
    ],
)
def test_a_pull_request_is_tried_if_it_changes_only_python(torch, files, change, effect, reason):
    torch.change(update="size + 9")
    torch.release("2.5.0")
    answer = pull_request(torch, files, **change)
    assert answer.effect == effect and reason in (answer.reason or "")


def test_it_is_laid_over_the_nightly_nearest_to_its_base(torch, monkeypatch):
    torch.change(update="size + 9")
    for version in ("2.5.0", "2.6.0.dev20230101", "2.6.0.dev20230411"):
        torch.release(version)
    monkeypatch.setenv("GIT_COMMITTER_DATE", "2023-04-09T12:00:00Z")
    torch.change(unused=1)
    answer = pull_request(torch, update="size")
    assert (answer.effect, answer.cell.packages["torch"]) == ("fixes", "2.6.0.dev20230411")


def test_one_that_conflicts_with_every_wheel_gets_no_answer(torch):
    torch.change(update="size + 9")
    torch.release("2.5.0")
    torch.change(update="size + 8")
    assert "conflict" in pull_request(torch, update="size").reason


@pytest.mark.parametrize(
    ("change", "functions", "is_outside", "runs_at_import"),
    [
        ({"first": 1, "unused": 1}, {"update", "unused"}, False, False),
        ({"more": "\n\ndef helper():\n    return 1\n"}, {"trace"}, True, False),
        ({"more": "\n\n@register\ndef helper():\n    return 1\n"}, {"trace"}, True, True),
        ({"limit": 6}, set(), True, True),
    ],
)
def test_what_a_change_touches(torch, repository, change, functions, is_outside, runs_at_import):
    base, head, mirror = (
        repository.git("rev-parse", "HEAD"),
        torch.change(**change),
        repository.mirror("torch"),
    )
    mirror.fetch()
    [found] = file_changes(mirror, base, head)
    assert (found.functions, found.is_outside_functions, found.runs_at_import) == (
        functions,
        is_outside,
        runs_at_import,
    )


@pytest.mark.parametrize(
    ("change", "effect"), [({"unused": 1}, "untouched"), ({"first": 1}, "nothing"), ({"limit": 50}, "fixes")]
)
def test_a_check_runs_a_script_only_if_it_executes_what_is_changed(torch, repository, change, effect):
    torch.change(update="size + 9")
    torch.release("2.5.0")
    pull_request(torch, **change)
    verdict, asked = triage(torch, "2.5.0"), PullRequest(repository="pytorch/pytorch", number=7)
    torch.experiments.clear()
    with TrialPool(torch, lambda progress: None, verdict.trials) as pool:
        check = PullRequestCheck(asked, {"torch": repository.mirror("torch")})
        assert check.answer_for(resume(job("2.5.0"), verdict, pool, torch)).effect == effect
    assert any(each.sources for each in torch.experiments) == (effect != "untouched")
