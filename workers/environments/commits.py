"""Commits of a pure-Python library as cells: its source is laid over a release, and nothing is built."""

import fcntl
import io
import os
import re
import shutil
import subprocess
import tarfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from workers.environments.disk import Disk, locked
from workers.environments.environment import Environment
from workers.environments.index import Release
from workers.environments.installer import InstallError
from workers.environments.packages import LIBRARIES
from workers.environments.tracks import commit_of, commit_version
from workers.errors import BrokenRunnerError, UnusableInputError
from workers.messages import Cell
from workers.settings import PREFIX

MAIN = "refs/heads/main"  # our name for the repository's default branch
GIT_SECONDS = 1800
KEPT_CHECKOUTS = 8


def parse_repositories(text: str) -> dict[str, str]:
    """'diffusers=https://github.com/huggingface/diffusers', with spaces or commas between."""
    entries = [entry.partition("=") for entry in re.sub(r"\s*=\s*", "=", text).replace(",", " ").split()]
    # The entry itself isn't quoted: an address may hold a password.
    if not all(package.lower() in LIBRARIES and address for package, _, address in entries):
        raise UnusableInputError(
            f"{PREFIX}REPOSITORIES: each is given as PACKAGE=URL, for one of {', '.join(LIBRARIES)}"
        )
    return {package.lower(): address for package, _, address in entries}


@dataclass(frozen=True)
class Commits:
    disk: Disk
    repositories: Mapping[str, str]

    def since(self, package: str, release: Release) -> list[Release]:
        """The main branch's own commits from the release's date on, oldest first, and its head in any case.

        Empty if the package has no repository. Raises BrokenRunnerError.
        """
        if package not in self.repositories:
            return []
        try:
            self._fetch(package)
            log = self._git(package, "log", "--first-parent", "--reverse", "--format=%H %ct", MAIN)
        except InstallError:
            raise BrokenRunnerError(
                f"git could not fetch {package}'s repository: check {PREFIX}REPOSITORIES and the network"
            ) from None
        commits = [
            replace(
                release,
                version=commit_version(release.version, depth, commit),
                date=datetime.fromtimestamp(int(seconds), UTC),
            )
            for depth, (commit, seconds) in enumerate(map(str.split, log.decode().splitlines()), 1)
        ]
        later = [
            each for each in commits[:-1] if not (each.date and release.date and each.date < release.date)
        ]
        return [*later, commits[-1]]

    @contextmanager
    def laid_over(self, environment: Environment, cell: Cell) -> Iterator[Environment]:
        """The environment with the source of each commit of the cell. Raises InstallError."""
        with ExitStack() as stack:
            # A warm process is known by the paths inside its sandbox, so each commit has its own.
            mounts = {
                f"/commits/{package}-{commit}": stack.enter_context(self._checkout(package, commit))
                for package, version in cell.packages.items()
                if (commit := commit_of(version))
            }
            yield replace(environment, mounts=environment.mounts | mounts, sources=tuple(mounts))

    @property
    def _checkouts(self) -> Path:
        return self.disk.root / "checkouts"

    @contextmanager
    def _checkout(self, package: str, commit: str) -> Iterator[Path]:
        folder = self._checkouts / f"{package}-{commit}"
        with self.disk.using(folder.name):
            if not folder.exists():
                self._unpack(package, self._archive(package, commit), folder)
            yield folder

    def _archive(self, package: str, commit: str) -> bytes:
        if package not in self.repositories:
            raise InstallError(f"could not be installed: this runner has no repository of {package}")
        listing = ("ls-tree", "--name-only", commit, f"src/{package}", package)
        try:
            found = self._git(package, *listing)
        except InstallError:  # another runner saw the commit first
            self._fetch(package)
            found = self._git(package, *listing)
        if not found:
            raise InstallError(f"could not be installed: the commit has neither src/{package} nor {package}")
        return self._git(package, "archive", f"{commit}:{found.decode().split()[-1]}")

    def _unpack(self, package: str, archive: bytes, folder: Path) -> None:
        with self.disk.building() as workshop:
            if folder.exists():
                return
            source = workshop / "source"
            # Plain files alone: a link could lead out of the folder.
            with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
                for member in filter(tarfile.TarInfo.isfile, tar):
                    path, content = source / package / member.name, tar.extractfile(member)
                    if content and path.resolve().is_relative_to(source):
                        path.parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(content.read())
            source.mkdir(exist_ok=True)
            subprocess.run(["chmod", "-R", "a+rX", source], check=True)
            self._checkouts.mkdir(exist_ok=True)
            self._checkouts.chmod(0o755)
            self._drop_old_checkouts(workshop)
            source.rename(folder)

    def _drop_old_checkouts(self, workshop: Path) -> None:
        for old in sorted(self._checkouts.iterdir(), key=self.disk.last_use)[:-KEPT_CHECKOUTS]:
            with suppress(BlockingIOError), locked(self.disk.locks / old.name, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(old.rename(workshop / "evicted"))

    def _fetch(self, package: str) -> None:
        self._mirror(package).parent.mkdir(mode=0o700, exist_ok=True)
        with locked(self.disk.locks / f"{package}.git", fcntl.LOCK_EX):
            self._git(package, "init", "--bare")
            self._git(package, "fetch", "--no-tags", "--", self.repositories[package], f"+HEAD:{MAIN}")

    def _mirror(self, package: str) -> Path:
        return self.disk.root / "repositories" / f"{package}.git"

    def _git(self, package: str, *arguments: str) -> bytes:
        command = ["git", f"--git-dir={self._mirror(package)}", *arguments]
        variables = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
        try:
            return subprocess.run(
                command, env=variables, capture_output=True, check=True, timeout=GIT_SECONDS
            ).stdout
        except (OSError, subprocess.SubprocessError):
            raise InstallError(f"could not be installed: git {arguments[0]} failed") from None
