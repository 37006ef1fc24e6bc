"""The runs of a trial don't meet each other's files."""

import pytest

from repro_templates.harness.processes import removing_new_files

MAKES_FILES = """
import os
os.mkdir("/tmp/output"); open("/tmp/output/log", "x")
for path in ("/dev/shm/lock", os.path.expanduser("~/lock"), __file__ + ".log", "here"):
    open(path, "x")
"""


def test_each_run_makes_its_files_anew(run_bare):
    seen = run_bare(MAKES_FILES)
    assert (seen.eager.ended, seen.compiled.ended) == ("finished", "finished")


@pytest.mark.parametrize(("home", "left"), [("", ["old"]), ("user", ["new", "old"])])
def test_only_new_files_in_a_trials_own_scratch_folder_are_removed(tmp_path, monkeypatch, home, left):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path / home))
    (tmp_path / "old").touch()
    with removing_new_files(tmp_path / "job/repro.py"):
        (tmp_path / "new").touch()
    assert sorted(path.name for path in tmp_path.iterdir()) == left
