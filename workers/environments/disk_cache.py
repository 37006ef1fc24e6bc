"""The cache folder of environments: its layout, its locks, and eviction to stay within the disk budget.

Walking all its files is slow, so the size of each finished folder is measured once and recorded.
"""

import fcntl
import hashlib
import logging
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel, TypeAdapter, ValidationError

from workers.errors import InfrastructureError

log = logging.getLogger(__name__)

BLOCK_BYTES = 512
GB = 10**9


class CacheDir:
    """The paths inside the cache folder. Add or evict an environment only inside `building()`."""

    def __init__(self, root: Path, budget: float) -> None:
        self.root = root.resolve()
        self.budget = budget
        self.ready = self.root / "environments"
        self.pythons = self.root / "pythons"
        self.downloads = self.root / "downloaded-pythons"
        self.cache = self.root / "uv"
        self.unfinished = self.root / "unfinished"
        self.locks = self.root / "locks"
        # The sockets of warm processes that wait for a command.
        self.parked = self.root / f"warm-{os.geteuid()}"
        self.checkouts = self.root / "checkouts"
        self.sizes = self.locks / "sizes.json"  # the recorded sizes of finished folders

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
        """Take the build lock, and yield an empty folder in which to build before renaming into place."""
        with locked(self.locks / "building", fcntl.LOCK_EX):
            shutil.rmtree(self.unfinished, ignore_errors=True)
            self.unfinished.mkdir(exist_ok=True)
            # Use a new name each time, because a killed runner's uv may still be writing to the last one.
            with tempfile.TemporaryDirectory(dir=self.unfinished) as staging:
                yield Path(staging)

    @contextmanager
    def using(self, name: str) -> Iterator[Path]:
        """Yield the named environment's path, which may not exist yet. Mark it used, and block eviction."""
        with locked(self.locks / name, fcntl.LOCK_SH):
            (self.locks / name).touch()
            yield self.ready / name

    @contextmanager
    def machine_lock(self, *, exclusive: bool) -> Iterator[None]:
        """Hold the lock that every trial shares. A timed trial takes it `exclusive`, and so runs alone."""
        mode = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        with ExitStack() as stack:
            if self.locks.is_dir():  # a runner that only uses a local torch has no cache
                # Take the gate lock first, so that shared lockers can't starve an exclusive one.
                with locked(self.locks / "gate", fcntl.LOCK_EX):
                    stack.enter_context(locked(self.locks / "machine", mode))
            yield

    def used(self) -> int:
        """Return the cache's size in bytes, and update the record of its folders' sizes."""
        # Folders in these places are renamed in when complete, so their sizes don't change.
        places = [self.pythons, self.checkouts, *self.cache.glob("archive-*")]
        finished = [folder for place in places for folder in place.glob("*")]
        return total_size(self.root, list(self.ready.glob("*")), finished, self.sizes)

    def free(self) -> int:
        return shutil.disk_usage(self.root).free

    def account(self) -> str:
        """Describe the cache's size, its budget and the free disk space, in one line."""
        budget = f"{self.used() / GB:.1f} GB of a budget of {self.budget / GB:g}"
        return f"{self.root} holds {budget}; {self.free() / GB:.0f} GB free"

    def make_room(self, free: float) -> None:
        """Evict idle environments, least recently used first, to meet the budget and leave `free` bytes."""
        for environment in self.by_last_use():
            if self.free() >= free and self.used() <= self.budget:
                return
            self.evict(environment)

    def evict(self, environment: Path) -> None:
        """Delete the environment and the wheels that only it used, unless it is in use."""
        if remove_unless_held(environment, self.locks / environment.name, self.unfinished / "evicted"):
            self.drop_unused_wheels()

    def by_last_use(self) -> list[Path]:
        return sorted(self.ready.iterdir(), key=self.last_use)

    def last_use(self, environment: Path) -> float:
        lock = self.locks / environment.name
        return lock.stat().st_mtime if lock.exists() else 0

    def drop_unused_wheels(self) -> None:
        # uv can't remove a single release from its cache. Environments hard-link into it, so a wheel with one
        # link is unused.
        for metadata in list(self.cache.glob("archive-*/*/*.dist-info/METADATA")):
            if metadata.stat().st_nlink == 1:
                shutil.rmtree(metadata.parent.parent.rename(self.unfinished / "evicted"))


