"""A commit as a cell, from a real repository and in the real sandbox."""

import subprocess
from contextlib import closing

import pytest

from workers.environments.commits import Commits, parse_repositories
from workers.environments.disk import GB, Disk
from workers.environments.index import Release
from workers.errors import BrokenRunnerError, UnusableInputError
from workers.investigation.bench import Experiment
from workers.messages import Cell
from workers.runner import Runner
from workers.settings import RunnerSettings

RELEASE = Release("0.31.0", None, frozenset(["3.11"]))


@pytest.fixture
def commit(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        subprocess.run(["git", "-C", tmp_path, *identity, *arguments], check=True, capture_output=True)

    def make(text):
        (tmp_path / "src/diffusers/__init__.py").write_text(text)
        git("add", ".")
        git("commit", "-m", "Change it")

    git("init", "--initial-branch=trunk")
    (tmp_path / "src/diffusers").mkdir(parents=True)
    (tmp_path / "src/diffusers/link").symlink_to(tmp_path / "setup.py")
    (tmp_path / "setup.py").write_text(f"open({str(tmp_path / 'built')!r}, 'w')")
    return make


@pytest.fixture
def disk(open_folder):
    disk = Disk(open_folder, GB)
    disk.create()
    return disk


def test_each_commit_runs_in_the_sandbox_and_nothing_is_built(commit, disk, tmp_path):
    commits = Commits(disk, {"diffusers": str(tmp_path)})
    commit("print('first')")
    assert len(commits.since("diffusers", RELEASE)) == 1
    commit("print('second')")
    printed = []
    with closing(Runner(RunnerSettings.load())) as runner:
        runner.check_disk()
        bare = runner.store.bare(runner.interpreters.find(runner.pythons()[0]))
        for each in commits.since("diffusers", RELEASE):
            cell = Cell(python="", device="cpu", packages={"diffusers": each.version})
            with commits.laid_over(bare, cell) as environment:
                result = runner.trials.run(Experiment("import diffusers", {}, cell), environment)
            printed.append(result.observation.eager.output.strip())
    assert printed == ["first", "second"]
    assert not (tmp_path / "built").exists()
    assert {path.name for path in disk.root.glob("checkouts/*/*/*")} == {"__init__.py"}


def test_a_repository_that_is_not_there_is_named_without_its_address(disk, tmp_path):
    with pytest.raises(BrokenRunnerError, match="diffusers's repository") as raised:
        Commits(disk, {"diffusers": str(tmp_path / "secret")}).since("diffusers", RELEASE)
    assert "secret" not in str(raised.value)


def test_repositories_as_people_type_them():
    assert parse_repositories("Diffusers = /a, peft=git@host:b.git") == {
        "diffusers": "/a",
        "peft": "git@host:b.git",
    }
    for text in ("/a", "torch=/a", "diffusers="):
        with pytest.raises(UnusableInputError, match="PACKAGE=URL"):
            parse_repositories(text)
