"""Lets a trial run a commit of a pure-Python library, without a build.

The commit's source is unpacked into the cache, and goes on the path before an installed release.
"""

import errno
import subprocess
import tarfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import IO

from workers.environments.disk_cache import CacheDir, remove_unless_held
from workers.environments.installer import UninstallableError
from workers.environments.interpreters import Environment
from workers.environments.mirror import MAIN, GitError, Mirror
from workers.environments.packages import LIBRARIES
from workers.environments.releases import Release
from workers.errors import DiskFullError, InfrastructureError, retried
from workers.schema.channels import commit_of, commit_version
from workers.schema.triage import Cell
from workers.settings import PREFIX

KEPT_CHECKOUTS = 8
# These are several times the size of transformers.
MOST_FILES, MOST_BYTES = 20_000, 300 * 10**6


@contextmanager
def kept_checkout(disk: CacheDir, name: str, fill: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a cached checkout. Raises UninstallableError or DiskFullError.

    If it is missing, `fill` writes it, and idle checkouts beyond the last KEPT_CHECKOUTS used are deleted.
    """
    folder = disk.checkouts / name
    with disk.using(name):
        if not folder.exists():
            try:
                _create_checkout(disk, folder, fill)
            except (GitError, tarfile.TarError, OSError) as error:
                if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                    raise DiskFullError(f"the disk under {disk.root} is full") from None
                raise UninstallableError(error) from None
        yield folder


def _create_checkout(disk: CacheDir, folder: Path, fill: Callable[[Path], None]) -> None:
    with disk.building() as staging:
        if folder.exists():
            return
        source = staging / "source"
        fill(source)
        subprocess.run(["chmod", "-R", "a+rX", source], check=True)
        folder.parent.mkdir(exist_ok=True)
        folder.parent.chmod(0o711)  # some repositories are private, so other users may not list the checkouts
        for old in sorted(folder.parent.iterdir(), key=disk.last_use)[:-KEPT_CHECKOUTS]:
            remove_unless_held(old, disk.locks / old.name, staging / "evicted")
        source.rename(folder)


def write_files(archive: IO[bytes], folder: Path) -> None:
    """Unpack an untrusted tar archive, skipping any file or link that leads out of the folder."""
    folder.mkdir(parents=True)
    size, links = 0, {}
    with tarfile.open(fileobj=archive, mode="r|") as tar:
        for count, member in enumerate(tar):
            size += member.size
            if count > MOST_FILES or size > MOST_BYTES:
                raise UninstallableError(
                    f"the commit is too large: it has over {MOST_FILES} files or {MOST_BYTES // 10**6} MB"
                )
            path = folder / member.name
            if not path.resolve().is_relative_to(folder):
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            if member.issym():
                links[path] = member.linkname
            elif content := member.isfile() and tar.extractfile(member):
                path.write_bytes(content.read())
                path.chmod(0o755 if member.mode & 0o100 else 0o644)
    _write_links(links, folder)


def _write_links(links: dict[Path, str], folder: Path) -> None:
    """Create the links after all files, so that no file is written through one, and then drop the bad ones.

    They are checked only once all exist, because one link may lead through another.
    """
    for path, target in links.items():
        path.symlink_to(target)
    for path in [path for path in links if not (path.exists() and path.resolve().is_relative_to(folder))]:
        path.unlink()


@dataclass(frozen=True)
class Commits:
    disk: CacheDir
    mirrors: Mapping[str, Mirror]

    def since(self, package: str, release: Release) -> list[Release]:
        """Fetch the default branch, and return its first-parent commits since the release's date.

        They come oldest first, and always end with the head. The list is empty unless the package is one of
        LIBRARIES and has a configured repository. Raises InfrastructureError.
        """
        if package not in self.mirrors or package not in LIBRARIES:
            return []
        _fetch(self.mirrors[package])
        try:
            log = self.mirrors[package].git("log", "--first-parent", "--reverse", "--format=%H %ct", MAIN)
        except GitError as error:
            raise InfrastructureError(f"{error}: check {PREFIX}REPOSITORIES and the network") from None
        commits = [
            replace(
                release,
                version=commit_version(release.version, commit, depth),
                date=datetime.fromtimestamp(int(seconds), UTC),
            )
            for depth, (commit, seconds) in enumerate(map(str.split, log.splitlines()), 1)
        ]
        later = [
            commit
            for commit in commits[:-1]
            if not (commit.date and release.date and commit.date < release.date)
        ]
        return [*later, commits[-1]]

    @contextmanager
    def laid_over(self, environment: Environment, cell: Cell) -> Iterator[Environment]:
        """Yield the environment with the cell's commits ahead of its releases. Raises InstallError."""
        with ExitStack() as stack:
            # Each commit gets its own path, because warm processes are told apart by their mounts.
            mounts = {
                f"/commits/{package}-{commit}": stack.enter_context(self._checkout(package, commit))
                for package, version in cell.packages.items()
                if (commit := commit_of(version))
            }
            yield replace(environment, mounts=environment.mounts | mounts, sources=tuple(mounts))

    def _checkout(self, package: str, commit: str) -> AbstractContextManager[Path]:
        return kept_checkout(self.disk, f"{package}-{commit}", partial(self._unpack, package, commit))

    def _unpack(self, package: str, commit: str, folder: Path) -> None:
        if package not in self.mirrors:
            raise UninstallableError(f"this runner has no repository of {package}")
        mirror = self.mirrors[package]
        if not mirror.resolve(commit):  # another runner may have listed it
            _fetch(mirror)
        found = mirror.git("ls-tree", "--name-only", commit, f"src/{package}", package).split()
        if not found:
            raise UninstallableError(f"the commit has neither src/{package} nor {package}")
        with mirror.archive(f"{commit}:{found[-1]}") as archive:
            write_files(archive, folder / package)
        # Python would import the installed release instead.
        if not (folder / package / "__init__.py").exists():
            raise UninstallableError(f"the commit's {package} is no package")


def _fetch(mirror: Mirror) -> None:
    """Fetch with retries. A failure is an InfrastructureError, so that no commit is blamed for it."""
    try:
        retried(f"{mirror.package}'s repository", mirror.fetch, transient=GitError)
    except GitError as error:
        raise InfrastructureError(f"{error}: check {PREFIX}REPOSITORIES and the network") from None
