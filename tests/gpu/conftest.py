"""`make test-gpu` names a Python that has torch, diffusers and transformers. Nothing is downloaded."""

import os
from contextlib import closing

import pytest

from workers.environments.interpreters import inspect_interpreter
from workers.execution.runner import Runner
from workers.schema.triage import Matrix
from workers.settings import RunnerSettings

PYTHON = os.environ.get("GPU_TEST_PYTHON")
collect_ignore_glob = [] if PYTHON else ["test_*.py"]


@pytest.fixture(scope="session")
def matrix():
    """GPU_TEST_DEVICE=cpu rehearses the tests that don't name CUDA."""
    return Matrix(device=os.environ.get("GPU_TEST_DEVICE", "cuda"))


@pytest.fixture(scope="session")
def runner(matrix):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COMPILE_TRIAGE_HUB_URL", "off")
        with closing(Runner(RunnerSettings.load(), own=inspect_interpreter(PYTHON))) as runner:
            runner.prepare_for(matrix)
            yield runner
