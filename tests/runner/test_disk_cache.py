"""The size of a cache folder, and how files are written into it."""

import os
import shutil

import pytest

from workers.environments.disk_cache import size_of, write_atomically

MB = 2**20


def test_a_file_counts_once_however_many_link_to_it(tmp_path):
    (tmp_path / "wheel").write_bytes(os.urandom(MB))
    (tmp_path / "installed").hardlink_to(tmp_path / "wheel")
    assert MB <= size_of(tmp_path) < 2 * MB


def test_a_folder_is_measured_while_an_installer_removes_parts_of_it(tmp_path, monkeypatch):
    (tmp_path / "wheel").write_bytes(os.urandom(MB))
    (tmp_path / "unpacked/package").mkdir(parents=True)
    lstat = os.lstat

    def removed_just_before(path, **options):
        monkeypatch.undo()
        shutil.rmtree(tmp_path / "unpacked")
        return lstat(path, **options)

    monkeypatch.setattr(os, "lstat", removed_just_before)
    assert MB <= size_of(tmp_path) < 2 * MB
    assert not (tmp_path / "unpacked").exists()


def test_an_atomic_write_leaves_no_temporary_file_even_if_it_fails(tmp_path):
    (tmp_path / "record").write_text("old")
    (tmp_path / "folder").mkdir()
    write_atomically(tmp_path / "record", b"new")
    with pytest.raises(IsADirectoryError):
        write_atomically(tmp_path / "folder", b"new")
    assert (tmp_path / "record").read_text() == "new"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "record"]
