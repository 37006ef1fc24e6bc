"""The size of a folder of environments."""

import os
import shutil

from workers.environments.cache_dir import size_of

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
