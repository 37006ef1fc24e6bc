"""Tells whether a version is a release, a nightly or a commit, and writes a commit as a version string."""

import re
from typing import Literal

Channel = Literal["release", "nightly", "main"]
# RELEASE+git.[DEPTH.]gHASH. The commit is run on top of RELEASE. DEPTH is its position on the main branch.
COMMIT = re.compile(r"(?P<release>[^+]+)\+git\.(\d+\.)?g(?P<hash>[0-9a-f]{12,64})")
SHORT = 12  # Hash digits for a commit on the main branch. Others keep all, since a prefix could be forged.


def commit_version(release: str, commit: str, depth: int | None = None) -> str:
    """Return the version string for a commit. Give `depth` only for a commit on the main branch."""
    return f"{release}+git.g{commit}" if depth is None else f"{release}+git.{depth}.g{commit[:SHORT]}"


def commit_of(version: str) -> str | None:
    """Return the commit hash in a version string, or None if the version is not a commit."""
    match = COMMIT.fullmatch(version)
    return match["hash"] if match else None


def release_under(version: str) -> str:
    """Return the release to install for a version: a commit's base release, or else the version itself."""
    match = COMMIT.fullmatch(version)
    return match["release"] if match else version


def channel_of(version: str) -> Channel:
    if commit_of(version):
        return "main"
    return "nightly" if ".dev" in version else "release"
