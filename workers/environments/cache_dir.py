"""Keeps the environments within the disk budget, by evicting the least recently used."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from workers.environments.disk_usage import total_size
from workers.errors import InfrastructureError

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
