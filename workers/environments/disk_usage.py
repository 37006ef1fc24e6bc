"""Measures the cache. A walk of all its files takes long, so each finished folder is walked only once."""

import logging
import os
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

log = logging.getLogger(__name__)

BLOCK_BYTES = 512


class FolderSize(BaseModel):
    stamp: tuple[int, int]  # the folder's inode and time of change when it was measured
    own: int
    shared: int = 0  # an environment's bytecode and seed, where they are links to those of a sibling


SIZES = TypeAdapter(dict[str, FolderSize])


def size_of(folder: Path, without: Collection[str] = ()) -> int:
    """Return the bytes on disk, with hard links counted once. `without` are paths of folders to leave out."""
    blocks = {status.st_ino: status.st_blocks for _, status in _entries(folder, without)}
    return sum(blocks.values()) * BLOCK_BYTES


def family_of(environment: Path) -> str:
    """Return what the names of the environments with one torch and one Python begin with."""
    return environment.name.rpartition("-")[0]


def total_size(root: Path, environments: list[Path], finished: list[Path], record: Path) -> int:
    """Return the size of `root`. The environments and the other finished folders are looked up in `record`.

    One is measured again if its top level has changed, as priming changes an environment's.
    """
    known, sizes = _load(record), {}
    shared: dict[str, int] = {}
    for folder in [*environments, *finished]:
        with suppress(FileNotFoundError):  # it has just been evicted
            status, size = folder.stat(), known.get(str(folder))
            stamp = status.st_ino, status.st_ctime_ns
            if size is None or size.stamp != stamp:
                is_an_environment = folder in environments
                own, linked = _environment_size(folder) if is_an_environment else (size_of(folder), 0)
                size = FolderSize(stamp=stamp, own=own, shared=linked)
            sizes[str(folder)] = size
            shared[family_of(folder)] = max(size.shared, shared.get(family_of(folder), 0))
    if sizes != known:
        _save(sizes, record)
    return sum(size.own for size in sizes.values()) + sum(shared.values()) + size_of(root, without=sizes)


def _environment_size(folder: Path) -> tuple[int, int]:
    """Return its own bytes, and those shared with a sibling. Links into uv's cache are counted there."""
    own = shared = 0
    installed = f"{folder}/venv/"
    for path, status in _entries(folder):
        if status.st_nlink == 1 or stat.S_ISDIR(status.st_mode):
            own += status.st_blocks
        elif not path.startswith(installed):
            shared += status.st_blocks
    return own * BLOCK_BYTES, shared * BLOCK_BYTES


def _entries(folder: Path, without: Collection[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """du gives up on a folder that uv is still changing, so this walks it."""
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with suppress(FileNotFoundError):
                yield f"{parent}/{name}", os.lstat(f"{parent}/{name}")
        folders[:] = [name for name in folders if f"{parent}/{name}" not in without]


def _load(record: Path) -> dict[str, FolderSize]:
    try:
        return SIZES.validate_json(record.read_bytes())
    except (FileNotFoundError, ValidationError) as error:
        log.debug("The whole cache is measured, as there is no record of its sizes: %s", error)
        return {}


def _save(sizes: dict[str, FolderSize], record: Path) -> None:
    try:
        with tempfile.TemporaryDirectory(dir=record.parent) as aside:
            draft = Path(aside, record.name)
            draft.write_bytes(SIZES.dump_json(sizes))
            draft.replace(record)
    except OSError as error:  # the disk is full, or the cache is another user's
        log.info("The cache's sizes can't be recorded, so they will be measured again: %s", error)
