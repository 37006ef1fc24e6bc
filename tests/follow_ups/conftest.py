import pytest

from tests.follow_ups.repositories import Repository
from tests.follow_ups.toy_torch import ToyTorch


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "library")


@pytest.fixture
def torch(repository):
    """Return a toy torch that has one good release, 2.4.0."""
    toy = ToyTorch(repository)
    toy.release("2.4.0")
    return toy
