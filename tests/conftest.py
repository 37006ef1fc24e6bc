import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_matrix_from_the_shell(monkeypatch):
    for name in ("DEVICE", "PYTHON", "VERSIONS", "LABELS"):
        monkeypatch.delenv(f"COMPILE_TRIAGE_{name}", raising=False)


@pytest.fixture
def open_folder():
    """A temporary folder that the sandbox's user can enter, unlike pytest's."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
