"""Reads and copies a project's files. They may be a stranger's, so no link is followed out of them."""

import codecs
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from workers.environments.cache_dir import GB
from workers.errors import UnusableInputError

MOST_FILES, MOST_BYTES = 100_000, GB
MOST_TEXT_BYTES = 2 << 20
# Version control may hold a token, and the others are made by tools.
LEFT_OUT = {".git", ".hg", ".svn", ".tox", ".nox", ".pixi", "node_modules", "__pycache__"}
LEFT_OUT |= {".pytest_cache", ".mypy_cache", ".ruff_cache"}
MARKS_OF_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")


def path_in(root: Path, name: str) -> Path | None:
    """Return the file or folder of this name, if it exists and lies inside the checkout."""
    if "\0" in name:
        return None
    path = Path(os.path.realpath(root / name))
    return path if os.path.exists(path) and path.is_relative_to(root.resolve()) else None  # noqa: PTH110


def read_bytes(root: Path, name: str) -> bytes | None:
    """Return None if the checkout has no such file."""
    path = path_in(root, name)
    if not (path and path.is_file()):
        return None
    if path.stat().st_size > MOST_TEXT_BYTES:
        raise UnusableInputError(f"the project's {name} is larger than {MOST_TEXT_BYTES >> 20} MB")
    return path.read_bytes()


def read_text(root: Path, name: str) -> str | None:
    data = read_bytes(root, name)
    if data is None:
        return None
    # PowerShell saves `pip freeze > requirements.txt` as UTF-16.
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else "utf-8-sig", errors="replace").replace("\r\n", "\n")


def copy_checkout(root: Path, target: Path, *, without: Path) -> None:
    """Make a copy that every user may read. `without` is a folder of ours that may lie inside."""
    try:
        entries = _within_limits(_entries(root, without))
        target.mkdir()
        target.chmod(0o755)
        for entry in entries:
            _copy(entry, root, target / Path(entry.path).relative_to(root))
    except PermissionError as error:
        raise UnusableInputError(f"the project's {error.filename} can't be read") from None


def _entries(folder: Path, without: Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as listing:
        entries = [entry for entry in listing if entry.name not in LEFT_OUT]
    for entry in entries:
        path = Path(entry.path)
        if not entry.is_dir(follow_symlinks=False):
            yield entry
        elif path != without and not any((path / mark).exists() for mark in MARKS_OF_ENVIRONMENTS):
            yield entry
            yield from _entries(path, without)


def _within_limits(entries: Iterator[os.DirEntry[str]]) -> list[os.DirEntry[str]]:
    listed, size = [], 0
    for entry in entries:
        listed.append(entry)
        size += entry.stat(follow_symlinks=False).st_size
        if len(listed) > MOST_FILES or size > MOST_BYTES:
            raise UnusableInputError(
                f"the project has over {MOST_FILES:,} files or {MOST_BYTES / GB:g} GB: use a clean clone"
            )
    return listed


def _copy(entry: os.DirEntry[str], root: Path, copy: Path) -> None:
    """Sockets, pipes and devices are left out."""
    path = Path(entry.path)
    if entry.is_symlink():
        place = path.readlink()
        is_absolute_and_inside = place.is_relative_to(root)
        copy.symlink_to(os.path.relpath(place, path.parent) if is_absolute_and_inside else place)
    elif entry.is_dir():
        copy.mkdir()
        copy.chmod(0o755)
    elif entry.is_file():
        shutil.copyfile(path, copy)
        copy.chmod(0o755 if entry.stat().st_mode & 0o100 else 0o644)
