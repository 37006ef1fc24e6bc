"""A commit as a cell, from a real repository and in the real sandbox."""

import errno
import shutil
import subprocess
from contextlib import closing

import pytest

from workers.environments import commits
from workers.environments.commits import Commits
from workers.environments.disk_cache import GB, CacheDir
from workers.environments.installer import InstallError
from workers.environments.interpreters import Environment
from workers.environments.mirror import Mirror, parse_repositories
from workers.environments.releases import Release
from workers.errors import DiskFullError, InfrastructureError, UnusableInputError
from workers.execution.runner import Runner
from workers.schema.triage import Cell
from workers.search.executor import Experiment
from workers.settings import RunnerSettings

RELEASE = Release("0.31.0", None, frozenset(["3.11"]))


@pytest.fixture
def commit(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", "-C", tmp_path, *identity, *arguments], check=True, capture_output=True)

    def make(text, name="__init__.py"):
        (tmp_path / "src/diffusers" / name).write_text(text)
        git("add", ".")
        git("commit", "-m", "Change it")

    git("init", "--initial-branch=trunk")
    (tmp_path / "src/diffusers").mkdir(parents=True)
    (tmp_path / "src/diffusers/link").symlink_to(tmp_path / "setup.py")
    (tmp_path / "setup.py").write_text(f"open({str(tmp_path / 'built')!r}, 'w')")
    return make


@pytest.fixture
def disk(open_folder):
    disk = CacheDir(open_folder, GB)
    disk.create()
    return disk


def commits_of(disk, folder):
    return Commits(disk, {"diffusers": Mirror(disk, "diffusers", str(folder))})


def check_out_head(commits):
    cell = Cell(
        python="", device="cpu", packages={"diffusers": commits.since("diffusers", RELEASE)[-1].version}
    )
    with commits.laid_over(Environment("python", {}), cell) as environment:
        [folder] = environment.mounts.values()
        return (folder / "diffusers/__init__.py").read_text()


def test_a_commits_attributes_start_no_filter_of_the_operators(commit, disk, tmp_path, monkeypatch):
    (tmp_path / "src/diffusers/.gitattributes").write_text("* filter=theirs export-ignore\n")
    commit("as committed")
    (settings := tmp_path / "settings").write_text(f'[filter "theirs"]\nsmudge = touch {tmp_path}/filtered\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    assert check_out_head(commits_of(disk, tmp_path)) == "as committed"
    assert not (tmp_path / "filtered").exists()


def test_a_local_repository_is_not_copied_and_may_be_made_anew(commit, disk, tmp_path):
    commit("first")
    assert check_out_head(commits_of(disk, tmp_path)) == "first"
    assert not list(disk.root.glob("repositories/*/objects/[0-9a-fp]*/*"))
    shutil.rmtree(tmp_path / ".git")
    subprocess.run(["git", "init", tmp_path], check=True, capture_output=True)
    commit("second")
    assert check_out_head(commits_of(disk, tmp_path)) == "second"


def test_a_commit_without_the_package_is_not_passed_off_as_the_release(commit, disk, tmp_path):
    commit("", "other.py")
    with pytest.raises(InstallError, match="is no package"):
        check_out_head(commits_of(disk, tmp_path))


def test_a_commit_past_the_limit_is_refused(commit, disk, tmp_path, monkeypatch):
    monkeypatch.setattr(commits, "MOST_BYTES", 10**5)
    commit("#" * 10**6)
    with pytest.raises(InstallError, match="too large"):
        check_out_head(commits_of(disk, tmp_path))
    assert not list(disk.root.glob("checkouts/*"))


def test_a_full_disk_makes_no_commit_uninstallable(disk):
    def fill(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(DiskFullError), commits.kept_checkout(disk, "diffusers-0123456789ab", fill):
        pass


def test_each_commit_runs_in_the_sandbox_and_nothing_is_built(commit, disk, tmp_path):
    commits = commits_of(disk, tmp_path)
    commit("print('first')")
    assert len(commits.since("diffusers", RELEASE)) == 1
    commit("print('second')")
    printed = []
    with closing(Runner(RunnerSettings.load())) as runner:
        runner.check_disk()
        bare = runner.store.bare(runner.interpreters.find(runner.pythons()[0]))
        for each in commits.since("diffusers", RELEASE) * 2:
            # As an eviction would, while the commit's warm process lives on.
            shutil.rmtree(disk.root / "checkouts", ignore_errors=True)
            cell = Cell(python="", device="cpu", packages={"diffusers": each.version})
            with commits.laid_over(bare, cell) as environment:
                result = runner.trials.run(Experiment("import diffusers", {}, cell), environment)
            printed.append(result.observation.eager.output.strip())
    assert printed == ["first", "second"] * 2
    assert not (tmp_path / "built").exists()
    assert {path.name for path in disk.root.glob("checkouts/*/*/*")} == {"__init__.py"}


@pytest.mark.slow  # it waits out the retries
def test_a_repository_that_is_not_there_is_named_without_its_address(disk, tmp_path):
    with pytest.raises(InfrastructureError, match="diffusers's repository") as raised:
        commits_of(disk, tmp_path / "secret").since("diffusers", RELEASE)
    assert "secret" not in str(raised.value)


def test_repositories_as_people_type_them():
    entries = RunnerSettings(repositories="Diffusers = /a, peft=git@host:b.git pytorch=/c").repository_entries
    assert parse_repositories(entries, "REPOSITORIES") == {
        "diffusers": "/a",
        "torch": "/c",
        "peft": "git@host:b.git",
    }
    for text in ("/a", "numpy=/a", "diffusers="):
        with pytest.raises(UnusableInputError, match="PACKAGE=URL"):
            parse_repositories([text], "REPOSITORIES")


def test_a_repository_that_is_away_makes_no_commit_uninstallable(disk, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.errors.PAUSES", (0,))
    cell = Cell(python="", device="cpu", packages={"diffusers": "0.33.1+git.g0123456789ab"})
    away = commits_of(disk, tmp_path / "away")
    with (
        pytest.raises(InfrastructureError, match="could not fetch"),
        away.laid_over(Environment("", {}), cell),
    ):
        pass
