"""Mirrors of the projects whose tests are run. A runner has no GitHub key, so the bot relays them."""

import fcntl
import hashlib
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from workers.environments.commits import kept_checkout, write_files
from workers.environments.disk_cache import CacheDir, locked, size_of
from workers.environments.installer import UninstallableError
from workers.environments.mirror import MAIN, GitError, Mirror
from workers.errors import InfrastructureError, UnusableInputError, retried

DEPTH = 256  # how many commits of the default branch are fetched, and so how far a bisection reaches
MOST_BYTES = 10**9


@dataclass(frozen=True)
class GitSource:
    """The address to fetch a repository from, and any git config that this needs, such as an HTTP header."""

    address: str
    settings: tuple[tuple[str, str], ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class ProjectMirror(Mirror):
    """A shallow mirror of a project's repository. `package` holds its `owner/repo`."""

    def head(self) -> str:
        """Fetch the default branch, and return its newest commit."""
        self._fetch(f"--depth={DEPTH}", "origin", f"+HEAD:{MAIN}")
        return self.git("rev-parse", MAIN).strip()

    def provide(self, commit: str) -> None:
        """Fetch the commit if the mirror doesn't have it."""
        if not self.resolve(commit):
            self._fetch("--depth=1", "origin", f"{commit}:refs/kept/{commit}")

    def first_parents_of(self, commit: str) -> list[str]:
        """Return the commit and its first parents, newest first."""
        return self.hashes("--first-parent", commit)

    def save_as(self, folder: Path) -> None:
        """Move the mirror to `folder`, as a repository that git can fetch from."""
        self.git("symbolic-ref", "HEAD", MAIN)
        shutil.move(self._folder, folder)

    @contextmanager
    def checkout(self, commit: str) -> Iterator[Path]:
        """Yield a folder with the commit's files. Raises UnusableInputError if they can't be unpacked."""

        def fill(folder: Path) -> None:
            self.provide(commit)
            with self.archive(commit) as archive:
                write_files(archive, folder)

        with ExitStack() as held:
            try:
                folder = held.enter_context(kept_checkout(self.disk, f"{self._folder.stem}-{commit}", fill))
            except UninstallableError as error:
                raise UnusableInputError(
                    f"{self.package} can't be checked out at {commit}: {error}"
                ) from None
            yield folder

    def _fetch(self, *arguments: str) -> None:
        """Fetch with retries. If the mirror gets too large, delete it and raise UnusableInputError."""

        def fetch() -> None:
            self._prepare()
            self.git("fetch", "--no-tags", *arguments)

        self._folder.parent.mkdir(mode=0o700, exist_ok=True)
        with locked(self.disk.locks / self._folder.name, fcntl.LOCK_EX):
            try:
                retried(f"{self.package}'s repository", fetch, transient=GitError)
            except GitError as error:
                raise InfrastructureError(str(error)) from None
            if size_of(self._folder) > MOST_BYTES:
                shutil.rmtree(self._folder)
                raise UnusableInputError(
                    f"the last {DEPTH} commits of {self.package} take over {MOST_BYTES // 10**6} MB"
                )

    @property
    def _local(self) -> None:
        return None  # a shallow repository can't share its objects

    @property
    def _folder(self) -> Path:
        # Hash the name and not the address, because the bot's address may change.
        digest = hashlib.sha256(self.package.lower().encode()).hexdigest()[:16]
        return self.disk.root / "repositories" / f"project-{digest}.git"


@dataclass(frozen=True)
class Repositories:
    disk: CacheDir
    source_of: Callable[[str], GitSource] | None  # None if there is no bot to fetch through
    interrupted: threading.Event = field(default_factory=threading.Event)

    def mirror(self, name: str) -> ProjectMirror:
        if self.source_of is None:
            raise UnusableInputError(f"this needs a checkout of {name}: give its folder as --project")
        source = self.source_of(name)
        self.disk.create()
        return ProjectMirror(self.disk, name, source.address, self.interrupted, source.settings)
