import pytest

from tests.follow_ups.repositories import Repository


@pytest.fixture
def repository(tmp_path):
    return Repository(tmp_path / "library")