@contextmanager
def locked(path: Path, mode: int) -> Iterator[None]:
    """Hold an flock on a file or folder. The kernel releases it if this process is killed."""
    descriptor = os.open(path, os.O_RDONLY | (0 if path.is_dir() else os.O_CREAT), 0o666)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def remove_unless_held(folder: Path, lock: Path, trash: Path) -> bool:
    """Delete the folder unless `lock` is held, and return whether it was deleted.

    It is first renamed to `trash`, so that a kill can't leave half of it in place.
    """
    try:
        with locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(folder.rename(trash))
    except BlockingIOError:
        return False
    return True


def make_folders(*folders: Path) -> None:
    for folder in folders:
        if not folder.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o755)  # the sandbox's user must be able to enter it, whatever our umask


def write_atomically(path: Path, data: bytes) -> None:
    """Write a temporary file and rename it to `path`, so that no reader sees a partly written file."""
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def digest_parts(*parts: object, length: int = 10) -> str:
    """Return a short hash of the parts' reprs. Cached folders are named by it, so it must not change."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:length]


class FolderSize(BaseModel):
    stamp: tuple[int, int]  # the folder's inode and ctime when it was measured
    own: int
    shared: int = 0  # bytes of bytecode and Inductor's seed that are hard-linked with a similar environment


SIZES = TypeAdapter(dict[str, FolderSize])


def size_of(folder: Path, without: Collection[str] = ()) -> int:
    """Return the folder's bytes on disk, counting hard links once, and skipping the folders in `without`."""
    blocks = {status.st_ino: status.st_blocks for _, status in _walk(folder, without)}
    return sum(blocks.values()) * BLOCK_BYTES


def family_of(environment: Path) -> str:
    """Return the name prefix that all environments with the same torch and Python share."""
    return environment.name.rpartition("-")[0]


def total_size(root: Path, environments: list[Path], finished: list[Path], record: Path) -> int:
    """Return the size of `root`, using the sizes in `record` for its environments and other finished folders.

    A folder is measured again if its top level has changed, as happens when an environment is primed.
    """
    known, sizes = _load_sizes(record), {}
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
        try:
            write_atomically(record, SIZES.dump_json(sizes))
        except OSError as error:  # the disk is full, or the cache belongs to another user
            log.info("The cache's sizes can't be recorded, so they will be measured again: %s", error)
    return sum(size.own for size in sizes.values()) + sum(shared.values()) + size_of(root, without=sizes)


def _environment_size(folder: Path) -> tuple[int, int]:
    """Return the environment's own bytes and its shared bytes, without hard links into uv's cache."""
    own = shared = 0
    installed = f"{folder}/venv/"
    for path, status in _walk(folder):
        if status.st_nlink == 1 or stat.S_ISDIR(status.st_mode):
            own += status.st_blocks
        elif not path.startswith(installed):
            shared += status.st_blocks
    return own * BLOCK_BYTES, shared * BLOCK_BYTES


def _walk(folder: Path, without: Collection[str] = ()) -> Iterator[tuple[str, os.stat_result]]:
    """Yield each path with its lstat, skipping files that uv removes meanwhile, on which `du` fails."""
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            with suppress(FileNotFoundError):
                yield f"{parent}/{name}", os.lstat(f"{parent}/{name}")
        folders[:] = [name for name in folders if f"{parent}/{name}" not in without]


def _load_sizes(record: Path) -> dict[str, FolderSize]:
    try:
        return SIZES.validate_json(record.read_bytes())
    except (FileNotFoundError, ValidationError) as error:
        log.debug("There is no record of the cache's sizes, so all of it is measured: %s", error)
        return {}
