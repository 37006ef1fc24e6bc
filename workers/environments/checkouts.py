"""Unpacks commits into folders that a sandbox can read, and keeps the most recently used ones."""

import subprocess
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from workers.environments.cache_dir import CacheDir, remove_unless_held
from workers.environments.installer import UninstallableError
from workers.environments.mirror import GitError

KEPT_CHECKOUTS = 8
# Several times what transformers has.
MOST_FILES, MOST_BYTES = 20_000, 300 * 10**6


@contextmanager
def kept_checkout(disk: CacheDir, name: str, fill: Callable[[Path], None]) -> Iterator[Path]:
    """Yield the checkout of this name, which `fill` writes if it is missing. Raises UninstallableError."""
    folder = disk.checkouts / name
    with disk.using(name):
        if not folder.exists():
            try:
                _make(disk, folder, fill)
            except (GitError, tarfile.TarError, OSError) as error:
                raise UninstallableError(error) from None
        yield folder


def _make(disk: CacheDir, folder: Path, fill: Callable[[Path], None]) -> None:
    with disk.building() as workshop:
        if folder.exists():
            return
        source = workshop / "source"
        fill(source)
        subprocess.run(["chmod", "-R", "a+rX", source], check=True)
        folder.parent.mkdir(exist_ok=True)
        folder.parent.chmod(0o711)  # some are private, so other users may not list them
        for old in sorted(folder.parent.iterdir(), key=disk.last_use)[:-KEPT_CHECKOUTS]:
            remove_unless_held(old, disk.locks / old.name, workshop / "evicted")
        source.rename(folder)


def write_files(archive: IO[bytes], folder: Path) -> None:
    """Write the archive's files, and those of its links that lead to something inside the folder."""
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
    """Links come last, so that no file is written through one. One link may lead through another."""
    for path, target in links.items():
        path.symlink_to(target)
    for path in [path for path in links if not (path.exists() and path.resolve().is_relative_to(folder))]:
        path.unlink()
