"""The three kinds of version, and how a commit is written as one."""

import re
from typing import Literal

Channel = Literal["release", "nightly", "main"]
# The release whose environment it runs in, its depth in the branch (to order commits by), and its hash.
COMMIT = re.compile(r"(?P<release>[^+]+)\+git\.(\d+\.)?g(?P<hash>[0-9a-f]{12,64})")
SHORT = 12  # too few for a stranger's commit, which could be made to begin like another


def commit_version(release: str, commit: str, depth: int | None = None) -> str:
    """One with a depth is of the main branch, and is named briefly."""
    return f"{release}+git.g{commit}" if depth is None else f"{release}+git.{depth}.g{commit[:SHORT]}"


def commit_of(version: str) -> str | None:
    match = COMMIT.fullmatch(version)
    return match["hash"] if match else None


def release_under(version: str) -> str:
    """What is installed for this version: itself, unless it is a commit."""
    match = COMMIT.fullmatch(version)
    return match["release"] if match else version


def channel_of(version: str) -> Channel:
    return "main" if commit_of(version) else "nightly" if ".dev" in version else "release"
