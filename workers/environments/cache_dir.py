"""Keeps the environments within the disk budget, by evicting the least recently used.

Measures the cache. A walk of all its files takes long, so each finished folder is walked only once.
"""

import fcntl
import logging
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from workers.errors import InfrastructureError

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


GB = 10**9


@contextmanager
def locked(path: Path, mode: int) -> Iterator[None]:
    """The kernel drops the lock with its process, so a kill leaves none behind."""
    descriptor = os.open(path, os.O_RDONLY | (0 if path.is_dir() else os.O_CREAT), 0o666)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def remove_unless_held(folder: Path, lock: Path, aside: Path) -> bool:
    """False if it is in use. It is renamed first, so that a kill leaves no half of it in its place."""
    try:
        with locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder.rename(aside))
    except BlockingIOError:
        return False
    return True


def make_folders(*folders: Path) -> None:
    for folder in folders:
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)  # whatever the umask, the sandbox's user has to enter


class CacheDir:
    """The folder's layout. Whoever changes it holds the `building` lock."""

    def __init__(self, root: Path, budget: float) -> None:
        self.root = root.resolve()
        self.budget = budget
        self.ready = self.root / "environments"
        self.pythons = self.root / "pythons"
        self.downloads = self.root / "downloaded-pythons"
        self.cache = self.root / "uv"
        self.unfinished = self.root / "unfinished"
        self.locks = self.root / "locks"
        self.parked = self.root / f"warm-{os.geteuid()}"  # the sockets of warm processes between commands
        self.checkouts = self.root / "checkouts"
        self.sizes = self.locks / "sizes.json"  # of the folders that have been measured

    def create(self) -> None:
        try:
            make_folders(*reversed(self.root.parents), self.root, self.ready, self.pythons, self.locks)
            (self.locks / "building").touch()
        except OSError as error:
            raise InfrastructureError(
                f"can't write to {self.root} ({error.strerror}): set COMPILE_TRIAGE_ENVIRONMENTS"
            ) from None

    @contextmanager
    def building(self) -> Iterator[Path]:
        """An empty folder, from which finished work is renamed into place."""
        with locked(self.locks / "building", fcntl.LOCK_EX):
            shutil.rmtree(self.unfinished, ignore_errors=True)
            self.unfinished.mkdir(exist_ok=True)
            # Under a new name each time: a killed runner's uv may still be writing to the last one.
            with tempfile.TemporaryDirectory(dir=self.unfinished) as workshop:
                yield Path(workshop)

    @contextmanager
    def using(self, name: str) -> Iterator[Path]:
        """The place of an environment, safe from eviction meanwhile."""
        with locked(self.locks / name, fcntl.LOCK_SH):
            (self.locks / name).touch()
            yield self.ready / name

    def used(self) -> int:
        # Each of these is complete before it is renamed into its place.
        places = [self.pythons, self.checkouts, *self.cache.glob("archive-*")]
        finished = [folder for place in places for folder in place.glob("*")]
        return total_size(self.root, list(self.ready.glob("*")), finished, self.sizes)

    def free(self) -> int:
        return shutil.disk_usage(self.root).free

    def account(self) -> str:
        budget = f"{self.used() / GB:.1f} GB of a budget of {self.budget / GB:g}"
        return f"{self.root} holds {budget}; {self.free() / GB:.0f} GB free"

    def make_room(self, free: float) -> None:
        """Evict until the budget holds and `free` bytes are left, or only environments in use remain."""
        for environment in self.by_last_use():
            if self.free() >= free and self.used() <= self.budget:
                return
            self.evict(environment)

    def evict(self, environment: Path) -> bool:
        """False if it is in use."""
        is_gone = remove_unless_held(environment, self.locks / environment.name, self.unfinished / "evicted")
        if is_gone:
            self.drop_unused_wheels()
        return is_gone

    def by_last_use(self) -> list[Path]:
        return sorted(self.ready.iterdir(), key=self.last_use)

    def last_use(self, environment: Path) -> float:
        lock = self.locks / environment.name
        return lock.stat().st_mtime if lock.exists() else 0

    def drop_unused_wheels(self) -> None:
        # Environments are hard links into uv's cache, and uv can't drop one release of a package.
        for metadata in list(self.cache.glob("archive-*/*/*.dist-info/METADATA")):
            if metadata.stat().st_nlink == 1:
                shutil.rmtree(metadata.parent.parent.rename(self.unfinished / "evicted"))
