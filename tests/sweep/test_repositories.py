"""A repository's commits as folders on a runner, from a real git repository."""

import os

import pytest

from testkit.git_repository import GitRepository
from workers.environments import repositories
from workers.environments.disk_cache import GB, CacheDir
from workers.environments.repositories import GitSource, Repositories
from workers.errors import UnusableInputError


@pytest.fixture
def origin(tmp_path):
    return GitRepository(tmp_path / "origin")


def mirror_of(folder, disk):
    return Repositories(CacheDir(disk, GB), lambda name: GitSource(str(folder))).mirror("Acme/models")


def test_a_checkout_keeps_programs_and_inner_links_but_no_link_that_leads_out(origin, tmp_path):
    (tmp_path / "secret").write_text("of the runner")
    origin.commit({"data/a.txt": "text", "run.sh": ""})
    (origin.folder / "run.sh").chmod(0o755)
    links = {"inner": "data", "outer": tmp_path / "secret", "up": "..", "by": "up/..", "loop": "loop"}
    for name, target in links.items():
        (origin.folder / name).symlink_to(target)
    origin.commit()
    mirror = mirror_of(origin.folder, tmp_path / "disk")
    with mirror.checkout(mirror.head()) as folder:
        assert sorted(path.name for path in folder.iterdir()) == ["data", "inner", "run.sh"]
        assert (folder / "inner/a.txt").read_text() == "text"
        assert os.access(folder / "run.sh", os.X_OK)


def test_only_recent_commits_come_and_an_older_one_when_it_is_asked_for(origin, tmp_path, monkeypatch):
    monkeypatch.setattr(repositories, "DEPTH", 2)
    commits = [origin.commit({"number": str(number)}) for number in range(4)]
    first = mirror_of(origin.folder, tmp_path / "first")
    assert first.first_parents_of(first.head()) == [commits[3], commits[2]]
    first.provide(commits[0])
    first.save_as(tmp_path / "handed-over")
    second = mirror_of(tmp_path / "handed-over", tmp_path / "second")
    assert second.first_parents_of(second.head()) == [commits[3], commits[2]]
    with second.checkout(commits[0]) as folder:
        assert (folder / "number").read_text() == "0"


def test_a_repository_past_the_limit_is_refused_and_not_kept(origin, tmp_path, monkeypatch):
    monkeypatch.setattr(repositories, "MOST_BYTES", 10**6)
    origin.commit({"large": os.urandom(10**6).hex()})
    with pytest.raises(UnusableInputError, match="take over 1 MB"):
        mirror_of(origin.folder, tmp_path / "disk").head()
    assert not list(tmp_path.glob("disk/repositories/*"))
