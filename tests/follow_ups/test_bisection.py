"""Bisection of real git histories."""

from testkit.fake_executor import failing, passing
from tests.follow_ups.repositories import UNIMPORTABLE
from workers.schema.channels import commit_of, release_under


def bisect(repository, reported="0.2.0", **more):
    return repository.follow(reported, asked=["commit"], **more)


def tried(repository):
    return [
        (commit_of(each.cell.packages["diffusers"]), each.fresh) for each in repository.executor.experiments
    ]


def test_both_commits_are_found_past_broken_commits_a_merge_and_side_branch_tags(repository):
    repository.release("0.1.0")
    repository.commit(times=3)
    repository.commit("+broken", times=7)
    repository.commit("-broken")
    repository.branch("feature")
    repository.commit(times=2)
    culprit = repository.commit("+bug", "Log each call", times=3)
    repository.git("checkout", "trunk")
    repository.commit(times=2)
    repository.merge("feature", "Merge pull request #12 from someone/feature")
    repository.commit(times=2)
    repository.release("0.2.0")
    repository.commit(times=4)
    repository.git("checkout", "release-0.2.0")
    fix = repository.commit("-bug", "Stop logging (#34)", times=2)
    repository.git("tag", "v0.2.1")
    repository.git("checkout", "trunk")

    result = bisect(repository)

    assert (result.first_bad_commit, result.fixed_by_commit) == (culprit, fix)
    named = [(each.commit.subject, each.commit.pull_request) for each in result.bisections]
    assert named == [("Log each call", 12), ("Stop logging (#34)", 34)]
    assert "other" in {trial.outcome for trial in result.further_trials}
    for commit in (culprit, fix):
        parent = repository.git("rev-parse", f"{commit}^")
        assert {(commit, True), (parent, True)} <= {*tried(repository)}
    assert {release_under(t.packages["diffusers"]) for t in result.further_trials} <= {
        "0.1.0",
        "0.2.0",
        "0.2.1",
    }


def test_a_merge_is_named_when_each_of_its_parents_passes(repository):
    repository.release("0.1.0")
    repository.branch("feature")
    repository.commit("+left")
    repository.git("checkout", "trunk")
    repository.commit("+right")
    merge = repository.merge("feature")
    repository.release("0.2.0")

    def behave(experiment):
        return (
            failing()
            if {"left", "right"} <= {*repository.flags(experiment.cell.packages["diffusers"])}
            else passing()
        )

    assert bisect(repository, behave=behave).first_bad_commit == merge


def test_a_bug_that_the_good_releases_branch_reverted_is_followed_past_the_fork(repository):
    repository.commit(times=3)
    culprit = repository.commit("+bug", times=7)
    repository.release("0.1.0", "-bug")
    repository.commit(times=2)
    repository.release("0.2.0")
    assert bisect(repository).first_bad_commit == culprit


def test_no_fix_is_named_for_a_bug_of_one_release_branch(repository):
    repository.commit("+bug")
    repository.commit("-bug", "The fix of an older bug", times=2)
    repository.release("0.1.0")
    culprit = repository.release("0.2.0", "+bug")
    repository.commit(times=2)
    repository.release("0.3.0")
    result = bisect(repository)
    assert (result.first_bad_commit, result.fixed_by_commit) == (culprit, None)
    assert "behaves as 0.2.0 does" in result.bisections[1].reason


def test_a_boundary_among_broken_commits_is_a_range(repository):
    repository.release("0.1.0")
    repository.commit(times=2)
    hidden = [repository.commit(flags) for flags in ("+broken", "+bug", "-broken")]
    repository.release("0.2.0")
    result = bisect(repository)
    assert result.first_bad_commit is None
    assert [each.hash for each in result.bisections[0].among] == hidden


def test_another_failure_is_never_taken_for_the_bug(repository):
    repository.release("0.1.0")
    repository.commit("+another", times=6)
    repository.commit("-another")
    culprit = repository.commit("+bug")
    repository.release("0.2.0")
    assert bisect(repository).first_bad_commit == culprit


def test_a_fork_that_cannot_be_imported_is_stepped_round(repository):
    repository.commit("+broken")
    repository.release("0.1.0", "-broken")
    repository.commit("-broken", times=2)
    culprit = repository.commit("+bug")
    repository.release("0.2.0")
    assert bisect(repository).first_bad_commit == culprit


def test_an_early_commit_gets_the_older_releases_dependencies(repository):
    repository.release("0.1.0")
    repository.commit(times=2)
    culprit = repository.commit("+bug", times=2)
    repository.commit("+ported")
    repository.release("0.2.0")

    def behave(experiment):
        version = experiment.cell.packages["diffusers"]
        fits = ("ported" in repository.flags(version)) == (release_under(version) == "0.2.0")
        return repository.behave(experiment) if fits else UNIMPORTABLE

    assert bisect(repository, behave=behave).first_bad_commit == culprit


def test_no_commit_is_blamed_for_what_a_dependency_did(repository):
    repository.release("0.1.0")
    repository.commit(times=4)
    repository.release("0.2.0")

    def behave(experiment):
        return failing() if release_under(experiment.cell.packages["diffusers"]) == "0.2.0" else passing()

    [search] = bisect(repository, behave=behave).bisections
    assert (search.commit, search.among) == (None, [])


def test_no_commit_is_named_if_a_fresh_process_disagrees(repository):
    repository.release("0.1.0")
    culprit = repository.commit("+bug")
    repository.release("0.2.0")

    def behave(experiment):
        is_lucky = experiment.fresh and commit_of(experiment.cell.packages["diffusers"]) == culprit
        return passing() if is_lucky else repository.behave(experiment)

    [search] = bisect(repository, behave=behave).bisections
    assert (search.commit, "confirmed" in search.reason) == (None, True)


def test_commits_outside_the_package_cost_no_trial(repository):
    repository.release("0.1.0")
    for _ in range(20):
        repository.save("Reword the docs")
    culprit = repository.commit("+bug")
    repository.git("tag", "0.2.0")
    repository.git("tag", "v0.2.0rc1", "HEAD~5")

    def behave(experiment):
        return (
            failing() if experiment.cell.packages["diffusers"] == "0.2.0" else repository.behave(experiment)
        )

    assert bisect(repository, behave=behave, versions=["0.1.0", "0.2.0"]).first_bad_commit == culprit
    assert len({commit for commit, _ in tried(repository)}) == 3


def test_a_missing_tag_is_told_only_to_those_who_asked(repository):
    repository.release("0.1.0")

    def behave(experiment):
        return failing() if experiment.cell.packages["diffusers"] == "0.2.0" else passing()

    given = {"behave": behave, "versions": ["0.1.0", "0.2.0"]}
    assert "no tag for 0.2.0" in bisect(repository, **given).bisections[0].reason
    assert repository.follow("0.2.0", unasked=["commit"], **given).bisections == []
