"""Real threads. Their texts are their authors', so they lie outside the repository."""

from pathlib import Path

import pytest

from bot.reading.reader import read_issue
from bot.sources import load_issue

THREADS = Path(__file__).parents[3] / "shared" / "threads"


@pytest.mark.skipif(not THREADS.is_dir(), reason="the public threads are not here")
@pytest.mark.parametrize(
    ("name", "versions", "error", "has_script"),
    [
        (
            "accelerate-non-function-object",
            {"torch": "2.0.0+cu117", "accelerate": "0.17.1"},
            "RuntimeError",
            True,
        ),
        ("builtin-default-argument", {"torch": "2.0.1", "diffusers": "0.16.1"}, "AssertionError", False),
        ("hasattr-accelerate-hooks", {}, "Unsupported", True),
        ("sdxl-vae-cudagraphs", {"torch": "2.3.1", "diffusers": "0.30.0"}, "AssertionError", True),
        ("nexfort-fake-tensors", {"torch": "2.4.1+cu118"}, "AssertionError", False),
    ],
)
def test_thread(name, versions, error, has_script):
    report = read_issue(load_issue(str(THREADS / f"{name}.txt")))
    found = {"torch": report.environment.torch, **report.environment.packages}
    assert report.is_compile
    assert versions.items() <= found.items()
    assert (report.failure.type, bool(report.snippet)) == (error, has_script)
