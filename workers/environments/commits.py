"""Commits of a pure-Python library as cells: its source is laid over a release, and nothing is built."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from workers.environments.cache_dir import CacheDir
from workers.environments.checkouts import kept_checkout, write_files
from workers.environments.downloads import DownloadError, retried
from workers.environments.environment import Environment
from workers.environments.installer import UninstallableError
from workers.environments.mirror import MAIN, GitError, Mirror
from workers.environments.packages import LIBRARIES
from workers.environments.releases import Release
from workers.errors import InfrastructureError
from workers.schema.channels import commit_of, commit_version
from workers.schema.triage import Cell
from workers.settings import PREFIX


@dataclass(frozen=True)
class Commits:
    disk: CacheDir
    mirrors: Mapping[str, Mirror]

    def since(self, package: str, release: Release) -> list[Release]:
        """The main branch's own commits from the release's date on, oldest first, and its head in any case.

        Empty unless the package is a library with a repository. Raises InfrastructureError.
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
        """The environment with the source of each commit of the cell. Raises InstallError."""
        with ExitStack() as stack:
            # A warm process is known by the paths inside its sandbox, so each commit has its own.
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
        if not mirror.resolve(commit):  # another runner saw it first
            _fetch(mirror)
        found = mirror.git("ls-tree", "--name-only", commit, f"src/{package}", package).split()
        if not found:
            raise UninstallableError(f"the commit has neither src/{package} nor {package}")
        with mirror.archive(f"{commit}:{found[-1]}") as archive:
            write_files(archive, folder / package)
        if not (folder / package / "__init__.py").exists():  # Python would take the release's instead
            raise UninstallableError(f"the commit's {package} is no package")


def _fetch(mirror: Mirror) -> None:
    """A repository that can't be reached is this machine's trouble, and no fault of a commit."""

    def fetch() -> None:
        try:
            mirror.fetch()
        except GitError as error:
            raise DownloadError(error) from None

    try:
        retried(f"{mirror.package}'s repository", fetch)
    except DownloadError as error:
        raise InfrastructureError(f"{error}: check {PREFIX}REPOSITORIES and the network") from None
