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
LONG_FILES = {
    "test_end_to_end.py",
    "test_kinds.py",
    "test_on_real_releases.py",
    "test_verdicts.py",
    "test_workflow.py",
}
LAST_TURN = 4


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("torch") or SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")
    turns = {}  # by file, as each file goes to one xdist worker whole
    for item in items:
        turns[item.path] = min(turns.get(item.path, LAST_TURN), turn_of(item))
    items.sort(key=lambda item: (turns[item.path], item.path))


def turn_of(item):
    """Return how early a test should start, so that the xdist workers end together.

    One worker installs torch while the others test the server. Long files come next, and quick ones last.
    """
    uses_torch = item.get_closest_marker("torch")
    if item.path.name == "test_torch_repository.py":
        return 0
    if not item.get_closest_marker("slow"):
        return LAST_TURN
    if item.path.parent.name == "server" and not uses_torch:
        return 1
    if uses_torch and item.path.name in LONG_FILES:
        return 2
    return 3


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
