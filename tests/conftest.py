import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# The tests share one build of each release, wherever they run.
os.environ.update(COMPILE_TRIAGE_TORCH_INDEX_URLS="-", COMPILE_TRIAGE_NIGHTLY_INDEX_URL="-")
os.environ["COMPILE_TRIAGE_WARM_MINUTES"] = "0"  # no process outlives them

# A test is slow if it uses one of these fixtures, directly or through another fixture.
SLOW_FIXTURES = {
    "chromium",
    "listen",  # the bot or the local GitHub, which is checked against a schema from npm
    "make_runner",
    "new_index",
    "observe",
    "postgres",
    "processes",
    "runner",
}
LAST_TURN = 3


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("torch") or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    turns = {}
    for item in items:
        turns[item.path] = min(turns.get(item.path, LAST_TURN), turn_of(item))
    items.sort(key=lambda item: (turns[item.path], item.path))


def turn_of(item):
    """One process installs torch while the other tests the server. Quick tests fill the gaps at the end."""
    if item.path.name == "test_torch_repository.py":
        return 0
    if item.get_closest_marker("torch"):
        return 2
    if item.get_closest_marker("slow"):
        return 1 if item.path.parent.name == "server" else 2
    return LAST_TURN


@pytest.fixture(autouse=True)
def no_matrix_from_the_shell(monkeypatch):
    for name in ("DEVICE", "PYTHON", "VERSIONS", "LABELS"):
        monkeypatch.delenv(f"COMPILE_TRIAGE_{name}", raising=False)
    for name in ("GH_TOKEN", "GITHUB_TOKEN"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def open_folder():
    """A temporary folder that the sandbox's user can enter, unlike pytest's."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
